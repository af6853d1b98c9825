"""The HTTP servers behind a SuperLink's two ports: the sites' and its operator's."""

import logging
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from scope_flwr.flower.same_user import is_same_user

KEEP_ALIVE_SECONDS = 75

_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _SameUserOnly(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        theirs, ours = self.client, self.server
        if not (
            theirs and ours and theirs[0] == "127.0.0.1" and is_same_user(theirs[1], ours[1] or 0)
        ):
            transport.write(_REFUSAL)
            transport.close()


def server(app: Any, host: str, port: int, **options: Any) -> uvicorn.Server:
    """Build a quiet server for `app`, which trusts no proxy's headers. `options` are uvicorn's."""
    quiet: dict[str, Any] = {"log_level": logging.WARNING, "access_log": False, "ws": "none"}
    quiet |= {"proxy_headers": False, "timeout_keep_alive": KEEP_ALIVE_SECONDS}
    return uvicorn.Server(uvicorn.Config(app, host, port, **quiet, **options))


def operators_server(app: FastAPI, port: int) -> uvicorn.Server:
    """Build a server on loopback that refuses connections from every other user of the machine."""
    return server(app, "127.0.0.1", port, http=_SameUserOnly)
