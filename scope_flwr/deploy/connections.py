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
    """The connected nodes, by their public keys. `process` is a node's token for one process."""

    def __init__(self, flower: LinkState) -> None:
        self._flower = flower
        self._by_key: dict[bytes, _Connection] = {}

    def join(self, key: bytes, process: str) -> bool:
        """Let a process speak for this key. Return False if another with the key is still alive."""
        if before := self._by_key.get(key):
            is_alive = time.monotonic() - before.heard < REPLACEABLE_SECONDS
            if is_alive and before.process != process:
                return False
            self.withdraw_if_unanswered(key)
        self._flower.disconnect(key)
        self._by_key[key] = _Connection(process)
        return True

    def leave(self, key: bytes) -> None:
        """Forget a node that has signed off, and withdraw the request that it had in hand."""
        self.withdraw_if_unanswered(key)
        self._by_key.pop(key, None)

    def hear(self, key: bytes, process: str) -> bool:
        """Note a sign of life. Return False if this process never joined, or was replaced."""
        if (connection := self._by_key.get(key)) is None or connection.process != process:
            return False
        connection.heard = time.monotonic()
        return True

    def note_request(self, key: bytes, pulled: bytes) -> None:
        """Remember which request a node was handed. `pulled` is Flower's answer to its call."""
        if connection := self._by_key.get(key):
            for request in pulled_requests(pulled):
                connection.request, connection.reply = request, None

    def note_reply(self, key: bytes, pushed: bytes) -> None:
        """Remember the parts of the reply that a node announces in the call `pushed`."""
        if (connection := self._by_key.get(key)) and (reply := announced_reply(pushed)) is not None:
            connection.reply = reply

    def withdraw_if_unanswered(self, key: bytes) -> None:
        """Withdraw the request that this node has in hand, unless its whole reply has arrived."""
        connection = self._by_key.get(key)
        if connection and connection.request is not None:
            request, reply, connection.request, connection.reply = (
                connection.request,
                connection.reply,
                None,
                None,
            )
            self._flower.withdraw(request, reply)

    def withdraw_from_the_silent(self) -> None:
        """Withdraw the requests of nodes that have gone silent.

        Once an upload has begun, Flower no longer looks whether its node is still there.
        """
        for key, connection in self._by_key.items():
            if time.monotonic() - connection.heard > GONE_SECONDS:
                self.withdraw_if_unanswered(key)
