"""A node on Flower's fleet API, in the place of `flower-supernode`.

That one downloads each run's code, opens a local port and starts a process for every message.
This one only takes messages and hands them to a function.
"""

import functools
import json
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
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

import scope_flwr
from scope_flwr import activity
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


class _Unreadable(Exception):
    """What came back is not what a SuperLink sends."""


_FAILURES = (httpx.HTTPError, objects.ObjectPullError, objects.ObjectPushError, _Unreadable)


class _Client(FleetHttpClient):
    """Flower's client, but it talks to the one address, and says who is calling."""

    def __init__(self, base_url: str, **options: Any) -> None:
        super().__init__(base_url, **options)
        self._client.follow_redirects = False  # one could lead anywhere, and out of TLS
        self._process = secrets.token_hex(8)
        self.release_there: str | None = None

    def _send(self, context: Any, *, stream: bool = False) -> httpx.Response:
        request = context.request
        request.headers[ACTIVITY_HEADER] = json.dumps(activity.now())
        request.headers[PROCESS_HEADER] = self._process
        request.headers[RELEASE_HEADER] = scope_flwr.__version__
        if context.rpc_method.endswith("/PushObject"):
            # The wait for the answer begins while the chunk still lies in this machine's buffers.
            request.extensions["timeout"]["read"] = OBJECT_PUSH_SESSION_TTL_SECONDS
        response = super()._send(context, stream=stream)
        if response.is_success:
            if response.headers.get("content-type") != PROTOBUF_MEDIA_TYPE:
                raise _Unreadable
            self.release_there = response.headers.get(RELEASE_HEADER)
        return response

    def _unary_unary(self, **call: Any) -> Any:
        try:
            return super()._unary_unary(**call)
        except ValueError as error:  # Flower's word for bytes that are not protobuf
            raise _Unreadable from error


class FleetNode:
    def __init__(
        self,
        address: str,
        authority: Path,
        key: ec.EllipticCurvePrivateKey,
        say: Callable[[str], None],
    ) -> None:
        interceptors: list[Any] = [
            RuntimeVersionHttpInterceptor(component_name="SuperNode"),
            NodeAuthHttpInterceptor(key, key.public_key()),
        ]
        self._client = _Client.from_server_address(
            address, False, authority.read_bytes(), interceptors
        )
        self._address, self._key, self._say = address, public_key_to_bytes(key.public_key()), say
        self._node: Node | None = None
        self._said = ""

    def serve(self, answer: Callable[[Message], Message], can_go_on: Callable[[], bool]) -> None:
        """Serve until `can_go_on`, which is asked after each reply has left, says no.

        Whatever goes wrong with the connection is said once, and tried again.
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
                except _FAILURES as error:
                    self._after(error)
        finally:
            if node := self._node:  # so that it can come back at once
                self._node = None
                with suppress(*_FAILURES):
                    self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node.node_id))

    def _serve_one(self, answer: Callable[[Message], Message]) -> bool:
        if self._node is None:
            hello = fleet.ActivateNodeRequest(
                public_key=self._key, heartbeat_interval=PROMISED_SECONDS
            )
            self._node = Node(node_id=self._client.ActivateNode(hello).node_id)
        waiting = self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
        self._tell(f"Connected to {self._address}.{_mismatch(self._client.release_there)}")
        for envelope, tree in zip(
            waiting.messages_list, waiting.message_object_trees, strict=False
        ):
            with activity.doing("receiving"):
                request = self._received(self._node, envelope.metadata.run_id, tree)
            request.metadata.__dict__["_message_id"] = envelope.metadata.message_id
            reply = answer(request)
            with activity.doing("sending"):
                self._send(self._node, reply)
        return bool(waiting.messages_list)

    def _received(self, node: Node, run: int, tree: Any) -> Message:
        pull, confirm = map(
            self._patient, (self._client.PullObject, self._client.ConfirmMessageReceived)
        )
        try:
            return objects.pull_and_inflate_object_from_tree(
                tree,
                calls.make_pull_object_fn_protobuf(pull, node, run),
                calls.make_confirm_message_received_fn_protobuf(confirm, node, run),
                return_type=Message,
                initial_backoff=0.05,
            )
        except (ValueError, TypeError, LookupError, DecodeError, RecursionError) as error:
            raise _Unreadable from error

    def _send(self, node: Node, reply: Message) -> None:
        with no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            envelope = fleet.PushMessagesRequest(
                node=node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
            wanted = self._patient(self._client.PushMessages)(envelope)
            push = calls.make_push_object_fn_protobuf(
                self._push_object, node, reply.metadata.run_id, wanted.session_id
            )
            ids = set(wanted.objects_to_push)
            objects.push_objects(get_all_nested_objects(reply), push, object_ids_to_push=ids)

    def _push_object(self, request: Any) -> Any:
        try:
            return self._client.PushObject(request)
        except httpx.HTTPError as error:
            self._wait_out(error)
        # The SuperLink may have the object already, if only its answer was lost, and it then says
        # "not stored". If the object does prove to be missing, the request is sent again.
        self._patient(self._client.PushObject)(request)
        return PushObjectResponse(stored=True)

    def _patient(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A round's work must not be lost to a short cut in the line."""

        @functools.wraps(call)
        def patiently(request: Any) -> Any:
            while True:
                try:
                    return call(request)
                except httpx.HTTPError as error:
                    self._wait_out(error)

        return patiently

    def _wait_out(self, error: httpx.HTTPError) -> None:
        """Pause after a failure of the line, and raise any other."""
        if not _is_of_the_line(error):
            raise error
        self._after(error)

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if node := self._node:
                beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=PROMISED_SECONDS)
                with suppress(*_FAILURES):  # the main thread will meet the same, and say it
                    self._client.SendNodeHeartbeat(beat)

    def _after(self, error: Exception) -> None:
        response = error.response if isinstance(error, httpx.HTTPStatusError) else None
        code = response.status_code if response is not None else 0
        if _is_of_the_line(error):
            cause = f"status {code}" if code else str(error) or type(error).__name__
            self._tell(f"Cannot reach {self._address}: {cause}. Trying on.")
        elif isinstance(error, _Unreadable) or httpx.codes.is_redirect(code):
            what = "a redirect, which a node never follows" if code else "what a node cannot read"
            self._tell(f"{self._address} answers with {what}. Is a proxy in the way? Trying on.")
        elif response is not None and _is_refusal(response):
            self._node = None
            self._tell(f"The coordinator refuses this node. {_printable(response.text)}")
        elif code in (httpx.codes.UNAUTHORIZED, httpx.codes.CONFLICT) and self._node:
            self._node = None  # a SuperLink that was started again knows it by another number
            self._tell("Joining again.")
        elif code in (httpx.codes.CONFLICT, httpx.codes.PRECONDITION_FAILED) and not self._node:
            self._tell(
                "The coordinator counts this site as connected already. After a crash that lasts "
                "a few seconds. If it goes on, another node has this key."
            )
        elif not code or (code == httpx.codes.FORBIDDEN and self._node):
            self._tell("A message was dropped: its run has ended, or no longer waits for it.")
        else:
            self._tell(f"{self._address} answers with status {code}. Trying on.")
        time.sleep(RETRY_SECONDS)

    def _tell(self, text: str) -> None:
        if text != self._said:
            self._say(text)
        self._said = text


def _is_of_the_line(error: Exception) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _PROXY_CODES
    return isinstance(error, httpx.TransportError)


def _is_refusal(response: httpx.Response) -> bool:
    """Our gate gives its reason in plain text, and Flower never does."""
    is_plain = response.headers.get("content-type", "").startswith("text/plain")
    return is_plain and response.status_code == httpx.codes.UNAUTHORIZED


def _mismatch(release: str | None) -> str:
    """Only a coordinator from before the gate checked releases lets such a node in."""
    if release == scope_flwr.__version__:
        return ""
    theirs = f"scope-flwr {_printable(release)}" if release else "scope-flwr 0.2.0 or earlier"
    return (
        f" Warning: it runs {theirs}, and this node {scope_flwr.__version__}. No run can take "
        "this site until both have the same release."
    )


def _printable(text: str) -> str:
    """For another machine's words, which go to a terminal."""
    return "".join(filter(str.isprintable, text[:500]))
