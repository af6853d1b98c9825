"""Which process speaks for each site, and which request it has in hand.

Flower hands a request out once. If the node then dies, or an answer on the way is lost, the server
waits for minutes. But a node works on one request at a time. So when it joins or asks for the next
one without having sent a whole reply, that request is lost. It is then withdrawn, which the server
sees at once.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import ObjectTree
from flwr.server.superlink.linkstate import LinkState
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from google.protobuf.message import DecodeError

from scope_flwr.flower.fleet import HEARTBEAT_SECONDS, PROMISED_SECONDS

# A process that has been silent for so long gives way to another with the same key.
REPLACEABLE_SECONDS = 2 * HEARTBEAT_SECONDS
GONE_SECONDS = 2 * PROMISED_SECONDS  # as Flower has it


@dataclass
class _Connection:
    process: str
    heard: float = field(default_factory=time.monotonic)
    request: str | None = None  # the id of the message in hand
    reply: ObjectTree | None = None  # once the node has announced it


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
        if node := self._flower.get_node_id_by_public_key(key):
            self._flower.deactivate_node(node)  # or Flower would refuse it for up to 30 s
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
            for message in fleet.PullMessagesResponse.FromString(pulled).messages_list:
                own.request, own.reply = message.metadata.message_id, None

    def note_reply(self, key: bytes, pushed: bytes) -> None:
        """`pushed` is the call with which the node announces the objects of its reply."""
        with suppress(DecodeError, LookupError):  # Flower refuses such a call too
            trees = fleet.PushMessagesRequest.FromString(pushed).message_object_trees
            self._by_key[key].reply = trees[0]

    def withdraw_if_unanswered(self, key: bytes) -> None:
        own, store = self._by_key.get(key), self._flower.object_store
        if own is None or own.request is None:
            return
        request, reply, own.request, own.reply = own.request, own.reply, None, None
        if reply and all(store.get(part.object_id) for part in iterate_object_tree(reply)):
            return
        # Where the server has taken the reply already, there is nothing left to delete.
        self._flower.delete_messages({request})
        store.delete(request)
        if reply:
            store.delete(reply.object_id)

    def withdraw_from_the_silent(self) -> None:
        """Once an upload has begun, Flower no longer looks whether its node is still there."""
        for key, own in self._by_key.items():
            if time.monotonic() - own.heard > GONE_SECONDS:
                self.withdraw_if_unanswered(key)
