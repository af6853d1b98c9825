"""The launcher's handle on the process that does its simulated runs, which is `run_queue`."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from scope_flwr.config import Settings
from scope_flwr.config.extensions import code_named_by
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.flower.environment import private_environment
from scope_flwr.flower.processes import Supervised, new_scratch
from scope_flwr.simulation.resources import Shares

START, CHECKED, RUNS = "start.json", "checked.json", "runs.json"  # in the scratch folder
POLL_SECONDS = 0.1


class Runner:
    """Starts the process that will do `runs`, on Ray workers with these `shares`.

    Ray starts at once, and loads the first run's backbone while the launcher reads the data.
    """

    def __init__(self, runs: Sequence[Settings], shares: Shares) -> None:
        self.scratch = new_scratch()
        # The launcher fetches the weights and the data, so the runs need no hub.
        environment = private_environment(self.scratch) | {"HF_HUB_OFFLINE": "1"}
        if any(code_named_by(settings.as_dict()) for settings in runs):
            # A module that the launcher could import must be found from another folder too.
            environment["PYTHONPATH"] = os.pathsep.join(str(Path(p).absolute()) for p in sys.path)
        start = {"settings": runs[0].as_dict(), "shares": dataclasses.asdict(shares)}
        write_json(self.scratch / START, start)
        command = [sys.executable, "-m", "scope_flwr.simulation.run_queue"]
        with (self.scratch / "output").open("wb") as output:
            self._output = (self.scratch / "output").open("rb")  # it outlasts the folder
            self._process = Supervised(command, self.scratch, environment, log=output)

    def fingerprint(self) -> str | None:
        """Wait for the fingerprint of the first run's backbone.

        Return None if the checks of it and of the method failed, or have something to tell the
        user.
        """
        while self._process.is_running():
            try:
                return json.loads((self.scratch / CHECKED).read_bytes())["fingerprint"]
            except FileNotFoundError:
                time.sleep(POLL_SECONDS)
        return None

    def run(self, runs: Sequence[Settings], log: Path, finished: Callable[[], bool]) -> None:
        """Do `runs` until `finished()`, which is polled. Raise if the process ends before that."""
        try:
            write_json(self.scratch / RUNS, [settings.as_dict() for settings in runs])
        except (OSError, ScopeError):
            if self._process.is_running():
                raise
        printed = b""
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
                time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Stop the process and its Ray, and remove their files."""
        self._process.close()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
