"""Whether a connection to a loopback port comes from this user. Flower's local APIs do not ask."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_ESTABLISHED = "01"  # a socket that is closing is listed as root's
_LOOPBACK = f"{int.from_bytes(bytes([127, 0, 0, 1]), sys.byteorder):08X}"


def is_own(their_port: int, our_port: int) -> bool:
    """Both ends are at 127.0.0.1."""
    ask = kernel_says if sys.platform == "linux" else a_process_has
    return any(ask(their_port, our_port) for _ in range(3))  # a changing table can hide a line


def kernel_says(their_port: int, our_port: int) -> bool:
    """This also holds across containers that share a network."""
    wanted = [f"{_LOOPBACK}:{their_port:04X}", f"{_LOOPBACK}:{our_port:04X}", _ESTABLISHED]
    with Path("/proc/net/tcp").open() as table:
        return any(
            row[1:4] == wanted and int(row[7]) == os.getuid() for row in map(str.split, table)
        )


def a_process_has(their_port: int, our_port: int) -> bool:
    wanted = (("127.0.0.1", their_port), ("127.0.0.1", our_port))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp4") if process.uids().real == os.getuid() else []
            if any((one.laddr, one.raddr) == wanted for one in sockets):
                return True
    return False
