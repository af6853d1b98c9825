"""Run the trials by which a study, or a single run, chooses its settings."""

import dataclasses
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console

from scope_flwr.api.output import warn
from scope_flwr.config import Settings, resolve
from scope_flwr.data.catalog import Catalog
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.choosing import Contest, contests_of
from scope_flwr.experiments.jobs import Job, JobMaker
from scope_flwr.experiments.runner import hold_shard, run_jobs
from scope_flwr.experiments.study import Study, expand_choice
from scope_flwr.federation.plan import catalog_of, site_domains
from scope_flwr.files import write_json
from scope_flwr.store.folder import RunFolder

FORMAT_VERSION = 1  # Of choice.json.
_SCORED = {"validation": "on validation", "source_site": "at the source site that was left out"}


def run_trials(
    study: Study, contests: list[Contest], catalog: Catalog, held: ExitStack, out: Console
) -> list[Job]:
    """Do the contests' unfinished trials, and return all their trials.

    No held-out score is shown. `held` keeps this process's claim on the trials until it closes.
    """
    trials = list({job.folder: job for contest in contests for job in contest.trials}.values())
    waiting = [job for job in trials if job.status != "finished"]
    hold_shard(study.folder, waiting, held)
    out.print(f"{len(trials)} trials, {len(trials) - len(waiting)} of them done, in {study.folder}")

    def done(job: Job) -> None:
        score = contests[0].score_of(job)
        outcome = "no score" if score is None else f"{score:.1%} {_SCORED[str(study.choose_by)]}"
        outcome = f"failed. {job.folder.error()}" if job.status == "failed" else outcome
        place = f"[{waiting.index(job) + 1}/{len(waiting)}]"
        out.print(f"{place} {study.rows[job.row].label}, seed {job.settings.seed}: {outcome}")

    with out.status("Choosing"):
        run_jobs(study.folder, waiting, catalog, done)
    return trials


def choose_for_a_run(given: Mapping[str, Any], out: Console) -> Settings:
    """Return the chosen settings. The trials and choice.json lie in a folder beside the run's."""
    study = expand_choice(given)
    fixed = {key: given[key] for key in ("test_domain", "seed") if key in given}
    runs = [resolve(row.given | fixed) for row in study.rows]
    folder = RunFolder.of(runs[0])
    folder.check_unused()
    study = dataclasses.replace(study, folder=Path(f"{folder.path}-trials"))
    catalog = catalog_of(runs[0])
    with ExitStack() as held:
        make = JobMaker(study, catalog, held)
        jobs = [make(n, _without_its_test(settings, catalog)) for n, settings in enumerate(runs)]
        (contest,) = contests_of(study, jobs, catalog, make)
        failed = [
            job
            for job in run_trials(study, [contest], catalog, held, out)
            if job.status == "failed"
        ]
    if not (winner := contest.winner()):
        cause = failed[0].folder.error() if failed else "The sites have no validation images."
        raise ScopeError(f"No candidate has a score to choose by. {cause}")
    warn(f"{study.rows[job.row].label} failed, and so lost. {job.folder.error()}" for job in failed)
    for candidate, score in zip(contest.candidates, contest.scores(), strict=True):
        mark = "Chosen: " * (candidate is winner)
        out.print(f"{mark}{candidate.row.label}: {'–' if score is None else f'{score:.1%}'}")
    record = {"format_version": FORMAT_VERSION, "choose_by": study.choose_by, "score": study.score}
    write_json(study.folder / "choice.json", record | contest.as_json())
    return runs[winner.run.row].replace(output_dir=str(folder.path))


def _without_its_test(settings: Settings, catalog: Catalog) -> Settings:
    if not settings.test_domain:
        return settings
    sources = "+".join(site_domains(settings, catalog))
    return settings.replace(test_domain=None, test_every_round=False, source_domains=sources)
