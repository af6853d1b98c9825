"""Get one node's reply to one request, even if the node or a message is lost on the way."""

import time
from collections.abc import Callable

from flwr.app import Message
from flwr.common import FitIns, FitRes

from scope_flwr.config import Settings
from scope_flwr.flower.messages import Mailbox, failure, result_of
from scope_flwr.flower.private.error_codes import LOST_CODES

LOST = "The connection to it was lost, or its process died."
RETURN_SECONDS = 30  # for which an exchange waits for a lost node, even if it has its quorum
MOST_LOSSES = 3  # of one request, which may itself be what kills the node


def ask(
    mailbox: Mailbox,
    node: int,
    name: str,
    ins: FitIns,
    settings: Settings,
    note: Callable[[str], None],
) -> FitRes:
    """Send `ins` to the node of the site `name`, and send it again if it or its reply is lost.

    A node keeps its last reply, so a request that comes again repeats no finished work. `note` gets
    sentences for the operator. If no reply comes, the result is a failure with the cause.
    """

    def remind(seconds: float) -> None:
        note(f"still waiting for {name} after {seconds / 60:.0f} minutes")

    timeout, patience = settings.round_timeout, min(RETURN_SECONDS, settings.join_timeout)
    deadline = time.monotonic() + timeout
    reply, losses = mailbox.send(node, ins, timeout, remind), 0
    while _is_lost(reply):
        until = min(deadline, time.monotonic() + patience)
        if (losses := losses + 1) == MOST_LOSSES or not _is_back(mailbox, node, until):
            return failure(LOST)
        note(f"asking {name} again, since the request or its reply was lost")
        reply = mailbox.send(node, ins, deadline - time.monotonic(), remind)
    return result_of(reply, timeout)


def _is_lost(reply: Message | None) -> bool:
    return reply is not None and reply.has_error() and reply.error.code in LOST_CODES


def _is_back(mailbox: Mailbox, node: int, until: float) -> bool:
    while time.monotonic() < until:
        if node in mailbox.nodes():
            return True
        time.sleep(0.2)
    return False
