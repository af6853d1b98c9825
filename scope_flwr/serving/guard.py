"""Who may call the server. Each request passes here before any of its body is read."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scope_flwr.errors import ScopeError

_SHORTEST_TOKEN = 16
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_RESPONSE_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",  # The browser must not keep patients' images on its disk.
}
_TAKE_IMAGES = ("/predict", "/page/explain")  # These count their bytes as they arrive.
_OTHER_BODY_BYTES = 64_000


def is_loopback(host: str) -> bool:
    """Whether this name or address can only ever mean the machine itself."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_token(token: str | None) -> None:
    """Refuse a token that is easy to guess, or that an HTTP header cannot carry."""
    if token is not None and not re.fullmatch(rf"[!-~]{{{_SHORTEST_TOKEN},}}", token):
        raise ScopeError(
            f"The token must have at least {_SHORTEST_TOKEN} ASCII characters and no spaces. "
            "`openssl rand -hex 16` makes one."
        )


class Guard:
    """Middleware that turns away other web pages, other machines and callers without the token.

    Without a token, the request must name this machine in its Host header. That stops a web page
    which has pointed its own name at 127.0.0.1. With a token, everything but the health check and
    the page's own files needs it. The token is never a cookie, so no browser sends it unasked.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        app = self.app
        if refusal := self._refusal(scope):
            status, reason = refusal
            challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            app = JSONResponse({"detail": reason}, status, challenge)
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        host = headers.get("host", "").lower()

        # `serve` refuses this at the start, but someone else's server may be running the app.
        address, port = scope.get("server") or ("", None)
        is_remote = port is not None and not is_loopback(address)
        if is_remote and not (self.token and scope["scheme"] == "https"):
            return 403, "On any address but this machine's own, the server needs a token and TLS."
        if not self.token and not is_loopback(re.sub(r":\d+$", "", host)):
            return 403, "Without a token, the server answers only as localhost or 127.0.0.1."

        is_link = (scope["method"], path, headers.get("sec-fetch-dest")) == ("GET", "/", "document")
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if "origin" in headers:
            is_foreign |= headers["origin"].lower().partition("://")[2] != host
        if is_foreign and not is_link:
            return 403, "Other web pages may not call this server."

        if self.token and path not in ("/", "/health") and not path.startswith("/static/"):
            kind, _, given = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(), self.token.encode())
            if kind.lower() != "bearer" or not is_right:
                return 401, "Send the server's token, as the header 'Authorization: Bearer TOKEN'."

        if path not in _TAKE_IMAGES:
            if "transfer-encoding" in headers:
                return 411, "This request needs a Content-Length header."
            if int(headers.get("content-length", 0)) > _OTHER_BODY_BYTES:
                return 413, "This request is too large. Images go to POST /predict."
        return None
