"""Start one of Flower's programs under a keeper, and ask whether it is up."""

import http.client
import socket
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

OPERATOR_HEADER = "scope-operator-port"
RELEASE_HEADER = "scope-release"  # on each call of a node, and each answer of the SuperLink
_LONGEST_TEMP_PATH = 24  # Ray's sockets lie below it, and a socket's path has 107 bytes


def new_scratch() -> Path:
    """Create a temporary folder whose path is short enough for Ray's sockets."""
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_PATH
    return Path(tempfile.mkdtemp(prefix="scope", dir=None if short else "/tmp"))


class Supervised:
    """A command that is ended, with all that it started, when this process ends in any way.

    Args:
        command: The program and its arguments.
        scratch: The folder in which it runs, which is removed at its end.
        environment: Its whole environment.
        log: Where its output goes. Without one, it goes where ours does.
        grace: The seconds that it gets to stop by itself before it is killed.
    """

    def __init__(
        self,
        command: Sequence[str],
        scratch: Path,
        environment: Mapping[str, str],
        *,
        log: IO[bytes] | None = None,
        grace: float = 0,
    ) -> None:
        self._keeper = subprocess.Popen(
            [sys.executable, "-m", "scope_flwr.flower.keeper", str(scratch), str(grace), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=scratch,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then tidies up
        )

    def is_running(self) -> bool:
        """Whether the command, or the tidying up after it, is still going on."""
        return self._keeper.poll() is None

    def wait(self) -> None:
        """Wait until the command has ended by itself."""
        self._keeper.wait()

    def close(self) -> None:
        """Stop the command, and wait until nothing of it is left."""
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()


def free_port() -> int:
    """Return a port of loopback at which nothing listens just now."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def health(host: str, port: int, authority: Path | None = None) -> dict[str, str] | None:
    """Return the headers with which a SuperLink answers there, or None if none does.

    With an `authority`, it must answer over TLS, with a certificate that this authority signed.
    """
    if authority:
        context = ssl.create_default_context(cafile=authority)
        connection: http.client.HTTPConnection = http.client.HTTPSConnection(
            host, port, timeout=5, context=context
        )
    else:
        connection = http.client.HTTPConnection(host, port, timeout=5)
    try:
        connection.request("GET", "/health")
        response = connection.getresponse()
        headers = {name.lower(): text for name, text in response.getheaders()}
        return headers if response.status == http.client.OK else None
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
