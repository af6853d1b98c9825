"""Requests and replies as Flower's messages."""

import json
import threading
import time
from collections.abc import Callable

from flwr.app import Message, MessageType
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.compat.common.recorddict_compat import fitins_to_recorddict, recorddict_to_fitres
from flwr.serverapp import Grid

from scope_flwr.config import Settings
from scope_flwr.errors import UNREADABLE_REPLY
from scope_flwr.flower import wording

REMIND_SECONDS = 300


class Mailbox:
    """Lets many threads each wait for their own reply, over one connection to Flower."""

    def __init__(self, grid: Grid, longest_pause: float) -> None:
        self._grid, self._longest_pause = grid, longest_pause
        self._lock = threading.Lock()

    def nodes(self) -> list[int]:
        with self._lock:
            return sorted(self._grid.get_node_ids())

    def send(
        self, node: int, ins: FitIns, timeout: float, remind: Callable[[float], None] | None = None
    ) -> Message | None:
        """Return None if no reply comes in time.

        Only this request's replies are ever asked for, so a late one never reaches a later round.
        Flower can lose a message without a word. With `remind`, which is told the seconds waited,
        the request is sent again at growing intervals.
        """
        started, again = time.monotonic(), REMIND_SECONDS
        sent = self._push(node, ins, timeout)
        while (waited := time.monotonic() - started) < timeout:
            if remind and waited > again:
                remind(waited)
                sent, again = sent + self._push(node, ins, timeout - waited), 2 * again
            time.sleep(min(0.005 + waited / 20, self._longest_pause))
            with self._lock:
                replies = list(self._grid.pull_messages(sent))
            if replies:
                return replies[0]
        return None

    def _push(self, node: int, ins: FitIns, seconds: float) -> list[str]:
        content = fitins_to_recorddict(ins, keep_input=True)
        with self._lock:
            message = Message(content, node, MessageType.TRAIN, ttl=seconds + 10)
            return list(self._grid.push_messages([message]))


def result_of(reply: Message | None, timeout: float) -> FitRes:
    if reply is None:
        return failure(f"No reply within round_timeout={timeout:g} s.")
    if reply.has_error():
        return failure(wording.client_error(reply.error.reason))
    try:
        return recorddict_to_fitres(reply.content, keep_input=False)
    except (KeyError, TypeError, ValueError):
        return failure(UNREADABLE_REPLY)


def addressed(ins: FitIns, settings: Settings, run: str, site: str, **more: object) -> FitIns:
    """Say whom a request is for. The settings go along, so that a study's runs can share nodes."""
    address = {"settings": settings.as_dict(), "run": run, "site": site, **more}
    return FitIns(ins.parameters, ins.config | {"address": json.dumps(address)})


def failure(cause: str, site: str = "") -> FitRes:
    # Flower has no general failure code: any but OK puts a reply among the failures.
    return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, cause), Parameters([], ""), 0, {"site": site})
