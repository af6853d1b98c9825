"""The server's side of one run, simulated or deployed: exchanges, checkpoints and the result."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from scope_flwr.config import Settings
from scope_flwr.federation.exchanges import Exchanges, Link
from scope_flwr.federation.methods import strategy_class
from scope_flwr.privacy import lineage
from scope_flwr.protocol.message import Phase
from scope_flwr.store.checkpoint import Checkpoint, Checkpoints
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.metrics import EventWriter, describe
from scope_flwr.store.model_file import describe_model, save_model
from scope_flwr.store.resume import last_checkpoint
from scope_flwr.strategies.context import Record, RunContext
from scope_flwr.strategies.rounds import Outcome, RoundStrategy
from scope_flwr.training.runtime import backbone_of
from scope_flwr.training.scale import scale_of
from scope_flwr.wrapping import say

LOST_HISTORY = "metrics.jsonl was gone, so the figures of the earlier rounds are missing."


class Coordinator:
    """Drives one run's exchanges and keeps its folder. It goes on from any checkpoint there."""

    def __init__(self, folder: RunFolder, settings: Settings) -> None:
        self.folder, self.settings = folder, settings
        self._checkpoints = Checkpoints(folder.checkpoints)
        self.checkpoint = last_checkpoint(folder)
        self._checkpoints.keep_only(self.checkpoint)
        self.run = self.checkpoint.run if self.checkpoint else uuid.uuid4().hex
        self._lost_history = bool(self.checkpoint and self.checkpoint.metrics_bytes) and (
            not folder.metrics.exists()
        )
        kept_bytes = self.checkpoint.metrics_bytes if self.checkpoint else 0
        self.metrics = EventWriter(folder, settings, kept_bytes)
        # It is given the causes for which sites were left out of an exchange.
        self.on_left_out: Callable[[dict[str, str]], None] = lambda causes: None

    def record(self, event: dict[str, Any]) -> None:
        """Add an event to the run's history, and print it."""
        self.metrics.record(event)
        say(describe(event))
        if event["event"] == "left_out":
            self.on_left_out(event["causes"])

    def note(self, text: str) -> None:
        """Record a remark that belongs to no round."""
        self.record({"event": "note", "round": 0, "text": text})

    def strategy(
        self, federation: dict[str, Any], backbone: Any, source: tuple[Any, ...]
    ) -> RoundStrategy:
        """Build the method's strategy, and restore it from the checkpoint if there is one.

        Args:
            federation: The run's `classes`, and under `clients` each site's numbers of images.
            backbone: The opened backbone.
            source: The server's own labelled images, for a method that trains there.
        """
        return _strategy(self.settings, federation, backbone, source, self.record, self.checkpoint)

    def train(self, strategy: RoundStrategy, link: Link, federation: dict[str, Any]) -> Outcome:
        """Do the remaining exchanges, and save the model. Each checkpoint holds `federation`."""
        steps, exchanges = strategy.steps, Exchanges(strategy, link, self.run)
        closes = [strategy.exchange(step).phase is Phase.CLOSING for step in steps]
        opening = closes.count(False)
        # The earlier run's folder may be gone by the end, so its sites are noted now.
        noted = self.checkpoint.federation.get("earlier") if self.checkpoint else None
        federation["earlier"] = lineage.before(self.settings) if noted is None else noted
        if self.settings.sites:
            strategy.lineage = lambda: _lineage(self.folder, self.settings, federation)

        def save(done: int) -> None:
            size = self.metrics.sync()
            place = (self.run, strategy.latest.round, min(done, opening), size)
            self._checkpoints.save(Checkpoint(*place, federation, *strategy.checkpoint_state()))

        first = self.checkpoint.done if self.checkpoint else 0
        if self.checkpoint:
            self.record({"event": "resumed", "round": self.checkpoint.round})
        if self._lost_history:
            self.note(LOST_HISTORY)
        self.checkpoint = None  # its arrays would otherwise stay in memory
        save(first)
        for index in range(first, len(steps)):
            exchanges.do(index)
            if index == len(steps) - 1:
                break
            if closes[index + 1] or not 0 < steps[index].round == steps[index + 1].round:
                save(index + 1)  # never inside a round
        return _save_outcome(self.folder, self.settings, strategy, federation)

    def finish(self, result: dict[str, Any], warnings: list[str]) -> None:
        """Write result.json: `result` with what every run records, and all the warnings."""
        events = self.folder.events()
        gaps = [e for e in events if e["event"] == "left_out" or e.get("text") == LOST_HISTORY]
        warnings = warnings + [event["text"] for event in events if event["event"] == "warning"]
        result = {
            "method": self.settings.traits.name,
            "task": self.settings.task,
            "protocol": self.settings.protocol,
            "test_domain": None,
            "test_accuracy": None,
            **{key: value for key, value in result.items() if key not in ("earlier", "holders")},
            "run": self.run,
            "rounds": self.settings.comm,
            "sites_without_model": self.folder.sites_without_model(),
            "warnings": warnings + [describe(event) for event in gaps],
            "seconds": round(self.metrics.elapsed(), 1),
        }
        # Once result.json is there, this process may be ended at any moment.
        self.metrics.record_result(result)
        self.folder.finish(result)


def rebuild_model(folder: RunFolder, settings: Settings) -> bool:
    """Write a finished run's model again from its checkpoint, with neither data nor sites.

    Return False if that cannot be done: released private trunks are not in a checkpoint.
    """
    with folder.locked():
        checkpoint = last_checkpoint(folder)
        if checkpoint is None or settings.ttablend_target == "both":
            return False
        backbone, federation = backbone_of(settings.on_server()), checkpoint.federation
        checkpoint.check(backbone.fingerprint, federation.get("data_fingerprint"))
        settings = settings.with_fitted(federation)
        strategy = _strategy(settings, federation, backbone, (), lambda event: None, checkpoint)
        _save_outcome(folder, settings, strategy, federation)
    return True


def _strategy(
    settings: Settings,
    federation: dict[str, Any],
    backbone: Any,
    source: tuple[Any, ...],
    record: Record,
    checkpoint: Checkpoint | None,
) -> RoundStrategy:
    clients = federation["clients"]
    train, val = ({site: clients[site][part] for site in clients} for part in ("train", "val"))
    known = (scale_of(settings.on_server(), backbone), federation.get("holders"))
    task = RunContext(
        settings.on_server(), train, federation["classes"], backbone, source, val, *known
    )
    strategy = strategy_class(settings)(task, record)
    if checkpoint:
        strategy.restore(checkpoint.state, checkpoint.snapshots)
    return strategy


def _save_outcome(
    folder: RunFolder, settings: Settings, strategy: RoundStrategy, federation: dict[str, Any]
) -> Outcome:
    outcome, task = strategy.outcome(), strategy.context
    facts = {
        "privacy": outcome.summary["privacy"],
        "lineage": _lineage(folder, settings, federation),
    }
    description = replace(describe_model(settings, task.classes, task.backbone), **facts)
    save_model(folder.model, outcome.model, description)
    return Outcome(outcome.model, outcome.summary | facts)


def _lineage(folder: RunFolder, settings: Settings, federation: dict[str, Any]) -> list[Any]:
    earlier = federation["earlier"] if "earlier" in federation else lineage.before(settings)
    return [*earlier, lineage.of_run(settings, federation, folder.events())]


@contextmanager
def coordinate(settings: Settings, begun: bool) -> Iterator[Coordinator]:
    """Hold the run's folder, and note there why the run failed, if it does.

    Unless `begun`, the folder must be new.
    """
    folder = RunFolder.of(settings)
    settings = settings.replace(output_dir=str(folder.path))
    if not begun:
        folder.begin(settings)
    with folder.locked():
        say(f"Run folder: {folder.path}", folder.path)
        try:
            coordinator = Coordinator(folder, settings)
            with coordinator.metrics:
                yield coordinator
        except Exception as error:
            with suppress(OSError):  # a full disk takes no note either
                folder.fail(error)
            raise
