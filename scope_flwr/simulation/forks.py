"""Ray workers that are forked from a process which has imported torch, and so need not do that."""

import json
import multiprocessing
import os
import runpy
import socket
import sys

import numpy as np
from threadpoolctl import threadpool_limits

from scope_flwr.simulation import stand_in

WORKER_PREFIX = [sys.executable, "-I", "-S", stand_in.__file__]


def listen() -> socket.socket:
    """Open the socket at which Ray's requests for workers wait until `fork` is called."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(stand_in.SOCKET)
    listener.listen()
    return listener


def fork(listener: socket.socket, count: int, threads: int) -> None:
    """Fork processes that each become one Ray worker with that many threads.

    Call it before this process uses CUDA, gRPC or several threads, none of which survive a fork.
    """
    with listener:
        for _ in range(count):
            arguments = (listener, threads)
            multiprocessing.get_context("fork").Process(target=_work, args=arguments).start()


def _work(listener: socket.socket, threads: int) -> None:
    import torch

    np.random.seed()  # Otherwise all workers would draw alike in a user's unseeded code.
    if "OMP_NUM_THREADS" not in os.environ:  # Ray sets it, but the libraries have read it by now.
        torch.set_num_threads(threads)
        threadpool_limits(threads)
    with listener:
        connection, _ = listener.accept()
    with connection:
        command, environment = json.loads(connection.makefile("rb").readline())
        connection.sendall(b"!")
        # Setting all of them anew would keep Ray from naming the process for `ps`.
        os.environ.update(environment.items() - os.environ.items())
        # The words before it only prepare a runtime environment, and ours is empty.
        first = next(n for n, word in enumerate(command) if word.endswith("default_worker.py"))
        sys.argv = [word for word in command[first:] if not word.startswith("--language=")]
        runpy.run_path(sys.argv[0], run_name="__main__")
