"""Read a study folder, and choose the runs that stand for it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scope_flwr.config import find_method, stored_settings
from scope_flwr.config.extensions import code_named_by
from scope_flwr.errors import ScopeError
from scope_flwr.experiments.extras import lacking
from scope_flwr.experiments.results import kept_round_0
from scope_flwr.experiments.row_names import with_readable_names
from scope_flwr.files import PathLike, check_version, read_mapping
from scope_flwr.metrics.scores import NAMES
from scope_flwr.migrations import as_stored
from scope_flwr.report.run import StoredRun, read_run
from scope_flwr.report.words import without_paths

FORMAT_VERSION = 1
SUMMARY_NAME = "summary.json"
ALL_SITES = "all sites"


@dataclass(frozen=True)
class StoredRow:
    """One row of a study's table, with its entry in summary.json and its runs."""

    label: str
    summary: dict[str, Any]
    runs: dict[tuple[str, int], StoredRun]  # the finished ones, by held-out domain and seed
    absent: list[dict[str, Any]]  # the summary's entries for the others

    def of_domain(self, domain: str) -> list[StoredRun]:
        """The row's finished runs that hold out this domain, one for each seed."""
        return [run for (held_out, _), run in self.runs.items() if held_out == domain]

    def one_per_domain(self) -> list[StoredRun]:
        """The first finished run of each held-out domain.

        Seeds share their held-out images, so pooling them would narrow intervals falsely.
        """
        domains = dict.fromkeys(domain for domain, _ in self.runs)
        return [self.of_domain(domain)[0] for domain in domains]


@dataclass(frozen=True)
class StoredStudy:
    """What a study's folder holds. `read_study` gives one."""

    summary: dict[str, Any]
    rows: list[StoredRow]

    @property
    def domains(self) -> list[str]:
        """The domains that head the table's columns."""
        return self.summary["domains"]

    @property
    def score(self) -> str:
        """What the table's cells hold, in words."""
        return NAMES[self.summary.get("score", "accuracy")]

    @property
    def at_home(self) -> bool:
        """Whether one run scores every site, and no domain is held out."""
        return self.summary.get("protocol", "unseen") != "unseen"

    @property
    def folds(self) -> list[str]:
        """What tells a row's runs apart, besides their seed."""
        return [ALL_SITES] if self.at_home else self.domains

    @property
    def runs(self) -> list[StoredRun]:
        """The finished runs of every row."""
        return [run for row in self.rows for run in row.runs.values()]

    @property
    def shared_run(self) -> tuple[str, int] | None:
        """The first fold and seed among those that most rows finished. No score has a say."""
        counts = Counter(key for row in self.rows for key in row.runs)
        return max(counts, key=counts.__getitem__, default=None)

    def side_by_side(self) -> list[StoredRun]:
        """Each row's run on one and the same fold and seed, if the row finished that run."""
        key = self.shared_run
        return [row.runs[key] for row in self.rows if key is not None and key in row.runs]


def read_study(path: PathLike) -> StoredStudy:
    """Read a study's folder, for the functions in `figures`. No code that it names is run."""
    file = Path(path, SUMMARY_NAME)
    summary = read_mapping(file)
    check_version(file, summary, FORMAT_VERSION)
    for key in ("rows", "domains", "seeds", "selection", "caption", "dataset"):
        if key not in summary:
            raise ScopeError(f"{file} is not the summary of a study: it has no '{key}'.")
    summary = with_readable_names(summary)
    rows = [_read_row(Path(path), row) for row in summary["rows"]]
    if not all("lacks" in row.summary for row in rows):
        _add_marks(summary, rows)
    return StoredStudy(summary, rows)


def _add_marks(summary: dict[str, Any], rows: list[StoredRow]) -> None:
    """An earlier release's summary has no marks, so they are worked out from its runs."""
    known = []
    for row in rows:
        runs = row.runs.items()
        kept = [fold for (fold, _), run in runs if kept_round_0(run.result, summary["selection"])]
        counts = {
            domain: kept.count(domain) + kept.count(ALL_SITES) for domain in summary["domains"]
        }
        row.summary.update(lacks=[], round_0_kept=counts, unadapted=None)
        if first := next((run for _, run in runs), None):
            # Telling what a row could have had would run the code that a stranger's folder names.
            if code_named_by(as_stored(first.settings)):
                continue
            with suppress(ScopeError):  # Its method may no longer be installed.
                settings = stored_settings(first.settings, first.folder.traits())
                find_method(settings.method)
                known.append((row, settings))
    for (row, _), lacks in zip(known, lacking([settings for _, settings in known]), strict=True):
        row.summary["lacks"] = lacks


def _read_row(folder: Path, summary: dict[str, Any]) -> StoredRow:
    label, runs, absent = without_paths(summary["label"]), {}, []
    for entry in summary["runs"]:
        entry = entry | {"test_domain": entry["test_domain"] or ALL_SITES}
        if entry["status"] != "finished":
            absent.append(entry)
            continue
        try:
            run = replace(read_run(folder / entry["folder"]), row=label)
            runs[entry["test_domain"], entry["seed"]] = run
        except ScopeError as error:
            absent.append(entry | {"status": "unreadable", "error": str(error)})
    return StoredRow(label, summary, runs, absent)
