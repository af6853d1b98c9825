"""What a data set holds, without its pixels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

from scope_flwr.data.cache import Hold
from scope_flwr.data.names import fold, some, sort_key
from scope_flwr.errors import ScopeError, suggest


@dataclass(frozen=True, slots=True)
class Sample:
    name: str  # what to show a user
    domain: str
    label: int  # index into the classes, or -1
    split: str = ""  # "", "train", "val" or "test"
    group: str = ""
    path: str = ""  # the image file, or the Parquet shard
    row: int = -1  # the row in a shard


@dataclass(frozen=True)
class Problem:
    level: Literal["error", "warning"]
    kind: str
    message: str


@dataclass
class Catalog:
    domains: list[str]
    classes: list[str]
    samples: list[Sample]
    problems: list[Problem] = field(default_factory=list)
    # Keeps unpacked or generated files in the cache for as long as the catalog is in use.
    holds: list[Hold] = field(default_factory=list, repr=False, compare=False)

    def counts(self) -> dict[str, dict[str, int]]:
        """Count labelled images by domain and class, zeros included."""
        found = Counter((sample.domain, sample.label) for sample in self.samples)
        return {
            domain: {name: found[domain, label] for label, name in enumerate(self.classes)}
            for domain in self.domains
        }

    def find_domain(self, name: str) -> str:
        for domain in self.domains:
            if fold(domain) == fold(name):
                return domain
        raise ScopeError(f"The data has no domain '{name}'. {suggest(name, self.domains)}")


@dataclass(frozen=True, slots=True)
class Entry:
    """An image as a reader finds it, with names spelled as in the source."""

    name: str
    path: str
    domain: str
    label: str
    split: str = ""
    group: str = ""
    row: int = -1
    file_name: str = ""  # the original name of an image inside a shard


def build_catalog(
    entries: Sequence[Entry], problems: Sequence[Problem], group_pattern: str | None = None
) -> Catalog:
    """Merge spellings, number the classes and count each file once."""
    problems = list(problems)
    entries = _count_once(entries, problems)
    if group_pattern:
        entries = _group_by_name(entries, group_pattern, problems)
    elif 0 < len(ungrouped := [entry.name for entry in entries if not entry.group]) < len(entries):
        message = f"{len(ungrouped)} images have no group, unlike the rest: {some(ungrouped, 3)}."
        problems.append(Problem("warning", "ungrouped", message))
    domains = spellings(entry.domain for entry in entries)
    classes = spellings(label for _, label in {(e.domain, e.label) for e in entries if e.label})
    labels = {key: index for index, key in enumerate(classes)}
    samples = [
        Sample(
            name=entry.name,
            domain=domains[fold(entry.domain)],
            label=labels[fold(entry.label)] if entry.label else -1,
            split="" if entry.split == "full" else entry.split,
            group=entry.group,
            path=entry.path,
            row=entry.row,
        )
        for entry in entries
    ]
    return Catalog(list(domains.values()), list(classes.values()), samples, problems)


def spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each folded name to its commonest spelling, in sorted order."""
    uses = Counter(unicodedata.normalize("NFC", name).strip() for name in names)
    chosen: dict[str, str] = {}
    for name in sorted(uses, key=lambda name: (sort_key(name), -uses[name], name)):
        chosen.setdefault(fold(name), name)
    return chosen


def raise_errors(problems: Iterable[Problem], advice: str = "") -> None:
    """Raise one error that names every error-level problem, if there is any."""
    errors = [problem.message for problem in problems if problem.level == "error"]
    if errors:
        count = "a problem" if len(errors) == 1 else f"{len(errors)} problems"
        lines = [f"The data has {count}:", *(f"  {error}" for error in errors), advice]
        raise ScopeError("\n".join(lines).rstrip())


def _count_once(entries: Sequence[Entry], problems: list[Problem]) -> list[Entry]:
    """Keep one entry of a file that is listed twice, as PACS's test lists repeat the others."""
    rank = {"train": 0, "val": 1, "test": 2, "": 3, "full": 4}
    kept: dict[tuple[str, str, int], Entry] = {}
    repeats: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in entries:
        place = (fold(entry.domain), entry.path, entry.row)
        first = kept.setdefault(place, entry)
        if first is entry:
            continue
        if fold(first.label) != fold(entry.label):
            message = f"{entry.name} is listed as both '{first.label}' and '{entry.label}'."
            problems.append(Problem("error", "conflicting-label", message))
        kept[place], dropped = sorted((first, entry), key=lambda e: rank[e.split])
        repeats[kept[place].split, dropped.split].append(entry.name)
    for (split, other), names in repeats.items():
        where = "twice" if split == other else f"under both {split} and {other or 'no split'}"
        message = (
            f"{len(names)} images are listed {where}, and count once"
            f"{f', as {split}' if split != other else ''}: {some(names, 2)}."
        )
        problems.append(Problem("warning", "repeated", message))
    return list(kept.values())


def _group_by_name(entries: list[Entry], pattern: str, problems: list[Problem]) -> list[Entry]:
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise ScopeError(f"group_pattern '{pattern}' is no regular expression: {error}.") from None
    grouped, unmatched = [], []
    for entry in entries:
        file_name = PurePosixPath(entry.file_name if entry.row >= 0 else entry.path).name
        if entry.group:
            grouped.append(entry)
        elif match := expression.search(file_name):
            group = next((part for part in match.groups() if part), match.group())
            grouped.append(replace(entry, group=group))
        else:
            grouped.append(entry)
            unmatched.append(file_name or entry.name)
    if unmatched:
        message = (
            f"group_pattern '{pattern}' does not match {len(unmatched)} of {len(entries)} file "
            f"names, so these belong to no group: {some(unmatched, 3)}."
        )
        none = len(unmatched) == len(entries)
        problems.append(Problem("error" if none else "warning", "ungrouped", message))
    return grouped
