"""Flower's SuperLink, with its control and task APIs open to this user alone."""

import logging
from typing import Any

import uvicorn
from fastapi import FastAPI
from flwr.common.constant import ISOLATION_MODE_SUBPROCESS, TRANSPORT_TYPE_GRPC_RERE
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig, load_control_authn_plugin
from flwr.superlink.main import create_app
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from scope_flwr.flower.own_user import is_own

KEEP_ALIVE_SECONDS = 75

_REFUSAL = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _OwnUserOnly(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        theirs, ours = self.client, self.server
        if not (theirs and ours and theirs[0] == "127.0.0.1" and is_own(theirs[1], ours[1] or 0)):
            transport.write(_REFUSAL)
            transport.close()


def superlink_app(port: int) -> FastAPI:
    """It keeps its state in memory, so no upload is left on the disk."""
    config = SuperLinkLifespanConfig(
        host="127.0.0.1",
        port=port,
        simulation=False,
        enable_supernode_auth=True,  # so no node can register itself
        database=FLWR_IN_MEMORY_DB_NAME,
        isolation=ISOLATION_MODE_SUBPROCESS,
        runtime_dependency_install=False,
        authn_plugin=load_control_authn_plugin(),
        fleet_api_type=TRANSPORT_TYPE_GRPC_RERE,
        insecure=True,  # on loopback
        control_address="",
        health_server_address=None,
        certificates=None,
        superexec_auth_secret=None,
        event_log_plugin=None,
        fleet_event_log_plugin=None,
        enable_event_log=False,
        artifact_provider=None,
        fleet_api_address=None,
        ssl_ca_certfile=None,
        ssl_certfile=None,
        ssl_keyfile=None,
    )
    return create_app(config, SuperLinkLifespan)


def server(app: Any, host: str, port: int, **options: Any) -> uvicorn.Server:
    quiet: dict[str, Any] = {"log_level": logging.WARNING, "access_log": False, "ws": "none"}
    quiet |= {"proxy_headers": False, "timeout_keep_alive": KEEP_ALIVE_SECONDS}
    return uvicorn.Server(uvicorn.Config(app, host, port, **quiet, **options))


def operators_server(app: FastAPI, port: int) -> uvicorn.Server:
    return server(app, "127.0.0.1", port, http=_OwnUserOnly)
