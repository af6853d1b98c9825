"""Which process speaks for each site, and which request it has in hand.

Flower hands a request out once. If the node then dies, or an answer on the way is lost, the server
waits for minutes. But a node works on one request at a time. So when it joins or asks for the next
one without having sent a whole reply, that request is lost. It is then withdrawn, which the server
sees at once.
"""

import time
from dataclasses import dataclass, field
from typing import Any

from scope_flwr.flower.fleet import HEARTBEAT_SECONDS, PROMISED_SECONDS
from scope_flwr.flower.private.link_state import LinkState, announced_reply, pulled_requests

# A process that has been silent for so long gives way to another with the same key.
REPLACEABLE_SECONDS = 2 * HEARTBEAT_SECONDS
GONE_SECONDS = 2 * PROMISED_SECONDS  # as Flower has it


@dataclass
class _Connection:
    process: str
    heard: float = field(default_factory=time.monotonic)
    request: str | None = None  # the id of the message in hand
    reply: Any = None  # the list of its parts, once the node has announced them


class Connections:
    """By the sites' public keys."""

    def __init__(self, flower: LinkState) -> None:
        self._flower = flower
        self._by_key: dict[bytes, _Connection] = {}

    def join(self, key: bytes, process: str) -> bool:
        """False if another process with this key is alive."""
        if before := self._by_key.get(key):
            is_alive = time.monotonic() - before.heard < REPLACEABLE_SECONDS
            if is_alive and before.process != process:
                return False
            self.withdraw_if_unanswered(key)
        self._flower.disconnect(key)
        self._by_key[key] = _Connection(process)
        return True

    def leave(self, key: bytes) -> None:
        self.withdraw_if_unanswered(key)
        self._by_key.pop(key, None)

    def hear(self, key: bytes, process: str) -> bool:
        """False if this process has not joined, or has been replaced."""
        if (own := self._by_key.get(key)) is None or own.process != process:
            return False
        own.heard = time.monotonic()
        return True

    def note_request(self, key: bytes, pulled: bytes) -> None:
        """`pulled` is Flower's answer to the node's call for a message."""
        if own := self._by_key.get(key):
            for request in pulled_requests(pulled):
                own.request, own.reply = request, None

    def note_reply(self, key: bytes, pushed: bytes) -> None:
        """`pushed` is the call with which the node announces the objects of its reply."""
        if (own := self._by_key.get(key)) and (reply := announced_reply(pushed)) is not None:
            own.reply = reply

    def withdraw_if_unanswered(self, key: bytes) -> None:
        own = self._by_key.get(key)
        if own and own.request is not None:
            request, reply, own.request, own.reply = own.request, own.reply, None, None
            self._flower.withdraw(request, reply)

    def withdraw_from_the_silent(self) -> None:
        """Once an upload has begun, Flower no longer looks whether its node is still there."""
        for key, own in self._by_key.items():
            if time.monotonic() - own.heard > GONE_SECONDS:
                self.withdraw_if_unanswered(key)
