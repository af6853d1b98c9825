"""A node on Flower's fleet API, in the place of `flower-supernode`.

Flower's node downloads each run's code, opens a local port and starts a process for every message.
This one only takes messages and hands them to a function.
"""

import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message

import scope_flwr
from scope_flwr import activity
from scope_flwr.flower.private.fleet_client import CALL_FAILURES, FleetClient, UnreadableAnswer
from scope_flwr.flower.processes import RELEASE_HEADER

ACTIVITY_HEADER = "scope-activity"
PROCESS_HEADER = "scope-process"  # tells a node that was started again from the one before it
HEARTBEAT_SECONDS = 3
PROMISED_SECONDS = 15  # between heartbeats. After twice that, the SuperLink gives a node up
RETRY_SECONDS = 2

_PROXY_CODES = (
    httpx.codes.BAD_GATEWAY,
    httpx.codes.SERVICE_UNAVAILABLE,
    httpx.codes.GATEWAY_TIMEOUT,
)


class FleetNode:
    """A node that stays connected to a SuperLink, and answers its requests one at a time.

    Args:
        address: The SuperLink's host and port.
        authority: The file with the certificate of the authority that signed the SuperLink's.
        key: The node's private key.
        log: Gets a sentence whenever the state of the connection changes.
    """

    def __init__(
        self,
        address: str,
        authority: Path,
        key: ec.EllipticCurvePrivateKey,
        log: Callable[[str], None],
    ) -> None:
        fixed = {PROCESS_HEADER: secrets.token_hex(8), RELEASE_HEADER: scope_flwr.__version__}

        def headers() -> dict[str, str]:
            return fixed | {ACTIVITY_HEADER: json.dumps(activity.now())}

        self._client = FleetClient(address, authority.read_bytes(), key, headers, self._wait_out)
        self._address, self._log = address, log
        self._node: int | None = None  # its id, while it is connected
        self._last_logged = ""

    def serve(self, answer: Callable[[Message], Message], can_go_on: Callable[[], bool]) -> None:
        """Pass each request to `answer`, and send its reply, until `can_go_on()` returns False.

        `can_go_on` is asked after each reply has left. Whatever goes wrong with the connection is
        logged once, and tried again.
        """
        threading.Thread(target=self._beat, daemon=True).start()
        busy = time.monotonic()
        try:
            while True:
                try:
                    if self._serve_one(answer):
                        busy = time.monotonic()
                        if not can_go_on():
                            return
                    # The stages of an exchange follow each other closely.
                    time.sleep(min(0.02 + (time.monotonic() - busy) / 10, 1))
                except CALL_FAILURES as error:
                    self._report_and_pause(error)
        finally:
            node, self._node = self._node, None
            if node is not None:
                with suppress(*CALL_FAILURES):
                    self._client.leave(node)

    def _serve_one(self, answer: Callable[[Message], Message]) -> bool:
        if self._node is None:
            self._node = self._client.join(PROMISED_SECONDS)
        waiting = self._client.waiting(node := self._node)
        release = self._client.last_headers.get(RELEASE_HEADER)
        self._tell(f"Connected to {self._address}.{_mismatch(release)}")
        for handle in waiting:
            with activity.doing("receiving"):
                request = self._client.download(node, handle)
            reply = answer(request)
            with activity.doing("sending"):
                self._client.upload(node, reply)
        return bool(waiting)

    def _wait_out(self, error: httpx.HTTPError) -> None:
        """Pause if the SuperLink cannot be reached, and raise any other error."""
        if not _is_outage(error):
            raise error
        self._report_and_pause(error)

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if (node := self._node) is not None:
                with suppress(*CALL_FAILURES):  # The main thread will meet the same, and log it.
                    self._client.beat(node, PROMISED_SECONDS)

    def _report_and_pause(self, error: Exception) -> None:
        response = error.response if isinstance(error, httpx.HTTPStatusError) else None
        code = response.status_code if response is not None else 0
        has_joined = self._node is not None
        if _is_outage(error):
            cause = f"status {code}" if code else str(error) or type(error).__name__
            self._tell(f"Cannot reach {self._address}: {cause}. Trying on.")
        elif isinstance(error, UnreadableAnswer) or httpx.codes.is_redirect(code):
            what = "a redirect, which a node never follows" if code else "what a node cannot read"
            self._tell(f"{self._address} answers with {what}. Is a proxy in the way? Trying on.")
        elif response is not None and _is_refusal(response):
            self._node = None
            self._tell(f"The coordinator refuses this node. {_printable(response.text)}")
        elif code in (httpx.codes.UNAUTHORIZED, httpx.codes.CONFLICT) and has_joined:
            self._node = None  # A restarted SuperLink knows it by another id.
            self._tell("Joining again.")
        elif code in (httpx.codes.CONFLICT, httpx.codes.PRECONDITION_FAILED) and not has_joined:
            self._tell(
                "The coordinator counts this site as connected already. After a crash that lasts "
                "a few seconds. If it goes on, another node has this key."
            )
        elif not code or (code == httpx.codes.FORBIDDEN and has_joined):
            self._tell("A message was dropped: its run has ended, or no longer waits for it.")
        else:
            self._tell(f"{self._address} answers with status {code}. Trying on.")
        time.sleep(RETRY_SECONDS)

    def _tell(self, text: str) -> None:
        if text != self._last_logged:
            self._log(text)
        self._last_logged = text


def _is_outage(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _PROXY_CODES
    return isinstance(error, httpx.TransportError)


def _is_refusal(response: httpx.Response) -> bool:
    """Our gate gives its reason in plain text, and Flower never does."""
    is_plain = response.headers.get("content-type", "").startswith("text/plain")
    return is_plain and response.status_code == httpx.codes.UNAUTHORIZED


def _mismatch(release: str | None) -> str:
    """Return a warning if the coordinator runs another release, which only an old one allows."""
    if release == scope_flwr.__version__:
        return ""
    theirs = f"scope-flwr {_printable(release)}" if release else "scope-flwr 0.2.0 or earlier"
    return (
        f" Warning: it runs {theirs}, and this node {scope_flwr.__version__}. No run can take "
        "this site until both have the same release."
    )


def _printable(text: str) -> str:
    """Make another machine's words safe to show in a terminal."""
    return "".join(filter(str.isprintable, text[:500]))
