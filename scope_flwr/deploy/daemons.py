"""Run a bundle's SuperLink or SuperNode, with Flower's outbound calls switched off."""

import dataclasses
import ipaddress
import shlex
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from shutil import rmtree

import tomli_w

from scope_flwr.deploy.bundles import NODE_KEY, Bundle, address
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.flower import wording
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.flower_run import FlowerCli
from scope_flwr.flower.processes import Supervised, answers, new_scratch

START_SECONDS = 180
GRACE_SECONDS = 8
# The SuperLink refuses a killed node's key for a minute, until it has missed its heartbeats.
RETRY_SECONDS = 150


@contextmanager
def connected(bundle: Bundle, host: str) -> Iterator[FlowerCli]:
    scratch = new_scratch()
    try:
        connection = {"address": address(host, bundle.port)}
        connection["root-certificates"] = str(bundle.authority)
        yield FlowerCli(scratch, private_environment(scratch), connection)
    finally:
        rmtree(scratch, ignore_errors=True)


def local_host(bundle: Bundle) -> str | None:
    """Where the coordinator's own SuperLink answers, if it does."""
    hosts = dict.fromkeys(["127.0.0.1", bundle.host])
    return next((host for host in hosts if answers(host, bundle.port, bundle.authority)), None)


def serve_link(bundle: Bundle, state: Path, bind: str | None) -> None:
    bind = bind or _default_bind(bundle.host)
    _check_free(bind, bundle.port)
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    command = [
        *("flower-superlink", "--host", bind, "--port", str(bundle.port)),
        *("--ssl-ca-certfile", str(bundle.authority)),
        *("--ssl-certfile", str(bundle.path / "server.pem")),
        *("--ssl-keyfile", str(bundle.path / "server.key")),
        *("--enable-supernode-auth", "--database", str(state / "superlink.db")),
        "--disable-runtime-dependency-installation",
    ]
    with closing(_start(command, new_scratch())) as link:
        deadline = time.monotonic() + START_SECONDS
        while (host := local_host(bundle)) is None:
            if not link.is_running() or time.monotonic() > deadline:
                raise ScopeError(f"The SuperLink did not come up at port {bundle.port}.")
            time.sleep(0.3)
        with connected(bundle, host) as cli:
            for key in bundle.node_keys():
                reply = cli.call("supernode", "register", str(key), "--name", key.stem)
                complaint = reply.get("error-message", "")
                if not reply.get("success") and not wording.is_registered_already(complaint):
                    raise ScopeError(f"Cannot register {key}: {complaint}")
        sites = ", ".join(key.stem for key in bundle.node_keys())
        print(f"Ready at {address(bundle.host, bundle.port)} for {sites}.", flush=True)
        link.wait()
    raise ScopeError("The SuperLink has stopped.")


def serve_node(bundle: Bundle, config: NodeConfig) -> None:
    """Start the SuperNode again whenever it ends, unless it keeps ending at once."""
    port = bundle.local_port
    _check_free("127.0.0.1", port)
    failing_since = time.monotonic()
    while True:
        started, scratch = time.monotonic(), new_scratch()
        (scratch / "node.toml").write_text(tomli_w.dumps(dataclasses.asdict(config)), "utf-8")
        command = [
            *("flower-supernode", "--superlink", address(bundle.host, bundle.port)),
            *("--root-certificates", str(bundle.authority)),
            *("--auth-supernode-private-key", str(bundle.path / NODE_KEY)),
            *("--port", str(port), "--node-config", str(scratch / "node.toml")),
        ]
        with closing(_start(command, scratch)) as node:
            node.wait()
        if time.monotonic() - started > RETRY_SECONDS:
            failing_since = time.monotonic()
        elif time.monotonic() - failing_since > RETRY_SECONDS:
            raise ScopeError(
                "The SuperLink keeps refusing this node. Its key must be in the coordinator's "
                "nodes folder, and no other node may be using it."
            )
        print("The SuperNode has ended. Starting it again in 10 s.", flush=True)
        time.sleep(10)


def _start(command: list[str], scratch: Path) -> Supervised:
    print(f"$ {shlex.join(command)}", flush=True)
    return Supervised(command, scratch, private_environment(scratch), grace=GRACE_SECONDS)


def _default_bind(host: str) -> str:
    try:
        own = ipaddress.ip_address(host)
    except ValueError:
        return "127.0.0.1" if host == "localhost" else "0.0.0.0"
    return host if own.is_loopback else "::" if own.version == 6 else "0.0.0.0"


def _check_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ScopeError(f"Cannot listen at {address(host, port)}: {error.strerror}.") from None
