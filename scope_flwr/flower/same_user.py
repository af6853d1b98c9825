"""Whether a connection to a loopback port comes from this user. Flower's local APIs do not ask."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_ESTABLISHED = "01"  # a socket that is closing is listed as root's
_LOOPBACK = f"{int.from_bytes(bytes([127, 0, 0, 1]), sys.byteorder):08X}"


def is_same_user(their_port: int, our_port: int) -> bool:
    """Whether this user holds the other end of the connection between two ports of 127.0.0.1."""
    ask = in_kernel_table if sys.platform == "linux" else in_our_processes
    return any(ask(their_port, our_port) for _ in range(3))  # a changing table can hide a line


def in_kernel_table(their_port: int, our_port: int) -> bool:
    """Look the connection up in Linux's table, which covers containers on one network too."""
    wanted = [f"{_LOOPBACK}:{their_port:04X}", f"{_LOOPBACK}:{our_port:04X}", _ESTABLISHED]
    with Path("/proc/net/tcp").open() as table:
        return any(
            row[1:4] == wanted and int(row[7]) == os.getuid() for row in map(str.split, table)
        )


def in_our_processes(their_port: int, our_port: int) -> bool:
    """Look for the connection among the sockets of this user's processes, on any system."""
    wanted = (("127.0.0.1", their_port), ("127.0.0.1", our_port))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp4") if process.uids().real == os.getuid() else []
            if any((one.laddr, one.raddr) == wanted for one in sockets):
                return True
    return False
