"""Multi-label data: which findings each image has, lacks, or says nothing of."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scope_flwr.data.catalog import Catalog, Entry, Problem, build_catalog, note
from scope_flwr.data.form import Form
from scope_flwr.data.labels import joined_labels, split_findings
from scope_flwr.data.names import Names, fold, some

NO_FINDING = "none"


def findings_catalog(entries: Sequence[Entry], problems: list[Problem], form: Form) -> Catalog:
    said = _said(entries, problems)
    spellings = {name for own in said.values() for name in own}
    names = Names(spellings, [] if form.merge_spellings else [spellings])
    vectors = {}
    for key, own in said.items():
        vector = np.full(len(names.names), -1, np.int8)
        for name, value in own.items():
            vector[names.index(name)] = max(value, vector[names.index(name)])
        vectors[key] = vector.tobytes()
    marked = [replace(e, label="", present=vectors[_key(e)]) for e in entries]
    catalog = with_strata(build_catalog(marked, problems, form), names.names, form)
    for domain, known in _known(catalog).items():
        if lacking := [name for name, own in zip(names.names, known, strict=True) if not own]:
            message = (
                f"{domain} says nothing of {some(lacking, 20)}. That is taken as unknown there, "
                "and not as absent."
            )
            catalog.add([Problem("warning", "missing-class", message)])
    return catalog


def with_strata(catalog: Catalog, classes: list[str], form: Form) -> Catalog:
    """Each labelled image is filed under its domain's rarest class in it, for splitting."""
    counted = replace(catalog, classes=classes, task=form.task)
    uses = {domain: np.array(list(own.values())) for domain, own in counted.counts().items()}

    def stratum(domain: str, present: bytes) -> int:
        vector = np.frombuffer(present, np.int8)
        if not (vector >= 0).any():
            return -1
        return int(
            np.where(vector > 0, uses[domain], np.inf).argmin() if vector.max() else vector.argmax()
        )

    strata = {key: stratum(*key) for key in {(s.domain, s.present) for s in catalog.samples}}
    samples = [replace(s, label=strata[s.domain, s.present]) for s in catalog.samples]
    return replace(counted, samples=samples)


def _key(entry: Entry) -> tuple[object, ...]:
    return fold(entry.domain), entry.label, entry.findings


def _said(entries: Sequence[Entry], problems: list[Problem]) -> dict[object, dict[str, int]]:
    """A cell that joins findings denies the others that its own domain names anywhere."""
    cells = Counter(entry.label for entry in entries if entry.label)
    joiner = next((sign for sign in "|;," if any(sign in cell for cell in cells)), None)
    joiner = joiner or (joined_labels(cells) or ("|",))[0]
    parts = {
        cell: [name for name in split_findings(cell, joiner) if fold(name) != NO_FINDING]
        for cell in cells
    }
    if any(len(own) > 1 for own in parts.values()):
        problems.append(note(f"Findings are joined by '{joiner}'."))
    if cells and (blank := sum(not (entry.label or entry.findings) for entry in entries)):
        message = (
            f"{blank} label cells are blank, which means unknown. For an image with no finding, "
            f"write {NO_FINDING}."
        )
        problems.append(Problem("warning", "blank-cells", message))
    vocabulary: dict[str, set[str]] = defaultdict(set)
    for domain, cell in {(fold(entry.domain), entry.label) for entry in entries if entry.label}:
        vocabulary[domain].update(name.rstrip("? ") for name in parts[cell])
    found: dict[object, dict[str, int]] = {}
    for key, entry in {_key(entry): entry for entry in entries}.items():
        own = found[key] = dict(entry.findings)
        if entry.label:
            named = {
                name.rstrip("? "): -1 if name.endswith("?") else 1 for name in parts[entry.label]
            }
            spoken = set(map(fold, named))
            own |= {
                name: 0 for name in vocabulary[fold(entry.domain)] if fold(name) not in spoken
            } | named
    return found


def _known(catalog: Catalog) -> dict[str, np.ndarray]:
    found = {domain: np.zeros(len(catalog.classes), bool) for domain in catalog.domains}
    for domain, present in {(sample.domain, sample.present) for sample in catalog.samples}:
        found[domain] |= np.frombuffer(present, np.int8) >= 0
    return found
