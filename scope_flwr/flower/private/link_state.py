"""A running SuperLink's own records of its nodes and messages, and the calls that change them."""

from typing import Any

from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import ObjectTree
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from google.protobuf.message import DecodeError


class LinkState:
    """The records of the SuperLink that `superlink_app` made. Nodes are named by public key."""

    def __init__(self, app: Any) -> None:
        self._state = app.state.linkstate_factory.state()

    def register(self, key: bytes) -> None:
        """Let the node with this key connect, if it cannot already."""
        if self._state.get_node_id_by_public_key(key) is None:
            self._state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, key, 0)

    def disconnect(self, key: bytes) -> None:
        """Count the node as offline. Flower would otherwise refuse its return for up to 30 s."""
        if node := self._state.get_node_id_by_public_key(key):
            self._state.deactivate_node(node)

    def withdraw(self, request: str, reply: ObjectTree | None) -> None:
        """Delete a request and the parts of its reply, unless the whole reply has arrived."""
        store = self._state.object_store
        if reply and all(store.get(part.object_id) for part in iterate_object_tree(reply)):
            return
        # Where the server has taken the reply already, there is nothing left to delete.
        self._state.delete_messages({request})
        store.delete(request)
        if reply:
            store.delete(reply.object_id)


def pulled_requests(body: bytes) -> list[str]:
    """Return the ids of the requests in the SuperLink's answer to `pull-messages`."""
    messages = fleet.PullMessagesResponse.FromString(body).messages_list
    return [message.metadata.message_id for message in messages]


def announced_reply(body: bytes) -> ObjectTree | None:
    """Return the list of parts that a `push-messages` call announces, or None if it is faulty."""
    try:
        return fleet.PushMessagesRequest.FromString(body).message_object_trees[0]
    except (DecodeError, LookupError):  # Flower refuses such a call too.
        return None
