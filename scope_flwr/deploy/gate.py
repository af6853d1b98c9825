"""The coordinator's public port. It lets only the sites' own fleet calls through to Flower."""

import asyncio
import base64
import datetime
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pydantic
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import (
    bytes_to_public_key,
    public_key_to_bytes,
    verify_signature,
)
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scope_flwr.deploy.status import Activity, SiteStatus
from scope_flwr.errors import ScopeError
from scope_flwr.flower.fleet import ACTIVITY_HEADER, PROMISED_SECONDS
from scope_flwr.flower.processes import OPERATOR_HEADER
from scope_flwr.privacy.identity import read_public_key

NODE_PATHS = frozenset(
    f"/v1/fleet/{call}"
    for call in (
        *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
        *("pull-messages", "push-messages", "pull-object", "push-object"),
        "confirm-message-received",
    )
)

# The server polls for lost nodes. Were one back at once, it would wait on for the lost request.
AWAY_SECONDS = 3
# In seconds, of a node's clock, as Flower has it.
MOST_AHEAD, MOST_BEHIND = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE


class Refusal(Exception):
    """Its text goes to the node."""


class Members:
    """The sites whose keys lie in `folder` just now, and what was last heard of each."""

    def __init__(
        self, folder: Path, register: Callable[[bytes], None], log: Callable[[str], None]
    ) -> None:
        self._folder, self._register, self._log = folder, register, log
        self._stamps: list[tuple[Path, int]] = []
        self._names: dict[bytes, str] = {}
        self._heard: dict[str, tuple[float, SiteStatus]] = {}

    def refresh(self) -> None:
        stamps = [(path, path.stat().st_mtime_ns) for path in sorted(self._folder.glob("*.pub"))]
        if stamps == self._stamps:
            return
        names = {}
        for path, _ in stamps:
            try:
                self._register(key := public_key_to_bytes(read_public_key(path)))
                names[key] = path.stem
            except ScopeError as error:
                self._log(f"Warning: {error}")
        self._stamps, self._names = stamps, names
        self._log(f"The sites are: {', '.join(names.values())}.")

    def admit(self, headers: Mapping[str, str]) -> str:
        """Flower checks the same again, but only after it has read the whole request."""
        try:
            key = base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER], validate=True)
            signature = base64.b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER], validate=True)
            site, stamp = self._names[key], headers[TIMESTAMP_HEADER]
            if not verify_signature(bytes_to_public_key(key), stamp.encode(), signature):
                raise ValueError
            ahead = datetime.datetime.fromisoformat(stamp).timestamp() - time.time()
        except (KeyError, ValueError):
            raise Refusal("Its key is not one of the sites'. `deploy add-site` adds it.") from None
        if not -MOST_BEHIND < ahead < MOST_AHEAD:
            how = "ahead of" if ahead > 0 else "behind"
            cause = (
                f"Its clock is about {abs(ahead):.0f} s {how} the coordinator's. Flower takes "
                f"{MOST_AHEAD} s ahead and {MOST_BEHIND} s behind. Set both by NTP."
            )
            self.hear(site, SiteStatus(connected=False, refused=cause))
            raise Refusal(cause)
        return site

    def hear(self, site: str, status: SiteStatus) -> None:
        before = self._heard.get(site, (0, SiteStatus(connected=False)))[1]
        if (status.connected, bool(status.refused)) != (before.connected, bool(before.refused)):
            state = "has connected." if status.connected else "has left."
            self._log(
                f"{site} is refused. {status.refused}" if status.refused else f"{site} {state}"
            )
        self._heard[site] = (time.monotonic(), status)

    def statuses(self) -> dict[str, SiteStatus]:
        found = dict.fromkeys(self._names.values(), SiteStatus(connected=False))
        for site in found.keys() & self._heard.keys():
            when, status = self._heard[site]
            silent = time.monotonic() - when
            status = status if silent < 2 * PROMISED_SECONDS else found[site]
            found[site] = status.model_copy(update={"silent_seconds": round(silent)})
        return found


class Gate:
    """`online_until` tells when Flower gives, or gave, the node with a key up."""

    def __init__(
        self,
        flower: ASGIApp,
        members: Members,
        operator_port: int,
        online_until: Callable[[bytes], float],
    ) -> None:
        self._flower, self._members, self._online_until = flower, members, online_until
        self._health = PlainTextResponse("", headers={OPERATOR_HEADER: str(operator_port)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked, headers = (scope["method"], scope["path"]), Headers(scope=scope)
        if asked == ("GET", "/health"):
            return await self._health(scope, receive, send)
        if asked[0] != "POST" or asked[1] not in NODE_PATHS:
            refusal = PlainTextResponse("This port serves the sites' nodes only.", 403)
            return await refusal(scope, receive, send)
        try:
            site = self._members.admit(headers)
        except Refusal as cause:
            return await PlainTextResponse(str(cause), 401)(scope, receive, send)
        if asked[1].endswith("/activate-node"):
            key = base64.b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
            if (left := self._online_until(key) - time.time()) < 1:  # else Flower refuses it
                await asyncio.sleep(left + AWAY_SECONDS)

        async def watched(message: Message) -> None:
            if message.get("status") == 200:
                stays = not asked[1].endswith("deactivate-node")
                self._members.hear(site, SiteStatus(connected=stays, activity=_activity(headers)))
            await send(message)

        await self._flower(scope, receive, watched)


def _activity(headers: Mapping[str, Any]) -> Activity:
    try:
        return Activity.model_validate(json.loads(headers.get(ACTIVITY_HEADER, "{}")))
    except (ValueError, pydantic.ValidationError):
        return Activity()
