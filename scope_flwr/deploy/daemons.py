"""Run a bundle's SuperLink or node, with Flower's outbound calls switched off."""

import fcntl
import ipaddress
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from shutil import rmtree

import scope_flwr
from scope_flwr.deploy.bundles import NODE_KEY, Bundle, address
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.flower_run import FlowerCli
from scope_flwr.flower.processes import (
    OPERATOR_HEADER,
    RELEASE_HEADER,
    Supervised,
    health,
    new_scratch,
)
from scope_flwr.wrapping import say

GRACE_SECONDS = 8
RESTART_SECONDS = 1
MOST_QUICK_ENDS = 5  # in a row, each within a minute of its start
# The SuperLink drops an upload when no chunk has come for 180 s. Flower sends two chunks at once,
# so that with its own 5 MB a line would need 0.5 Mbit/s. It reads this as it is imported.
SMALL_CHUNKS = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(2**19)}


@contextmanager
def connected(operator_port: int) -> Iterator[FlowerCli]:
    """Yield Flower's command line, connected to the running SuperLink's port for its operator."""
    scratch = new_scratch()
    try:
        connection = {"address": f"127.0.0.1:{operator_port}", "insecure": True}
        yield FlowerCli(scratch, private_environment(scratch), connection)
    finally:
        rmtree(scratch, ignore_errors=True)


def link_health(bundle: Bundle) -> dict[str, str] | None:
    """Return the headers with which the coordinator's own SuperLink answers, or None."""
    answers = (
        health(host, bundle.port, bundle.authority)
        for host in dict.fromkeys(["127.0.0.1", bundle.host])
    )
    return next((headers for headers in answers if headers is not None), None)


def operator_port(bundle: Bundle) -> int:
    """Return the port on loopback at which the running SuperLink takes this user's commands."""
    if (headers := link_health(bundle)) is None:
        raise ScopeError(
            f"No SuperLink of this federation answers at port {bundle.port}. "
            f"Start it with `scope-flwr deploy link {bundle.path}`."
        )
    if headers.get(RELEASE_HEADER) != scope_flwr.__version__:
        raise ScopeError("The SuperLink is of another release. Stop it, and start it again.")
    if health("127.0.0.1", port := int(headers[OPERATOR_HEADER])) is None:
        raise ScopeError(
            "Only the user who started the SuperLink can command it, and only on its machine."
        )
    return port


def serve_link(bundle: Bundle, state: Path, bind: str | None) -> None:
    """Run the SuperLink until it is stopped. Its log goes into `state`.

    Without an address to `bind`, it listens at all of them, unless its host is loopback.
    """
    bind = bind or _default_bind(bundle.host)
    _check_free(bind, bundle.port)
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(_start("link", [bundle.path, state, bind], new_scratch(), {})) as link:
        link.wait()
    raise ScopeError("The SuperLink has stopped.")


def serve_node(bundle: Bundle, config: NodeConfig) -> None:
    """Run a site's node. Start it again whenever it ends, unless it keeps ending at once."""
    quick_ends = 0
    with (bundle.path / NODE_KEY).open() as key:
        if not _locks(key.fileno()):
            time.sleep(0.5)  # a ping holds it for a moment
            if not _locks(key.fileno()):
                raise ScopeError(f"A node is running with {key.name} already.")
        while True:
            started, scratch = time.monotonic(), new_scratch()
            (scratch / "node.json").write_text(config.model_dump_json(), "utf-8")
            arguments: list[object] = [bundle.path, scratch / "node.json"]
            with closing(_start("resident", arguments, scratch, SMALL_CHUNKS)) as node:
                node.wait()
            quick_ends = quick_ends + 1 if time.monotonic() - started < 60 else 0
            if quick_ends == MOST_QUICK_ENDS:
                raise ScopeError("The node keeps ending. The lines above say why.")
            say(f"The node has ended. Starting it again in {RESTART_SECONDS} s.")
            time.sleep(RESTART_SECONDS)


def node_is_running(bundle: Bundle) -> bool:
    """Whether a node runs with this bundle. It has no port to ask at, but it locks its key."""
    with (bundle.path / NODE_KEY).open() as key:
        return not _locks(key.fileno())


def _locks(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _start(
    module: str, arguments: list[object], scratch: Path, variables: dict[str, str]
) -> Supervised:
    command = [sys.executable, "-m", f"scope_flwr.deploy.{module}", *map(str, arguments)]
    return Supervised(
        command, scratch, private_environment(scratch) | variables, grace=GRACE_SECONDS
    )


def _default_bind(host: str) -> str:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return "127.0.0.1" if host == "localhost" else "0.0.0.0"
    return host if ip.is_loopback else "::" if ip.version == 6 else "0.0.0.0"


def _check_free(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise ScopeError(f"Cannot listen at {address(host, port)}: {error.strerror}.") from None
