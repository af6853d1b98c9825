"""A node's calls to Flower's fleet API: join, fetch a request, send a reply and leave."""

from collections.abc import Callable, Mapping
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.message_pb2 import PushObjectResponse
from flwr.proto.node_pb2 import Node
from flwr.supercore.constant import OBJECT_PUSH_SESSION_TTL_SECONDS
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as objects
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from google.protobuf.message import DecodeError


class UnreadableAnswer(Exception):
    """What came back is not what a SuperLink sends."""


CALL_FAILURES = (
    httpx.HTTPError,
    objects.ObjectPullError,
    objects.ObjectPushError,
    UnreadableAnswer,
)


class _HttpClient(FleetHttpClient):
    """Flower's client, changed to talk to one address only and to add our headers."""

    our_headers: Callable[[], Mapping[str, str]]
    last_headers: Mapping[str, str] = {}

    def __init__(self, base_url: str, **options: Any) -> None:
        super().__init__(base_url, **options)
        self._client.follow_redirects = False  # One could lead anywhere, and out of TLS.

    def _send(self, context: Any, *, stream: bool = False) -> httpx.Response:
        context.request.headers.update(self.our_headers())
        if context.rpc_method.endswith("/PushObject"):
            # The wait for the answer begins while the chunk still lies in this machine's buffers.
            context.request.extensions["timeout"]["read"] = OBJECT_PUSH_SESSION_TTL_SECONDS
        response = super()._send(context, stream=stream)
        if response.is_success:
            if response.headers.get("content-type") != PROTOBUF_MEDIA_TYPE:
                raise UnreadableAnswer
            self.last_headers = response.headers
        return response

    def _unary_unary(self, **call: Any) -> Any:
        try:
            return super()._unary_unary(**call)
        except ValueError as error:  # Flower raises this for bytes that are not protobuf.
            raise UnreadableAnswer from error


class FleetClient:
    """One node's connection to a SuperLink. Each call may raise one of `CALL_FAILURES`.

    Args:
        address: The SuperLink's host and port.
        authority: The certificate, as PEM, of the authority that signed the SuperLink's.
        key: The node's private key, with which it signs each call.
        headers: Gives the headers to add to each call.
        wait_out: Gets each error in the middle of a download or an upload. If it returns, the
            call is made again, so that a short cut in the line does not lose a round's work.
    """

    def __init__(
        self,
        address: str,
        authority: bytes,
        key: ec.EllipticCurvePrivateKey,
        headers: Callable[[], Mapping[str, str]],
        wait_out: Callable[[httpx.HTTPError], None],
    ) -> None:
        interceptors: list[Any] = [
            RuntimeVersionHttpInterceptor(component_name="SuperNode"),
            NodeAuthHttpInterceptor(key, key.public_key()),
        ]
        self._http = _HttpClient.from_server_address(address, False, authority, interceptors)
        self._http.our_headers = headers
        self._key, self._wait_out = public_key_to_bytes(key.public_key()), wait_out

    @property
    def last_headers(self) -> Mapping[str, str]:
        """The headers of the SuperLink's last good answer."""
        return self._http.last_headers

    def join(self, heartbeat_seconds: float) -> int:
        """Connect, with the promise of a heartbeat that often, and return this node's id."""
        hello = fleet.ActivateNodeRequest(
            public_key=self._key, heartbeat_interval=heartbeat_seconds
        )
        return self._http.ActivateNode(hello).node_id

    def beat(self, node: int, heartbeat_seconds: float) -> None:
        """Send a heartbeat, and promise the next within that many seconds."""
        self._http.SendNodeHeartbeat(
            SendNodeHeartbeatRequest(node=Node(node_id=node), heartbeat_interval=heartbeat_seconds)
        )

    def leave(self, node: int) -> None:
        """Sign off, so that the node can come back at once."""
        self._http.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node))

    def waiting(self, node: int) -> list[Any]:
        """Return a handle for each request that waits for this node. `download` takes one."""
        pulled = self._http.PullMessages(fleet.PullMessagesRequest(node=Node(node_id=node)))
        return list(zip(pulled.messages_list, pulled.message_object_trees, strict=False))

    def download(self, node: int, handle: Any) -> Message:
        """Fetch the content of a waiting request."""
        envelope, tree = handle
        pull, confirm = map(
            self._patient, (self._http.PullObject, self._http.ConfirmMessageReceived)
        )
        caller = (Node(node_id=node), envelope.metadata.run_id)
        try:
            request = objects.pull_and_inflate_object_from_tree(
                tree,
                calls.make_pull_object_fn_protobuf(pull, *caller),
                calls.make_confirm_message_received_fn_protobuf(confirm, *caller),
                return_type=Message,
                initial_backoff=0.05,
            )
        except (ValueError, TypeError, LookupError, DecodeError, RecursionError) as error:
            raise UnreadableAnswer from error
        request.metadata.__dict__["_message_id"] = envelope.metadata.message_id
        return request

    def upload(self, node: int, reply: Message) -> None:
        """Announce a reply, and send those of its parts that the SuperLink lacks."""
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            envelope = fleet.PushMessagesRequest(
                node=Node(node_id=node),
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            wanted = self._patient(self._http.PushMessages)(envelope)
            push = calls.make_push_object_fn_protobuf(
                self._push_object, Node(node_id=node), reply.metadata.run_id, wanted.session_id
            )
            ids = set(wanted.objects_to_push)
            objects.push_objects(get_all_nested_objects(reply), push, object_ids_to_push=ids)

    def _push_object(self, request: Any) -> Any:
        try:
            return self._http.PushObject(request)
        except httpx.HTTPError as error:
            self._wait_out(error)
        # The SuperLink may have the object already, if only its answer was lost, and it then says
        # "not stored". If the object does prove to be missing, the request is sent again.
        self._patient(self._http.PushObject)(request)
        return PushObjectResponse(stored=True)

    def _patient(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def patiently(request: Any) -> Any:
            while True:
                try:
                    return call(request)
                except httpx.HTTPError as error:
                    self._wait_out(error)

        return patiently
