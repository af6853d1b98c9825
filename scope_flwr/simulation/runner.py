"""The launcher's handle on the process that does its simulated runs, which is `run_queue`."""

import dataclasses
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from scope_flwr.config import Settings
from scope_flwr.config.extensions import code_named_by
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.flower.environment import cluster_address, private_environment
from scope_flwr.flower.processes import Supervised, new_scratch
from scope_flwr.simulation.backbone_facts import BackboneFacts

if TYPE_CHECKING:
    from scope_flwr.simulation.resources import Shares

# These lie in the scratch folder.
START, CHECKED, RUNS, OUTPUT = "start.json", "checked.json", "runs.json", "output"
ASKED, FACTS = "asked.json", "facts.json"
POLL_SECONDS, LONGEST_POLL_SECONDS = 0.03, 0.3

# A message of adapters goes straight to its worker, which costs less than Ray's object store.
_DIRECT_MESSAGES = {"RAY_max_direct_call_object_size": str(2**22)}


class Runner:
    """Starts the process that will do `runs`. It imports torch while the launcher reads the data.

    Ray starts, and loads the first run's backbone, as soon as `start_workers` is called. With
    `finds_facts`, the process first opens the runs' backbones, for `facts`.
    """

    def __init__(self, runs: Sequence[Settings], finds_facts: bool = False) -> None:
        self._first = runs[0]
        self.scratch = new_scratch()
        if finds_facts:
            write_json(self.scratch / ASKED, [settings.as_dict() for settings in runs])
        # The launcher fetches the weights and the data, so the runs need no hub.
        environment = private_environment(self.scratch) | {"HF_HUB_OFFLINE": "1"}
        if not cluster_address():
            environment = _DIRECT_MESSAGES | environment
            # A worker reads these as it imports Ray, which a forked one does before Ray can give
            # them: its job, which is the first of a new Ray, and the process that it ends with.
            environment |= {"RAY_JOB_ID": "01000000", "RAY_RAYLET_PID": str(os.getpid())}
        if any(code_named_by(settings.as_dict()) for settings in runs):
            # A module that the launcher could import must be found from another folder too.
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
        command = [sys.executable, "-m", "scope_flwr.simulation.run_queue"]
        with (self.scratch / OUTPUT).open("ab") as output:
            self._output = (self.scratch / OUTPUT).open("rb")  # it outlasts the folder
            self._process = Supervised(command, self.scratch, environment, log=output)

    def start_workers(self, shares: "Shares") -> None:
        """Say which workers Ray is to have."""
        self._tell(START, {"settings": self._first.as_dict(), "shares": dataclasses.asdict(shares)})

    def fingerprint(self) -> str | None:
        """Wait for the fingerprint of the first run's backbone, and pass on its checks' warnings.

        Return None if the checks of it or of the method failed.
        """
        if (checked := self._awaited(CHECKED)) is None:
            return None
        for warning in checked["warnings"]:
            logging.getLogger(__name__).warning(warning)
        return checked["fingerprint"]

    def facts(self) -> list[BackboneFacts]:
        """Wait for the facts of each run's backbone. There are none unless all opened plainly."""
        return [BackboneFacts(*one) for one in self._awaited(FACTS) or ()]

    def run(self, runs: Sequence[Settings], log: Path, finished: Callable[[], bool]) -> None:
        """Do `runs` until `finished()`, which is polled. Raise if the process ends before that."""
        self._tell(RUNS, [settings.as_dict() for settings in runs])
        printed, began = b"", time.monotonic()
        with log.open("ab", buffering=0) as copy:
            while True:
                running, over = self._process.is_running(), finished()
                copy.write(news := self._output.read())
                printed = (printed + news)[-4000:]
                if over:
                    return
                if not running:
                    tail = "\n".join(printed.decode(errors="replace").strip().splitlines()[-8:])
                    raise ScopeError(f"Flower ended early: {tail}\nIts log is {log}.")
                # Each look takes a CPU from the training, so a long run gets fewer of them.
                waited = time.monotonic() - began
                time.sleep(min(POLL_SECONDS + waited / 100, LONGEST_POLL_SECONDS))

    def _awaited(self, name: str) -> Any:
        """Return what the process writes into this file, or None if it ends without."""
        while self._process.is_running():
            try:
                return json.loads((self.scratch / name).read_bytes())
            except FileNotFoundError:
                time.sleep(POLL_SECONDS)
        return None

    def _tell(self, name: str, content: object) -> None:
        try:
            write_json(self.scratch / name, content)
        except (OSError, ScopeError):
            if self._process.is_running():  # Otherwise its folder is gone, and `run` says why.
                raise

    def close(self) -> None:
        """Stop the process and its Ray, and remove their files."""
        self._process.close()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
