"""The server's side of one run, simulated or deployed: exchanges, checkpoints and the result."""

import dataclasses
import pkgutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from scope_flwr import wire
from scope_flwr.config import Settings, method_of
from scope_flwr.federation.exchanges import Exchanges, Link
from scope_flwr.runs.checkpoint import Checkpoint, Checkpoints
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.metrics import Metrics, describe
from scope_flwr.runs.model_file import describe_model, save_model
from scope_flwr.strategies.base import Task
from scope_flwr.strategies.rounds import Outcome, RoundStrategy
from scope_flwr.wire import Step


class Coordinator:
    """Goes on from the folder's checkpoint if it has one."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        self._checkpoints = Checkpoints(folder.checkpoints)
        self.checkpoint = self._checkpoints.load()
        self._checkpoints.keep_only(self.checkpoint)
        self.run = self.checkpoint.run if self.checkpoint else uuid.uuid4().hex
        self.metrics = Metrics(folder, self.checkpoint.metrics_bytes if self.checkpoint else 0)

    def record(self, event: dict[str, Any]) -> None:
        self.metrics.record(event)
        print(describe(event), flush=True)

    def strategy(
        self, facts: dict[str, Any], backbone: Any, source: tuple[Any, ...]
    ) -> RoundStrategy:
        train, val = (
            {k: own[part] for k, own in facts["clients"].items()} for part in ("train", "val")
        )
        task = Task(self.settings.on_server(), train, facts["classes"], backbone, source, val)
        kind = pkgutil.resolve_name(method_of(self.settings)["strategy"])
        strategy: RoundStrategy = kind(task, self.record)
        if self.checkpoint:
            strategy.restore(self.checkpoint.state, self.checkpoint.snapshots)
        return strategy

    def train(self, strategy: RoundStrategy, link: Link, facts: dict[str, Any]) -> Outcome:
        """Do the remaining exchanges, and save the model. `facts` go into every checkpoint."""
        steps, exchanges = strategy.steps, Exchanges(strategy, link)
        # The closing exchanges can be repeated at will, so a longer run resumes before them.
        opening = sum(step.kind not in wire.CLOSING for step in steps)

        def save(done: int) -> None:
            size = self.metrics.sync()
            place = (self.run, strategy.latest.round, min(done, opening), size)
            self._checkpoints.save(Checkpoint(*place, facts, *strategy.state()))

        first = self.checkpoint.done if self.checkpoint else 0
        if self.checkpoint:
            self.record({"event": "resumed", "round": self.checkpoint.round})
        self.checkpoint = None  # its arrays would otherwise stay in memory
        save(first)
        for index in range(first, len(steps)):
            exchanges.do(index)
            if index < len(steps) - 1 and not _inside_a_round(steps[index], steps[index + 1]):
                save(index + 1)
        outcome, task = strategy.outcome(), strategy.task
        description = describe_model(self.settings, task.classes, task.backbone)
        save_model(self.folder.model, outcome.model, description)
        return outcome

    def finish(self, result: dict[str, Any], warnings: list[str]) -> None:
        gaps = [event for event in self.folder.events() if event["event"] == "left_out"]
        self.folder.finish(
            {
                "method": self.settings.method,
                "protocol": self.settings.protocol,
                "test_domain": None,
                "test_accuracy": None,
                **result,
                "run": self.run,
                "rounds": self.settings.comm,
                "sites_without_model": self.folder.sites_without_model(),
                "warnings": warnings + [describe(event) for event in gaps],
                "seconds": round(self.metrics.elapsed(), 1),
            }
        )


def _inside_a_round(step: Step, following: Step) -> bool:
    return following.kind not in wire.CLOSING and 0 < step.round == following.round


@contextmanager
def coordinate(settings: Settings, begun: bool) -> Iterator[Coordinator]:
    """Hold the run's folder, and note there why the run failed, if it does.

    Unless `begun`, the folder must be new.
    """
    folder = RunFolder.of(settings)
    settings = dataclasses.replace(settings, output_dir=str(folder.path))
    if not begun:
        folder.begin(settings)
    with folder.locked():
        print(f"Run folder: {folder.path}", flush=True)
        try:
            coordinator = Coordinator(folder, settings)
            with coordinator.metrics:
                yield coordinator
        except Exception as error:
            with suppress(OSError):  # a full disk takes no note either
                folder.fail(error)
            raise
