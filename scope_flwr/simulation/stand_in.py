"""`python stand_in.py COMMAND...`: what Ray starts in the place of a worker.

It hands the command to a process of `forks` that has imported everything already, and lives for as
long as that does. If none is left, it runs the command itself. It imports nothing of ours.
"""

import json
import os
import socket
import sys

SOCKET = "forks.sock"  # It lies in the working folder, which only this user can enter.


def main(command: list[str]) -> None:
    """Have a forked process run `command`, or else become it."""
    with socket.socket(socket.AF_UNIX) as fork:
        try:
            fork.connect(SOCKET)
            fork.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
            is_taken = bool(fork.recv(1))
        except OSError:
            is_taken = False
        if is_taken:
            fork.recv(1)
            return
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
