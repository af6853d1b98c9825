"""Flower's SuperLink as an app that we serve ourselves."""

from fastapi import FastAPI
from flwr.common.constant import ISOLATION_MODE_SUBPROCESS, TRANSPORT_TYPE_GRPC_RERE
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig, load_control_authn_plugin
from flwr.superlink.main import create_app


def superlink_app(port: int) -> FastAPI:
    """Build a SuperLink whose own processes reach it at `port` on loopback.

    It keeps its state in memory, so no upload is left on the disk.
    """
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
