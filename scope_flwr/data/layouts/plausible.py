"""Notice a reading of the folders that is possible, but hardly what was meant."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.checks import unrelated_domains
from scope_flwr.data.layouts.stated import ANY, as_advice, levels_of, with_group
from scope_flwr.data.names import fold, some

MANY_DOMAINS = 30
_MANY_NUMBERED = 6  # fewer folders that only count upwards may well be centres
_SCAN = re.compile(r"(p|vol|volume|scan|exam|id) ?\d+|[0-9a-f]{12,}|\d+(\.\d+){4,}")
_SITE = re.compile(
    r"site|cent(er|re)|hospital|clinic|client|domain|lab|scanner|inst|(?<!\d)(19|20)\d\d$",
    re.IGNORECASE,
)
_CONTAINER = re.compile(r"images|imgs|masks|labels|annotations|patches|dicom")
_PART = re.compile(r"(images?|imgs?|batch|shard|chunk|folder|fold|.*part) ?\d+")
_PATIENT = re.compile(
    r"(patient|pat|pt|case|subject|subj|sub|study|series|slide|p(?=\d\d)) ?\d+[\w ]*"
)


def check_folders(root: Path, entries: Sequence[Entry]) -> list[Problem]:
    """Refuse inferred classes or domains that look like something else, such as patients.

    Each message gives the `layout` that would settle it.
    """
    entries = [entry for entry in entries if entry.label]
    if not entries:
        return []
    held = defaultdict(set)
    for entry in entries:
        held[entry.domain].add(entry.label)
    classes = sorted(set().union(*held.values()))
    levels = levels_of(root, entries[len(entries) // 2], len(held) > 1)
    cause = why_unlikely(entries)
    if cause and "class" in levels:
        message = f"The folders of {root} would give the classes {some(classes)}, but {cause}"
        listed = "; ".join(f"{d} has {some(sorted(held[d]), 10)}" for d in list(held)[:10])
        message += f": {listed}. " if "share" in cause else ". "
        if "domain" in levels:
            higher = [{"domain": "class", "class": ANY}.get(level, level) for level in levels]
            higher = with_group(root, entries, higher)
            if "group" not in higher and "patient" in cause:
                higher[levels.index("class")] = "group"
            message += f"If the classes are {some(held)}, give {as_advice(higher)}. "
        else:
            message += "If the labels are in a table, give that table's path. "
        if "share" in cause:
            message += "Otherwise, give each class one name everywhere."
        else:
            message += f"If these are the classes, give {as_advice(levels)}."
        return [Problem("error", "unlikely-classes", message)]
    return check_domains(root, entries, levels)


def check_domains(root: Path, entries: Sequence[Entry], levels: list[str]) -> list[Problem]:
    """Refuse domains that look like patients. `levels` is the layout by which they were read."""
    images = Counter(entry.domain for entry in entries)
    if not _look_like_patients(images):
        return []
    grouped = ["group" if level == "domain" else level for level in levels]
    message = (
        f"The folders of {root} would give {len(images)} domains: {some(images, 3)}. If these are "
        f"patients, give {as_advice(grouped)}. If they are sites, give {as_advice(levels)}."
    )
    return [Problem("error", "unlikely-domains", message)]


def _look_like_patients(images: Mapping[str, int]) -> bool:
    """Say whether folders that would become domains are more likely patients.

    `images` has the number of images under each folder's name.
    """
    names = list(images)
    if len(names) > MANY_DOMAINS or len(names) < 2:
        return len(names) > 1
    if all(_PATIENT.fullmatch(folded) or _SCAN.fullmatch(folded) for folded in map(fold, names)):
        return True
    if all(_SITE.search(name) for name in names):
        return False
    if len(names) > 2 and max(images.values()) == 1:
        return True
    # Identifiers follow one pattern, as `TCGA_CS_4941` and `TCGA_DU_5872` do.
    patterns = {re.sub(r"[A-Z]", "A", re.sub(r"\d+", "0", name)) for name in names}
    are_long = len(names) > 2 and all(re.search(r"\d{3}", name) for name in names)
    return len(patterns) == 1 and (are_long or len(names) >= _MANY_NUMBERED)


def why_unlikely(entries: Sequence[Entry]) -> str:
    """Say why the entries' labels are hardly classes, or return "" if they may be."""
    held = defaultdict(set)
    for entry in entries:
        held[entry.domain].add(fold(entry.label))
    classes = set().union(*held.values())
    if unrelated_domains({domain: sorted(names) for domain, names in held.items()}):
        return "the domains do not share them"
    if any(map(_CONTAINER.fullmatch, classes)):
        return "that is what folders of files are called"
    if all(map(_PART.fullmatch, classes)):
        return "they look like the parts of a download"
    if all(map(_PATIENT.fullmatch, classes)):
        return "they look like patients"
    return "by their DICOM headers each holds one patient" if _one_patient_each(entries) else ""


def _one_patient_each(entries: Sequence[Entry]) -> bool:
    pairs = {(entry.label, entry.group) for entry in entries}
    labels, groups = map(set, zip(*pairs, strict=True))
    return "" not in groups and len(pairs) == len(labels) == len(groups) > 2
