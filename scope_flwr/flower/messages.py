"""Requests and replies as Flower's messages."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any, TypeVar

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.serverapp import Grid

import scope_flwr
from scope_flwr.config import Settings
from scope_flwr.errors import UNREADABLE_REPLY
from scope_flwr.flower import wording
from scope_flwr.flower.private.error_codes import APP_FAILED

REMIND_SECONDS = 300

Outcome = TypeVar("Outcome")


class Mailbox:
    """Sends requests through Flower's grid. Many threads can each wait for a reply at once.

    Args:
        grid: The ServerApp's connection to the SuperLink.
        longest_pause: The most seconds between two looks for a reply.
    """

    def __init__(self, grid: Grid, longest_pause: float) -> None:
        self._grid, self._longest_pause = grid, longest_pause

    def nodes(self) -> list[int]:
        """Return the ids of the nodes that are connected just now."""
        return sorted(self._grid.get_node_ids())

    def send(
        self, node: int, ins: FitIns, timeout: float, remind: Callable[[float], None] | None = None
    ) -> Message | None:
        """Send a request to a node, and return its reply, or None after `timeout` seconds.

        Only this request's replies are ever asked for, so a late one never reaches a later round.
        Flower can lose a message without a word. With `remind`, which is told the seconds waited,
        the request is sent again at growing intervals.
        """
        # Once an upload has begun, Flower's pull waits for all of it, for up to 80 minutes.
        return within(timeout, lambda: self._wait(node, ins, timeout, remind))

    def _wait(
        self, node: int, ins: FitIns, timeout: float, remind: Callable[[float], None] | None
    ) -> Message | None:
        started, again = time.monotonic(), REMIND_SECONDS
        sent = self._push(node, ins, timeout)
        while (waited := time.monotonic() - started) < timeout:
            if remind and waited > again:
                remind(waited)
                sent, again = sent + self._push(node, ins, timeout - waited), 2 * again
            time.sleep(min(0.005 + waited / 20, self._longest_pause))
            if replies := list(self._grid.pull_messages(sent)):
                return replies[0]
        return None

    def _push(self, node: int, ins: FitIns, seconds: float) -> list[str]:
        return list(self._grid.push_messages([request(ins, node, seconds)]))


def request(ins: FitIns, node: int, seconds: float) -> Message:
    """Wrap a request as a message for `node`, which expires soon after `seconds`."""
    return Message(_content(ins.parameters, ins.config), node, MessageType.TRAIN, ttl=seconds + 10)


def within(seconds: float, wait: Callable[[], Outcome]) -> Outcome | None:
    """Return what `wait()` gives, or None if it takes longer. Its thread is then left running."""
    outcome: Future[Outcome] = Future()

    def call() -> None:
        try:
            outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome.result() if futures.wait([outcome], seconds).done else None


def replied(request: Message, answer: Callable[[FitIns], FitRes]) -> Message:
    """Unwrap a request, pass it to `answer`, and wrap the result as the reply.

    For a message that is none of ours, `answer` gets an empty request, which it refuses.
    """
    try:
        ins = FitIns(*_opened(request.content))
    except (KeyError, TypeError, ValueError):
        ins = FitIns(Parameters([], ""), {})
    result = answer(ins)
    if request.has_content() and "fitins.parameters" in request.content:
        # A server of release 0.1.0 cannot read our replies, but it shows an error's text.
        cause = f"It runs scope-flwr {scope_flwr.__version__}. {result.status.message}"
        return Message(Error(APP_FAILED, cause), reply_to=request)
    return Message(reply_content(result), reply_to=request)


def reply_content(result: FitRes) -> RecordDict:
    """Pack a result as a message's content. `result_of` unpacks it."""
    content = _content(result.parameters, result.metrics)
    ending = {"code": result.status.code.value, "cause": result.status.message}
    content["ending"] = ConfigRecord({**ending, "images": result.num_examples})
    return content


def _content(parameters: Parameters, header: Mapping[str, Any]) -> RecordDict:
    """Join all the arrays into one, since Flower makes two HTTP calls for each."""
    lengths = {"lengths": [len(tensor) for tensor in parameters.tensors]}
    content = RecordDict({"header": ConfigRecord({**header, **lengths})})
    if data := b"".join(parameters.tensors):
        content["arrays"] = ArrayRecord({"all": Array("uint8", (len(data),), "bytes", data)})
    return content


def _opened(content: RecordDict) -> tuple[Parameters, dict[str, Any]]:
    header: dict[str, Any] = dict(content.config_records["header"])
    ends = list(itertools.accumulate(header.pop("lengths"), initial=0))
    data = content.array_records["arrays"]["all"].data if ends[-1] else b""
    tensors = [data[start:end] for start, end in itertools.pairwise(ends)]
    return Parameters(tensors, "numpy.ndarray"), header


def result_of(reply: Message | None, timeout: float) -> FitRes:
    """Unpack a node's reply. No reply, an error or unreadable content gives a `failure`."""
    if reply is None:
        return failure(f"No reply within round_timeout={timeout:g} s.")
    if reply.has_error():
        return failure(wording.client_error(reply.error.reason))
    try:
        ending: Any = reply.content.config_records["ending"]
        parameters, header = _opened(reply.content)
        status = Status(Code(ending["code"]), str(ending["cause"]))
        return FitRes(status, parameters, int(ending["images"]), header)
    except (KeyError, TypeError, ValueError):
        return failure(UNREADABLE_REPLY)


def addressed(ins: FitIns, settings: Settings, run: str, site: str, **more: object) -> FitIns:
    """Add the run's id and settings, the site's name and any `more` fields to a request.

    The settings go with every request, so that one node can serve many runs.
    """
    address = {"settings": settings.as_dict(), "run": run, "site": site, **more}
    return FitIns(ins.parameters, ins.config | {"address": json.dumps(address)})


def failure(cause: str, site: str = "") -> FitRes:
    """Return a result which says that a site did not answer, and why."""
    # Flower has no general failure code: any but OK puts a reply among the failures.
    return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, cause), Parameters([], ""), 0, {"site": site})
