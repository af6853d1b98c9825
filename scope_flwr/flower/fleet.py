"""A node on Flower's fleet API, in the place of `flower-supernode`.

That one downloads each run's code, opens a local port and starts a process for every message.
This one only takes messages and hands them to a function.
"""

import functools
import json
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
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as objects
from flwr.supercore.inflatable.inflatable_object import (
    get_all_nested_objects,
    get_object_tree,
    no_object_id_recompute,
)
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from scope_flwr import activity

ACTIVITY_HEADER = "scope-activity"
HEARTBEAT_SECONDS = 3
PROMISED_SECONDS = 15  # between heartbeats. After twice that, the SuperLink gives a node up
RETRY_SECONDS = 2


class _TellingActivity:
    def intercept(self, context: Any, call_next: Any) -> httpx.Response:
        context.request.headers[ACTIVITY_HEADER] = json.dumps(activity.now())
        return call_next(context)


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
            _TellingActivity(),
        ]
        self._client = FleetHttpClient.from_server_address(
            address, False, authority.read_bytes(), interceptors
        )
        self._address, self._key, self._say = address, public_key_to_bytes(key.public_key()), say
        self._node: Node | None = None
        self._said = ""

    def serve(self, answer: Callable[[Message], Message]) -> None:
        """Without end: whatever goes wrong with the connection is said once, and tried again."""
        threading.Thread(target=self._beat, daemon=True).start()
        busy = time.monotonic()
        try:
            while True:
                try:
                    if self._serve_one(answer):
                        busy = time.monotonic()
                    # The stages of an exchange follow each other closely.
                    time.sleep(min(0.02 + (time.monotonic() - busy) / 10, 1))
                except (httpx.HTTPError, objects.ObjectPullError, objects.ObjectPushError) as error:
                    self._after(error)
        finally:
            if node := self._node:  # so that it can come back at once
                self._node = None
                with suppress(httpx.HTTPError):
                    self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node.node_id))

    def _serve_one(self, answer: Callable[[Message], Message]) -> bool:
        if self._node is None:
            hello = fleet.ActivateNodeRequest(
                public_key=self._key, heartbeat_interval=PROMISED_SECONDS
            )
            self._node = Node(node_id=self._client.ActivateNode(hello).node_id)
        waiting = self._client.PullMessages(fleet.PullMessagesRequest(node=self._node))
        self._tell(f"Connected to {self._address}.")
        for envelope, tree in zip(waiting.messages_list, waiting.message_object_trees, strict=True):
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
        return objects.pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(pull, node, run),
            calls.make_confirm_message_received_fn_protobuf(confirm, node, run),
            return_type=Message,
            initial_backoff=0.05,
        )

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
                self._patient(self._client.PushObject),
                node,
                reply.metadata.run_id,
                wanted.session_id,
            )
            ids = set(wanted.objects_to_push)
            objects.push_objects(get_all_nested_objects(reply), push, object_ids_to_push=ids)

    def _patient(self, call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A round's work must not be lost to a short cut in the line."""

        @functools.wraps(call)
        def patiently(request: Any) -> Any:
            while True:
                try:
                    return call(request)
                except httpx.TransportError as error:
                    self._after(error)

        return patiently

    def _beat(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if node := self._node:
                beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=PROMISED_SECONDS)
                with suppress(httpx.HTTPError):  # the main thread will meet the same, and say it
                    self._client.SendNodeHeartbeat(beat)

    def _after(self, error: Exception) -> None:
        response = error.response if isinstance(error, httpx.HTTPStatusError) else None
        if isinstance(error, httpx.TransportError):
            self._tell(f"Cannot reach {self._address}: {error or type(error).__name__}. Trying on.")
        elif response is not None and response.status_code == httpx.codes.UNAUTHORIZED:
            self._node = None  # a SuperLink that was started again knows it by another number
            ours = response.headers.get("content-type", "").startswith("text/plain")
            self._tell(
                f"The coordinator refuses this node. {response.text}" if ours else "Joining again."
            )
        elif self._node is None:
            self._tell(
                "The coordinator counts this site as connected already. After a crash that lasts "
                f"{2 * PROMISED_SECONDS} s. If it goes on, another node has this key."
            )
        else:
            self._tell("A message was dropped: its run has ended, or no longer waits for it.")
            return
        time.sleep(RETRY_SECONDS)

    def _tell(self, text: str) -> None:
        if text != self._said:
            self._say(text)
        self._said = text
