"""Show how a run goes, and how it ended."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from scope_flwr.api.output import console
from scope_flwr.api.terminal_table import print_table
from scope_flwr.errors import ScopeError
from scope_flwr.metrics.scores import NAMES, titled
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.metrics import EventReader, describe, duration
from scope_flwr.tasks import TASKS


class Watcher(Progress):
    """Prints a run's events as the server writes them, and on a terminal a bar of its `rounds`."""

    def __init__(self, folder: RunFolder, rounds: int, out: Console) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
        super().__init__(
            *columns, console=out, transient=True, disable=out.quiet or not out.is_terminal
        )
        self._rounds = rounds
        self._began: float | None = None  # The last event before a round's training.
        self._reader = EventReader(folder)
        self._reader.new_events()  # A resumed run's earlier rounds are not shown again.
        self._task = self.add_task("Starting Flower", total=rounds + 1)
        self.last_shown = time.monotonic()

    def show(self, text: str) -> None:
        """Print a line above the bar, and note the time in `last_shown`."""
        self.console.print(text)
        self.last_shown = time.monotonic()

    def show_news(self) -> None:
        """Print a line for each event since the last call, and move the bar."""
        for event in self._reader.new_events():
            self.show(describe(event) + self._time_left(event))
            self.update(self._task, description="Training", completed=event["round"])

    def _time_left(self, event: dict[str, Any]) -> str:
        """Words on the time left, at the pace of the round that has just ended."""
        if event["event"] not in ("setup", "resumed", "train"):
            self._began = self._began or event["time"]
            return ""
        began, self._began = self._began, event["time"]
        left = (self._rounds - event["round"]) * (event["time"] - (began or event["time"]))
        return (
            f" ({duration(left)} of training left)"
            if event["event"] == "train" and left >= 60
            else ""
        )


@contextmanager
def watching(folder: RunFolder, rounds: int, out: Console) -> Iterator[Watcher]:
    """Give a `Watcher` for a run that the block carries out.

    Raises:
        ScopeError: If the run has not finished when the block ends, with the cause and how to go
            on.
    """
    advice = f"To go on from its last checkpoint: scope-flwr resume {shlex.quote(str(folder.path))}"
    try:
        with Watcher(folder, rounds, out) as watcher:
            yield watcher
    except (KeyboardInterrupt, SystemExit):
        console(stderr=True).print(f"Stopped. {advice}")
        raise
    except ScopeError as error:
        raise ScopeError(f"{error}\n{advice}") from None
    if folder.result() is None:
        raise ScopeError(f"{folder.error()}\nFlower's log is {folder.log}.\n{advice}")


def show_result(folder: RunFolder, result: dict[str, Any], out: Console) -> None:
    """Print a finished run's scores as a table. `result` is the content of its result.json."""
    rows: list[tuple[str, str]] = []
    main: list[int] = []

    def add(name: str, value: str, is_main: bool = False) -> None:
        main.extend([len(rows)] * is_main)
        rows.append((name, value))

    add("Selected round", str(result["selected_round"]))
    task = TASKS[result.get("task", "classification")]
    if (value := result["validation"].get(task.validated_by)) is not None:
        add(f"Validation {NAMES[task.validated_by]}", f"{value:.1%}")
    for score in task.tested_by if result["test_accuracy"] is None else ():
        by_domain = result.get(f"test_{score}_by_domain", {})
        for domain, value in by_domain.items() if len(by_domain) > 1 else ():
            add(f"{titled(score)} at {domain}", "–" if value is None else f"{value:.1%}")
        if (value := result.get(f"test_{score}")) is not None:
            where = f"on {result['test_domain']}" if result["test_domain"] else "over the sites"
            add(f"{titled(score)} {where}", _tested(result, score), is_main=True)
    if by_domain := result.get("test_accuracy_by_domain"):
        for domain, accuracy in by_domain.items() if len(by_domain) > 1 else ():
            add(f"Test accuracy at {domain}", f"{accuracy:.1%}")
        add("Test accuracy, mean over sites", f"{result['test_accuracy']:.1%}", is_main=True)
        add("Test accuracy, all images pooled", f"{result['test_pooled_accuracy']:.1%}")
    elif result["test_accuracy"] is not None:
        add("Held-out domain", f"{result['test_domain']}, {result['test_images']} images")
        add("Held-out accuracy", _tested(result, "accuracy"), is_main=True)
        add("Held-out balanced accuracy", _tested(result, "balanced_accuracy"))
    if (estimate := result.get("new_site_estimate")) and not result["test_domain"]:
        add(
            "Cautious guide to a new site's balanced accuracy",
            f"{estimate['balanced_accuracy']:.1%}",
        )
    if result.get("epsilon") is not None:
        privacy = result["privacy"]
        spent = (
            f"ε = {privacy['epsilon']:.2f}, δ = {privacy['delta']:g}, for each {privacy['unit']}"
        )
        add("Privacy spent", spent)
    add("Values uploaded per client and round", f"{result['upload_values']:,}")
    print_table(out, ["Result", ""], rows, words=[1], bold=main)
    out.print(f"Run folder: {folder.path}")


def _tested(result: dict[str, Any], score: str) -> str:
    """A test score, and beside it what the same images score one at a time."""
    value, alone = result[f"test_{score}"], result.get(f"test_{score}_unadapted")
    return f"{value:.1%}" + ("" if alone is None else f" ({alone:.1%} without adapting)")
