"""Do simulated runs on Flower, going on past one that fails and past a Ray worker that dies."""

from collections.abc import Callable, Sequence
from pathlib import Path

from scope_flwr.config import Settings
from scope_flwr.errors import WORKER_DIED, ScopeError
from scope_flwr.flower import wording
from scope_flwr.simulation.resources import Shares
from scope_flwr.simulation.runner import Runner
from scope_flwr.store.folder import RunFolder

DEATHS_A_ROUND = 2  # a worker that dies again in the same round would only go on dying
SLOW_STARTS = 2  # Ray gives its own start 30 s, and no setting changes that


class Simulations:
    """A queue of simulated runs that share one Ray, which is started again after a failure.

    Args:
        runs: Each run's settings, with its own output_dir.
        shares: The workers, which take the runs or the runs' clients.
        log: The file to which their output is appended.

    Attributes:
        on_poll: Called several times a second with the folder of each run that is under way.
        on_end: Called with each run's folder once that run has finished or failed.
        on_restart: Called with a sentence for the user before a run is tried again.
    """

    def __init__(self, runs: Sequence[Settings], shares: Shares, log: Path) -> None:
        at_once = 1 if shares.whole_runs else shares.workers
        self._waiting = [run.replace(parallel_clients=at_once) for run in runs]
        self._shares, self._log = shares, log
        self._deaths: list[tuple[Path, int]] = []
        self._slow_starts = SLOW_STARTS
        self.on_poll: Callable[[RunFolder], None] = lambda folder: None
        self.on_end: Callable[[RunFolder], None] = lambda folder: None
        self.on_restart: Callable[[str], None] = lambda message: None

    def run(self, started: Runner | None = None) -> None:
        """Do all the runs. `started` is a runner for them that is already on its way up."""
        while self._waiting:
            with started or Runner(self._waiting) as runner:
                runner.start_workers(self._shares)
                self._run_until_one_fails(runner)
            started = None
            if self._waiting and self._first.error() is not None:
                self._after_failure(self._first)

    @property
    def _first(self) -> RunFolder:
        return RunFolder.of(self._waiting[0])

    def _run_until_one_fails(self, runner: Runner) -> None:
        logged = self._log.stat().st_size if self._log.exists() else 0
        try:
            runner.run(list(self._waiting), self._log, self._is_over)
        except ScopeError as error:
            runner.close()
            printed = self._log.read_bytes()[logged:] if self._log.exists() else b""
            if (
                wording.ray_started_too_slowly(printed.decode(errors="replace"))
                and self._slow_starts
            ):
                self._slow_starts -= 1
                self.on_restart("Ray took too long to start, as on a busy machine. Trying again.")
                return
            if not self._first.metrics.exists():
                raise  # Flower did not get as far as this run, and would not next time
            with self._first.locked():
                try:
                    self._first.fail(error)
                except OSError:  # a full disk
                    raise error from None

    def _is_over(self) -> bool:
        """Pass on what has happened, and tell whether this runner has no more to do."""
        side_by_side, place = self._shares.whole_runs, 0
        while place < min(len(self._waiting), self._shares.workers if side_by_side else 1):
            folder = RunFolder.of(self._waiting[place])
            has_finished, has_failed = folder.result() is not None, folder.error() is not None
            self.on_poll(folder)
            if has_finished or (has_failed and side_by_side):
                del self._waiting[place]
                self.on_end(folder)
            elif has_failed:
                return True
            else:
                place += 1
        return not self._waiting

    def _after_failure(self, folder: RunFolder) -> None:
        place = (folder.path, sum(event["event"] == "train" for event in folder.events()))
        self._deaths.append(place)
        if folder.error() == WORKER_DIED and self._deaths.count(place) < DEATHS_A_ROUND:
            self.on_restart("A Ray worker died. Going on from the last checkpoint with new ones.")
            folder.clear_error()
        else:
            self._waiting.pop(0)
            self.on_end(folder)
