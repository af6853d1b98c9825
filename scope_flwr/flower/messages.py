"""Requests and replies as Flower's messages."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.serverapp import Grid

import scope_flwr
from scope_flwr.config import Settings
from scope_flwr.errors import UNREADABLE_REPLY
from scope_flwr.flower import wording
from scope_flwr.flower.private.error_codes import APP_FAILED

REMIND_SECONDS = 300


class Mailbox:
    """Lets many threads each wait for their own reply. None waits for another's."""

    def __init__(self, grid: Grid, longest_pause: float) -> None:
        self._grid, self._longest_pause = grid, longest_pause

    def nodes(self) -> list[int]:
        return sorted(self._grid.get_node_ids())

    def send(
        self, node: int, ins: FitIns, timeout: float, remind: Callable[[float], None] | None = None
    ) -> Message | None:
        """Return None if no reply comes in time.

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
    return Message(_content(ins.parameters, ins.config), node, MessageType.TRAIN, ttl=seconds + 10)


def within(seconds: float, wait: Callable[[], Message | None]) -> Message | None:
    """What `wait` gives, or None if it takes longer. It is then left to itself."""
    outcome: Future[Message | None] = Future()

    def call() -> None:
        try:
            outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome.result() if futures.wait([outcome], seconds).done else None


def replied(request: Message, answer: Callable[[FitIns], FitRes]) -> Message:
    """A node's reply. `answer` gets an empty request for a message that is none of ours."""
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
    content = _content(result.parameters, result.metrics)
    ending = {"code": result.status.code.value, "cause": result.status.message}
    content["ending"] = ConfigRecord({**ending, "images": result.num_examples})
    return content


def _content(parameters: Parameters, header: Mapping[str, Any]) -> RecordDict:
    """All the arrays as one, since Flower makes two requests for each."""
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
    """Say whom a request is for. The settings go along, so that a study's runs can share nodes."""
    address = {"settings": settings.as_dict(), "run": run, "site": site, **more}
    return FitIns(ins.parameters, ins.config | {"address": json.dumps(address)})


def failure(cause: str, site: str = "") -> FitRes:
    # Flower has no general failure code: any but OK puts a reply among the failures.
    return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, cause), Parameters([], ""), 0, {"site": site})
