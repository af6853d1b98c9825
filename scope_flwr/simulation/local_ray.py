"""Start Ray on this machine, with only its control store, its scheduler and our workers.

`ray.init` would also start five Python programs for dashboards, metrics, logs, autoscaling and
runtime environments, and each worker would import torch for itself. Leaving those out needs Ray's
private modules. Flower pins Ray's version, and tests/flower/test_flower.py checks what runs.
"""

import functools
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray

from scope_flwr.simulation import forks
from scope_flwr.simulation.resources import Shares

_OUTPUT = "SCOPE_FLWR_OUTPUT"
_NO_AGENTS = {"RAY_enable_metrics_collection": "0", "RAY_task_events_report_interval_ms": "0"}
# A scheduler that is alone need not tell others of its resources ten times a second.
_FEW_REPORTS = {"RAY_raylet_report_resources_period_milliseconds": "1000"}
_NO_PORT = -1  # With 0, the scheduler would wait until an agent had chosen one.


def start(shares: Callable[[], Shares], output: Path, prepare: Callable[[], None]) -> None:
    """Start Ray in the working folder, and connect this process to it.

    Args:
        shares: Waits until it is known which workers Ray must have room for, and returns them.
        output: The file to which the workers print.
        prepare: Imports what the workers need. It is called while Ray starts.
    """
    if sys.platform != "linux":  # The system's own libraries do not survive a fork on macOS.
        resources = _resources(shares())
        ray.init("local", **resources, include_dashboard=False, logging_level=logging.WARNING)
        return
    os.environ |= {_OUTPUT: str(output.absolute()), **_NO_AGENTS, **_FEW_REPORTS}
    os.environ.pop("RAY_RUNTIME_ENV_HOOK", None)
    address, sender = multiprocessing.Pipe(duplex=False)
    multiprocessing.get_context("fork").Process(target=_host, args=(shares, sender)).start()
    sender.close()
    listener = forks.listen()
    prepare()
    forks.fork(listener, shares().workers, shares().cpus)
    ray.init(address.recv(), logging_level=logging.WARNING, log_to_driver=False)


@functools.cache
def print_to_launcher() -> None:
    """In a worker that `start` has begun, print where the launcher reads, and not to Ray's logs."""
    if path := os.environ.get(_OUTPUT):
        with Path(path).open("ab") as output:
            for stream in (1, 2):
                os.dup2(output.fileno(), stream)


def _resources(shares: Shares) -> dict[str, Any]:
    return {"num_cpus": shares.workers * shares.cpus, "num_gpus": shares.devices}


def _host(shares: Callable[[], Shares], address: Connection) -> None:
    """Start Ray's own processes, and stay, since they end when their parent does."""
    from ray._private import services
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class BareNode(Node):
        def start_api_server(self, **options: Any) -> None:
            self._webui_url = ""

    start_process = services.start_ray_process
    services.start_ray_process = lambda command, *args, **options: start_process(
        [word for option in command for word in _our_way(option)], *args, **options
    )
    unused: dict[str, Any] = {"no_monitor": True, "include_log_monitor": False}
    with socket.socket() as closed:  # It holds the idle agent's port, so that nobody else can.
        closed.bind(("127.0.0.1", 0))
        parameters = RayParams(
            **_resources(shares()),
            **unused,
            include_dashboard=False,
            runtime_env_agent_port=closed.getsockname()[1],
        )
        node = BareNode(parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True)
        address.send(node.gcs_address)
        signal.pause()


def _our_way(option: str) -> list[str]:
    """Change one of the scheduler's options. It insists on two agents, which may do nothing."""
    name, _, value = option.partition("=")
    if name == "--python_worker_command":
        return [f"{name}={subprocess.list2cmdline(forks.WORKER_PREFIX)} {value}"]
    if name in ("--dashboard_agent_command", "--runtime_env_agent_command"):
        return [f'{name}=sh -c "exec sleep {2**31 - 1}"']  # The shell ignores added options.
    if name == "--metrics_export_port":
        return [f"{name}={_NO_PORT}", f"--dashboard_agent_listen_port={_NO_PORT}"]
    return [f"{name}={_NO_PORT}" if name == "--metrics-agent-port" else option]
