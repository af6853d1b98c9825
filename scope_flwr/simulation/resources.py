"""Share the CPUs and GPUs that this process was given among the virtual clients."""

import logging
import math
import os
import socket
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import joblib
import psutil

from scope_flwr.config.groups import MachineSettings
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import cluster_address, switches

WORKER_MEMORY = 4 * 2**30  # a worker on the CPU, with room for a ViT-B's activations
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA's, WSL's and AMD's
THREAD_SCALING = 0.65  # In batches of 8, t threads train about t ** 0.65 times as fast as one.
SERVERS_SHARE = 0.15  # of the work in a usual run


@dataclass(frozen=True)
class Machine:
    """The CPUs, the GPUs and the bytes of memory that a simulation may use on one machine."""

    cpus: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class Shares:
    """The number of Ray workers, and each one's CPUs and GPUs.

    A worker answers for one client at a time. With `whole_runs` it does one run at a time instead.
    """

    workers: int
    cpus: int
    gpus: float
    whole_runs: bool = False

    @property
    def devices(self) -> int:
        """The GPUs that all the workers fill."""
        return math.ceil(self.workers / math.floor(1 / self.gpus)) if self.gpus else 0

    def describe(self) -> str:
        """Return the shares in words, for the line that starts a run."""
        each = f"{self.cpus} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")
        return f"{self.workers} at a time, with {each} each"


def usable_cpus() -> int:
    """The CPUs that affinity, a cgroup's quota and SLURM leave to this process."""
    allotted = os.environ.get("SLURM_CPUS_PER_TASK", "")
    cpus = joblib.cpu_count()
    return min(cpus, int(allotted)) if allotted.isdigit() and int(allotted) else cpus


def require_ray() -> None:
    """Switch Ray's outbound calls off in this process, and raise a ScopeError if it is missing."""
    os.environ.update(switches())
    if not find_spec("ray"):
        raise ScopeError(
            "A simulation needs Ray, which cannot be imported here. "
            'Install it with `pip install "flwr[simulation]"`.'
        )


def find_machines(device: str = "auto") -> list[Machine]:
    """Describe this machine, or else each node of the Ray cluster at RAY_ADDRESS."""
    if address := cluster_address():
        return _cluster_machines(address)
    gpus = 0
    if device != "cpu" and any(Path(file).exists() for file in _GPU_DRIVERS):
        from scope_flwr.training.gpus import usable_gpus  # torch takes seconds to import

        gpus = usable_gpus()
    return [Machine(usable_cpus(), gpus, psutil.virtual_memory().total)]


def share(settings: MachineSettings, clients: int, machines: list[Machine]) -> Shares:
    """Choose how many of the `clients` work at once on these machines, and with what.

    Unless parallel_clients says otherwise, each GPU gets one worker, and CPUs are split in the way
    that ends a round soonest.
    """
    with_gpus = [machine for machine in machines if machine.gpus]
    if settings.device == "cuda" and not with_gpus:
        raise ScopeError("device=cuda, but no CUDA GPU is visible. Use device=cpu or auto.")
    on_gpu = bool(with_gpus) and settings.device != "cpu"
    used = with_gpus if on_gpu else machines
    # A worker cannot span machines, so shares are cut to fit the smallest.
    smallest = min(used, key=lambda machine: machine.cpus)
    wanted = math.ceil(min(settings.parallel_clients or clients, clients) / len(used))
    if settings.parallel_clients:
        each = wanted
    elif on_gpu:
        each = min(wanted, smallest.gpus)
    else:
        each = _quickest_split(wanted, smallest)
    # Ray counts in ten-thousandths of a GPU; rounding up would leave room for one worker fewer.
    gpus = math.floor(1e3 / math.ceil(each / smallest.gpus)) / 1e3 if on_gpu else 0.0
    return Shares(min(each * len(used), clients), max(smallest.cpus // each, 1), gpus)


def share_study(
    settings: MachineSettings, clients: int, runs: int, machines: list[Machine]
) -> Shares:
    """Give the workers a study's runs or each run's clients, whichever ends the study sooner."""
    by_clients = share(settings, clients, machines)
    # Each of these needs a server that is apart from its clients, as to go on without one of them.
    if settings.parallel_clients or settings.server_device or settings.quorum:
        return by_clients
    by_runs = replace(share(settings, runs, machines), whole_runs=True)
    # A whole run's server and clients each have a team of threads. Once those outnumber the CPUs,
    # OpenMP puts them to sleep after every operation, and the further CPUs gain nothing.
    if by_runs.workers == 1 and by_runs.cpus > 1 and not by_runs.gpus:
        return by_clients

    def duration(shares: Shares, tasks: int) -> float:
        speed = 1 if shares.gpus else shares.cpus**THREAD_SCALING
        return math.ceil(tasks / shares.workers) / tasks / speed

    # While the server works, as when it scores the held-out domain, all the workers wait.
    alone = duration(replace(by_clients, workers=1, cpus=machines[0].cpus), 1)
    with_server = (1 - SERVERS_SHARE) * duration(by_clients, clients) + SERVERS_SHARE * alone
    return by_runs if duration(by_runs, runs) <= 1.01 * with_server else by_clients


def _quickest_split(clients: int, machine: Machine) -> int:
    def duration(workers: int) -> float:
        return math.ceil(clients / workers) / (machine.cpus // workers) ** THREAD_SCALING

    most = min(clients, machine.cpus, max(machine.memory // WORKER_MEMORY, 1))
    return min(range(1, most + 1), key=duration)


def _cluster_machines(address: str) -> list[Machine]:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if port.isdigit() and "://" not in host:  # Ray itself retries a dead address for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        ray.shutdown()
    except OSError as error:
        raise ScopeError(f"No Ray cluster answers at RAY_ADDRESS={address}: {error}") from None
    machines = [
        Machine(int(node["CPU"]), int(node.get("GPU", 0)), int(node.get("memory", 0)))
        for node in nodes
        if node.get("CPU", 0) >= 1
    ]
    if not machines:
        raise ScopeError(f"The Ray cluster at RAY_ADDRESS={address} has no CPUs.")
    return machines
