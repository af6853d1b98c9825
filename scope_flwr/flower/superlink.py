"""A SuperLink of our own for simulations, on a free loopback port."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from scope_flwr.config import Settings
from scope_flwr.errors import ScopeError
from scope_flwr.flower.environment import cluster_address, private_environment
from scope_flwr.flower.flower_run import App, FlowerCli
from scope_flwr.flower.processes import Supervised, free_port, health, new_scratch
from scope_flwr.flower.resources import Shares

START_SECONDS = 180


class SuperLink:
    def __init__(self, runs: Sequence[Settings]) -> None:
        self.scratch = new_scratch()
        # The launcher fetches the weights and the data, so the apps need no hub.
        environment = private_environment(self.scratch) | {"HF_HUB_OFFLINE": "1"}
        if any(settings.has_own_rule for settings in runs):
            paths = [environment.get("PYTHONPATH"), str(Path.cwd())]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        self._port = free_port()
        connection = {"address": f"127.0.0.1:{self._port}", "insecure": True}
        self._cli = FlowerCli(self.scratch, environment, connection)
        command = [sys.executable, "-m", "scope_flwr.flower.hosting", str(self._port)]
        with (self.scratch / "superlink.log").open("wb") as log:
            self._process = Supervised(command, self.scratch, environment, log=log)

    def run(
        self, app: App, nodes: int, shares: Shares, log: Path, finished: Callable[[], bool]
    ) -> None:
        """Run `app` until `finished()`, which is polled. Raise if Flower ends before that."""
        self._wait_until_ready()
        values = {
            "num-supernodes": nodes,
            "client-resources-num-cpus": shares.cpus,
            "client-resources-num-gpus": shares.gpus,
        }
        if not cluster_address():  # Flower fills Ray's CPUs with workers
            values["init-args-num-cpus"] = shares.workers * shares.cpus
        options = ["--federation-config", " ".join(f"{k}={v}" for k, v in values.items())]
        self._cli.run(app, options, log, finished, self._process.is_running)

    def close(self) -> None:
        self._process.close()

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        with (self.scratch / "superlink.log").open(errors="replace") as log:
            while self._process.is_running() and time.monotonic() < deadline:
                if health("127.0.0.1", self._port) is not None:
                    return
                time.sleep(0.1)
            raise ScopeError(f"Flower's SuperLink did not start:\n{log.read()[-2000:]}")


@contextmanager
def superlink(runs: Sequence[Settings]) -> Iterator[SuperLink]:
    """Start a SuperLink without waiting for it, and stop all that it started on the way out."""
    link = SuperLink(runs)
    try:
        yield link
    finally:
        link.close()
