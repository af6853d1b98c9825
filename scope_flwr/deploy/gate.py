"""The coordinator's public port. It lets only the sites' own fleet calls through to Flower."""

import json
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pydantic
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import scope_flwr
from scope_flwr.deploy.connections import GONE_SECONDS, Connections
from scope_flwr.deploy.status import Activity, SiteStatus
from scope_flwr.errors import ScopeError
from scope_flwr.flower.fleet import ACTIVITY_HEADER, PROCESS_HEADER
from scope_flwr.flower.private import node_auth
from scope_flwr.flower.private.node_auth import MOST_AHEAD, MOST_BEHIND
from scope_flwr.flower.processes import OPERATOR_HEADER, RELEASE_HEADER
from scope_flwr.privacy.identity import read_public_key

NODE_PATHS = frozenset(
    f"/v1/fleet/{call}"
    for call in (
        *("activate-node", "deactivate-node", "send-node-heartbeat"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)

_VERSION = r"[0-9][0-9A-Za-z.+]{0,30}"  # a site's words are shown in a terminal


class Refusal(Exception):
    """The gate turns a node away. The node is told this error's text."""


class Members:
    """The sites whose keys lie in a folder just now, and what was last heard of each.

    Args:
        folder: Holds each site's NAME.pub.
        register: Tells Flower of a site's public key.
        log: Gets a sentence whenever a site comes, goes or is refused.
    """

    def __init__(
        self, folder: Path, register: Callable[[bytes], None], log: Callable[[str], None]
    ) -> None:
        self._folder, self._register, self._log = folder, register, log
        self._stamps: list[tuple[Path, int]] = []
        self._names: dict[bytes, str] = {}
        self._heard: dict[str, tuple[float, SiteStatus]] = {}

    def refresh(self) -> None:
        """Read the keys again if their files have changed."""
        stamps = [(path, path.stat().st_mtime_ns) for path in sorted(self._folder.glob("*.pub"))]
        if stamps == self._stamps:
            return
        names = {}
        for path, _ in stamps:
            try:
                self._register(key := node_auth.key_bytes(read_public_key(path)))
                names[key] = path.stem
            except ScopeError as error:
                self._log(f"Warning: {error}")
        self._stamps, self._names = stamps, names
        self._log(f"The sites are: {', '.join(names.values())}.")

    def admit(self, headers: Mapping[str, str]) -> str:
        """Return the site that signed a call with these headers, or raise a Refusal.

        Flower checks the same again, but only after it has read the whole request.
        """
        if (signed := node_auth.signer(headers, self._names)) is None:
            raise Refusal("Its key is not one of the sites'. `deploy add-site` adds it.")
        site, ahead = self._names[signed[0]], signed[1]
        if not -MOST_BEHIND < ahead < MOST_AHEAD:
            how = "ahead of" if ahead > 0 else "behind"
            cause = (
                f"Its clock is about {abs(ahead):.0f} s {how} the coordinator's. Flower takes "
                f"{MOST_AHEAD} s ahead and {MOST_BEHIND} s behind. Set both by NTP."
            )
        else:
            cause = _other_release(headers)
        if cause:
            self.hear(site, SiteStatus(connected=False, refused=cause))
            raise Refusal(cause)
        return site

    def hear(self, site: str, status: SiteStatus) -> None:
        """Keep a site's newest status, and log it if the site has come, gone or been refused."""
        before = self._heard.get(site, (0, SiteStatus(connected=False)))[1]
        if (status.connected, bool(status.refused)) != (before.connected, bool(before.refused)):
            state = "has connected." if status.connected else "has left."
            self._log(
                f"{site} is refused. {status.refused}" if status.refused else f"{site} {state}"
            )
        self._heard[site] = (time.monotonic(), status)

    def statuses(self) -> dict[str, SiteStatus]:
        """Return each site's status. One that has long been silent counts as not connected."""
        statuses = dict.fromkeys(self._names.values(), SiteStatus(connected=False))
        for site in statuses.keys() & self._heard.keys():
            when, status = self._heard[site]
            silent = time.monotonic() - when
            # A node that was refused may have ended, and its cause is still the one to show.
            status = status if silent < GONE_SECONDS or status.refused else statuses[site]
            statuses[site] = status.model_copy(update={"silent_seconds": round(silent)})
        return statuses


class Gate:
    """The ASGI app at the public port: it checks each call, and passes the good ones to `flower`.

    Its /health page names the release, and the `operator_port` that commands must use.
    """

    def __init__(
        self, flower: ASGIApp, members: Members, connections: Connections, operator_port: int
    ) -> None:
        self._flower, self._members, self._connections = flower, members, connections
        headers = {OPERATOR_HEADER: str(operator_port), RELEASE_HEADER: scope_flwr.__version__}
        self._health = PlainTextResponse("", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one HTTP call."""
        asked, headers = (scope["method"], scope["path"]), Headers(scope=scope)
        if asked == ("GET", "/health"):
            return await self._health(scope, receive, send)
        if asked[0] != "POST" or asked[1] not in NODE_PATHS:
            refusal = PlainTextResponse("This port serves the sites' nodes only.", 403)
            return await refusal(scope, receive, send)
        try:
            site = self._members.admit(headers)
        except Refusal as cause:
            return await _refusal(str(cause), headers)(scope, receive, send)
        await self._pass_on(site, scope, receive, send)

    async def _pass_on(self, site: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Let Flower answer, and keep track of what goes by."""
        headers, connections = Headers(scope=scope), self._connections
        key = node_auth.claimed_key(headers)
        call, process = scope["path"].rpartition("/")[2], headers.get(PROCESS_HEADER, "")
        enter = connections.join if call == "activate-node" else connections.hear
        if not enter(key, process):
            return await Response(status_code=409)(scope, receive, send)
        if call == "pull-messages":
            connections.withdraw_if_unanswered(key)
        elif call == "deactivate-node":
            connections.leave(key)
        body, succeeded = bytearray(), False

        async def receiving() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                connections.hear(key, process)  # a slow upload can crowd the heartbeats out
                if call == "push-messages":
                    body.extend(message.get("body", b""))
                    if not message.get("more_body"):
                        connections.note_reply(key, bytes(body))
            return message

        async def sending(message: Message) -> None:
            nonlocal succeeded
            if message.get("status") == 200:
                succeeded, stays = True, call != "deactivate-node"
                self._members.hear(site, SiteStatus(connected=stays, activity=_activity(headers)))
                MutableHeaders(scope=message)[RELEASE_HEADER] = scope_flwr.__version__
            elif succeeded and call == "pull-messages":
                body.extend(message.get("body", b""))
                if not message.get("more_body"):
                    connections.note_request(key, bytes(body))
            await send(message)

        await self._flower(scope, receiving, sending)


def _other_release(headers: Mapping[str, str]) -> str:
    """Return why a node cannot take part if it runs another release, and otherwise ""."""
    if (release := headers.get(RELEASE_HEADER)) == scope_flwr.__version__:
        return ""
    if release is not None:
        theirs = f"scope-flwr {release}" if re.fullmatch(_VERSION, release) else "another release"
    elif ACTIVITY_HEADER in headers:
        theirs = "scope-flwr 0.2.0"
    else:
        theirs = "scope-flwr 0.1.0 or Flower's own flower-supernode"
    return (
        f"It runs {theirs}, and the coordinator runs scope-flwr {scope_flwr.__version__}. Install "
        "the same release on both, and start the site with `scope-flwr deploy node`."
    )


def _refusal(cause: str, headers: Mapping[str, str]) -> Response:
    if ACTIVITY_HEADER in headers or not node_auth.uses_flowers_client(headers):
        return PlainTextResponse(cause, 401)
    return JSONResponse(node_auth.as_flower_error(cause), 412)


def _activity(headers: Mapping[str, Any]) -> Activity:
    try:
        return Activity.model_validate(json.loads(headers.get(ACTIVITY_HEADER, "{}")))
    except (ValueError, pydantic.ValidationError):
        return Activity()
