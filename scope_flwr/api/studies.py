"""Run a study, and give its table."""

import datetime
import html
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from scope_flwr.api.choices import run_trials
from scope_flwr.api.output import console, warn
from scope_flwr.api.study_output import print_tables
from scope_flwr.config.arguments import with_files
from scope_flwr.data.catalog import Catalog
from scope_flwr.experiments.choosing import as_chosen, contests_of
from scope_flwr.experiments.jobs import Job, JobMaker, shard_of, turns_of
from scope_flwr.experiments.marks import notes
from scope_flwr.experiments.results import accuracy, kept_round_0, unadapted
from scope_flwr.experiments.runner import hold_shard, run_jobs, start_early
from scope_flwr.experiments.study import Study, expand_study, shipped_study
from scope_flwr.experiments.summary import summarise
from scope_flwr.experiments.tables import cells, markdown, parts, write_tables
from scope_flwr.federation.plan import catalog_of
from scope_flwr.files import PathLike
from scope_flwr.simulation.runner import Runner
from scope_flwr.tracking.callbacks import Callback, Callbacks
from scope_flwr.tracking.tracker import RunTracker


class StudyTable(list[dict[str, Any]]):
    """A study's rows, as in summary.json. It stands for its folder wherever a path is taken."""

    def __init__(self, folder: Path, summary: dict[str, Any], failed: int, runs: int) -> None:
        super().__init__(summary["rows"])
        self.folder, self.summary = folder, summary
        self.failed, self.runs = failed, runs  # of this call's share of the study

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return markdown(self.summary)

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

        def table(part: dict[str, Any]) -> str:
            header, *rows = cells(part)
            caption = f"<caption>{html.escape(part['caption'])}</caption>"
            head, body = line(header, "th"), "".join(line(row, "td") for row in rows)
            return f"<table>{caption}<thead>{head}</thead><tbody>{body}</tbody></table>"

        below = (f"<p>{html.escape(note)}</p>" for note in notes(self.summary))
        return "".join([*map(table, parts(self.summary)), *below])


def study(
    *files: PathLike,
    shard: str = "1/1",
    quiet: bool = False,
    callbacks: Sequence[Callback | str] = (),
    **settings: Any,
) -> StudyTable:
    """Run every held-out domain, seed and combination of the settings that are given as lists.

    `files` are YAML files, or the names of shipped studies. Runs that are done are not repeated.
    A run that fails gives a warning and an incomplete cell. Each of `callbacks` is called with
    every event of the study and of its runs, as docs/tracking.md describes.
    """
    given = with_files([shipped_study(f) if isinstance(f, str) else f for f in files], settings)
    table = run_study(given, str(shard), console(quiet=quiet), Callbacks(callbacks))
    failed = [run for row in table for run in row["runs"] if run["status"] == "failed"]
    warn(f"{run['folder']} failed. {run['error']}" for run in failed)
    return table


def run_study(
    given: Mapping[str, Any], shard: str, out: Console, callbacks: Callbacks
) -> StudyTable:
    """Do what `study` and `scope-flwr benchmark` share: run one shard, and write the tables."""
    plan = expand_study(given)
    warn(plan.warnings)
    turns = turns_of(shard)  # A mistyped shard is refused before any slow check.
    out.print("Checking the data and the backbones")
    with ExitStack() as held:
        runner = start_early(plan, held)
        catalog = catalog_of(plan.rows[0].settings.replace(test_domain=None))
        make = JobMaker(plan, catalog, held, runner.facts() if runner else ())
        jobs = make.of_the_table()
        contests = contests_of(plan, jobs, catalog, make) if plan.choose_by else []
        out.print(*catalog.notes, sep="\n")
        warn(make.warnings)
        mine, trials = shard_of(jobs, shard), []
        if not contests:
            hold_shard(plan.folder, [job for job in mine if job.status != "finished"], held)
        about = {"folder": str(plan.folder)}
        callbacks.send({"event": "study_start", "settings": _as_text(given)} | about)
        status = "stopped"
        try:
            if contests:  # A shard takes whole contests, so that it never waits for another.
                trials = run_trials(plan, contests[turns], catalog, held, out)
                winners = filter(None, (contest.winner() for contest in contests[turns]))
                mine = [winner.run for winner in winners]
                hold_shard(plan.folder, [job for job in mine if job.status != "finished"], held)
            _train(plan, mine, catalog, runner, out, callbacks)
            status = "finished" if all(job.status == "finished" for job in mine) else "failed"
        except Exception:
            status = "failed"
            raise
        finally:  # also after Ctrl-C: the table then shows what there is
            summary = summarise(*as_chosen(plan, contests)) if contests else summarise(plan, jobs)
            write_tables(plan.folder, summary)
            callbacks.send({"event": "study_end", "status": status, "summary": summary} | about)
    print_tables(out, summary)
    out.print(f"Tables and summary.json are in {plan.folder}")
    statuses = list({job.folder: job.status for job in [*trials, *mine]}.values())
    return StudyTable(plan.folder, summary, statuses.count("failed"), len(statuses))


def _as_text(given: Mapping[str, Any]) -> dict[str, str]:
    """A study's settings as a command would have them, with commas between a sweep's values."""
    sweeps = {k: v for k, v in given.items() if isinstance(v, list | tuple | range | np.ndarray)}
    joined = {key: ",".join(map(str, values)) for key, values in sweeps.items()}
    return {key: str(value) for key, value in given.items()} | joined


def _train(
    plan: Study,
    jobs: list[Job],
    catalog: Catalog,
    runner: Runner | None,
    out: Console,
    callbacks: Callbacks,
) -> None:
    waiting = [job for job in jobs if job.status != "finished"]
    runs = "1 run" if len(jobs) == 1 else f"{len(jobs)} runs"
    out.print(f"{runs}, {len(jobs) - len(waiting)} of them done, in {plan.folder}")

    def tracker_of(job: Job) -> RunTracker:
        return RunTracker(callbacks, job.settings, str(plan.folder), plan.rows[job.row].label)

    for job in jobs:
        if job not in waiting:
            tracker_of(job).end()
    progress, trackers = _Progress(plan, waiting, out), {j.folder: tracker_of(j) for j in waiting}

    def poll(job: Job) -> None:
        trackers[job.folder].poll()

    def done(job: Job) -> None:
        trackers.pop(job.folder).end()
        progress.done(job)

    try:
        with out.status("Training"):
            run_jobs(plan.folder, waiting, catalog, done, poll, runner)
    except BaseException as error:
        for tracker in trackers.values():
            tracker.end(error)
        raise


class _Progress:
    def __init__(self, study: Study, jobs: list[Job], out: Console) -> None:
        self._study, self._waiting, self._total = study, list(jobs), len(jobs)
        self._out, self._since = out, time.monotonic()
        self._seconds: dict[int, list[float]] = {}

    def done(self, job: Job) -> None:
        self._waiting.remove(job)
        if (result := job.folder.result()) is None:
            outcome = f"failed. {job.folder.error()}"
        else:
            outcome = self._scores(job, result)
            self._seconds.setdefault(job.row, []).append(result["seconds"])
        number = self._total - len(self._waiting)
        self._out.print(
            f"[{number}/{self._total}] {self._study.rows[job.row].label}, "
            f"{job.settings.test_domain or 'all sites'}, seed {job.settings.seed}: "
            f"{outcome}{self._time_left()}",
        )

    def _scores(self, job: Job, result: dict[str, Any]) -> str:
        rule = (self._study.selection, self._study.score)
        if (value := accuracy(result, *rule)) is None:
            return "no labels"
        text = f"{value:.1%}" + " at round 0" * kept_round_0(result, self._study.selection)
        alone = unadapted(result, *rule) if job.settings.adapts else None
        return text if alone is None else f"{text}, and {alone:.1%} without adapting"

    def _time_left(self) -> str:
        if not self._waiting or not self._seconds:
            return ""
        by_row = {row: statistics.median(seconds) for row, seconds in self._seconds.items()}
        usual = statistics.fmean(by_row.values())
        left = sum(by_row.get(job.row, usual) for job in self._waiting)
        # Runs may go side by side, so their own seconds can add up to more than the clock's.
        worked = sum(map(sum, self._seconds.values()))
        left *= min((time.monotonic() - self._since) / max(worked, 0.1), 1)
        return f" (about {datetime.timedelta(seconds=round(left))} left)"
