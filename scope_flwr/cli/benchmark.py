"""`scope-flwr benchmark`: a study, leave-one-domain-out or site by site."""

import dataclasses
import datetime
import statistics
import time
from contextlib import ExitStack
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Column, Table

from scope_flwr.cli.common import SettingArguments, console, warn
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.jobs import Job, make_jobs, shard_of
from scope_flwr.experiments.runner import hold_shard, run_jobs
from scope_flwr.experiments.study import Study, load_study
from scope_flwr.experiments.summary import accuracy, summarise
from scope_flwr.experiments.tables import cells, write_tables
from scope_flwr.federation.plan import catalog_of


def benchmark(
    arguments: SettingArguments = None,
    shard: Annotated[str, typer.Option(help="Do part i of n, as in 2/4.")] = "1/1",
) -> None:
    """Run every held-out domain, seed and combination of the settings given as a,b,c."""
    study = load_study(arguments or [])
    shard_of([], shard)  # refuse a mistyped shard before any slow check
    out = console()
    out.print("Checking the data and the backbones")
    catalog = catalog_of(dataclasses.replace(study.rows[0].settings, test_domain=None))
    with ExitStack() as held:
        jobs, warnings = make_jobs(study, catalog, held)
        warn(warnings)
        mine = shard_of(jobs, shard)
        waiting = [job for job in mine if job.status != "finished"]
        hold_shard(study.folder, waiting, held)
        out.print(f"{len(mine)} runs, {len(mine) - len(waiting)} of them done, in {study.folder}")
        try:
            with out.status("Training"):
                run_jobs(study.folder, waiting, catalog, _Progress(study, waiting, out).done)
        finally:  # also after Ctrl-C: the table then shows what there is
            summary = summarise(study, jobs)
            write_tables(study.folder, summary)
    out.print(summary["caption"])
    out.print(_table(summary))
    out.print(f"Tables and summary.json are in {study.folder}")
    if failed := sum(job.status == "failed" for job in mine):
        raise ScopeError(f"{failed} of {len(mine)} runs failed. The same command tries them again.")


class _Progress:
    def __init__(self, study: Study, jobs: list[Job], out: Console) -> None:
        self._study, self._waiting, self._total = study, list(jobs), len(jobs)
        self._out, self._since = out, time.monotonic()
        self._seconds: dict[int, list[float]] = {}

    def done(self, job: Job) -> None:
        self._waiting.remove(job)
        started, self._since = self._since, time.monotonic()
        if (result := job.folder.result()) is None:
            outcome = f"failed. {job.folder.error()}"
        else:
            scored = result["test_accuracy"] is not None
            outcome = f"{accuracy(result, self._study.selection):.1%}" if scored else "no labels"
            self._seconds.setdefault(job.row, []).append(self._since - started)
        number = self._total - len(self._waiting)
        self._out.print(
            f"[{number}/{self._total}] {self._study.rows[job.row].label}, "
            f"{job.settings.test_domain or 'all sites'}, seed {job.settings.seed}: "
            f"{outcome}{self._time_left()}"
        )

    def _time_left(self) -> str:
        if not self._waiting or not self._seconds:
            return ""
        by_row = {row: statistics.median(seconds) for row, seconds in self._seconds.items()}
        usual = statistics.fmean(by_row.values())
        left = sum(by_row.get(job.row, usual) for job in self._waiting)
        return f" (about {datetime.timedelta(seconds=round(left))} left)"


def _table(summary: dict[str, Any]) -> Table:
    header, *rows = cells(summary)
    columns = [Column(name, justify="right", overflow="fold") for name in header[1:]]
    table = Table(Column(overflow="fold"), *columns)
    for row in rows:
        table.add_row(*row)
    return table
