"""Multi-label data: which findings each image has, lacks, or says nothing of."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Catalog, Entry, Problem, build_catalog, note
from scope_flwr.data.names import Names, fold, some
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.data.tables.blanks import BY_WORD, NO_FINDING, UNCLEAR_CELLS, settle_cells
from scope_flwr.data.tables.labels import joined_labels, split_findings

_ONE_VALUE = "one-value"


def findings_catalog(
    entries: Sequence[Entry], problems: list[Problem], options: ReadingOptions
) -> Catalog:
    """Build a catalog whose classes are findings, with each sample's values in `present`."""
    entries = settle_cells(entries, options, problems)
    statements = _statements(entries, BY_WORD[options.uncertain_means], problems)
    spellings = {name for stated in statements.values() for name in stated}
    names = Names(spellings, [] if options.merge_spellings else [spellings])
    vectors = {}
    for key, stated in statements.items():
        vector = np.full(len(names.names), -1, np.int8)
        for name, value in stated.items():
            vector[names.index(name)] = max(value, vector[names.index(name)])
        vectors[key] = vector.tobytes()
    marked = [replace(e, label="", present=vectors[_key(e)]) for e in entries]
    catalog = with_split_labels(build_catalog(marked, problems, options), names.names, options)
    for domain, known in _known(catalog).items():
        if lacking := [name for name, stated in zip(names.names, known, strict=True) if not stated]:
            message = (
                f"{domain} says nothing of {some(lacking, 20)}. That is taken as unknown there, "
                "and not as absent."
            )
            catalog.add([Problem("warning", "missing-class", message)])
    return catalog


def one_valued_findings(catalog: Catalog, options: ReadingOptions) -> list[Problem]:
    """Return an error if some findings are never both present and absent, and cannot be learnt.

    This is for a whole data set. One site of a deployment, or a table to evaluate on, may honestly
    hold only one value.
    """
    is_unclear = any(problem.kind == UNCLEAR_CELLS for problem in catalog.problems)
    if is_unclear or _ONE_VALUE in options.rules.waived:
        return []
    names = np.array(catalog.classes, object)
    seen = {domain: np.zeros((2, len(names)), bool) for domain in catalog.domains}
    for domain, present in {(sample.domain, sample.present) for sample in catalog.samples}:
        seen[domain] |= np.frombuffer(present, np.int8) == [[0], [1]]
    is_absent, is_present = np.any([np.zeros((2, len(names)), bool), *seen.values()], axis=0)
    faults = {"never present": ~is_present, "never absent": is_present & ~is_absent}
    if options.label_column == AUTO and len(seen) > 1:  # it may only say where an image is from
        varies = np.any([mark.all(axis=0) for mark in seen.values()], axis=0)
        faults["the same throughout each domain"] = is_present & is_absent & ~varies
    if not (is_faulty := np.any(list(faults.values()), axis=0)).any():
        return []
    causes = "; ".join(
        f"{how}: {some(names[mark], 20)}" for how, mark in faults.items() if mark.any()
    )
    message = f"A finding with one value only cannot be learnt. These are {causes}. "
    message += "Take them out of the table"
    if not is_faulty.all():
        given = as_setting("label_column", "+".join(names[~is_faulty]))
        message += f", or if each finding has a column, give {given}"
    if faults["never absent"].any() and options.blank_means != "absent":
        message += ". If blanks stand for absent, give blank_means=absent"
    return [Problem("error", _ONE_VALUE, f"{message}.")]


def with_split_labels(catalog: Catalog, classes: list[str], options: ReadingOptions) -> Catalog:
    """Set the catalog's classes, and give each sample a `label` by which it can be split.

    That is the class in the image that is rarest in its domain, or −1 if nothing is known of it.
    """
    counted = replace(catalog, classes=classes, task=options.task)
    uses = {domain: np.array(list(counts.values())) for domain, counts in counted.counts().items()}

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


def _statements(
    entries: Sequence[Entry], uncertain: int, problems: list[Problem]
) -> dict[object, dict[str, int]]:
    """Return the findings' values for each distinct row, under its `_key`.

    A cell that joins findings denies the others that its domain names anywhere. `uncertain` is the
    value of a name that ends in a question mark.
    """
    cells = Counter(entry.label for entry in entries if entry.label)
    joiner = next((sign for sign in "|;," if any(sign in cell for cell in cells)), None)
    joiner = joiner or (joined_labels(cells) or ("|",))[0]
    parts = {
        cell: [name for name in split_findings(cell, joiner) if fold(name) != NO_FINDING]
        for cell in cells
    }
    if any(len(names) > 1 for names in parts.values()):
        problems.append(note(f"Findings are joined by '{joiner}'."))
    vocabulary: dict[str, set[str]] = defaultdict(set)
    for domain, cell in {(fold(entry.domain), entry.label) for entry in entries if entry.label}:
        vocabulary[domain].update(name.rstrip("? ") for name in parts[cell])
    by_key: dict[object, dict[str, int]] = {}
    for key, entry in {_key(entry): entry for entry in entries}.items():
        values = by_key[key] = dict(entry.findings)
        if entry.label:
            named = {
                name.rstrip("? "): uncertain if name.endswith("?") else 1
                for name in parts[entry.label]
            }
            spoken = set(map(fold, named))
            values |= {
                name: 0 for name in vocabulary[fold(entry.domain)] if fold(name) not in spoken
            } | named
    return by_key


def _known(catalog: Catalog) -> dict[str, np.ndarray]:
    known = {domain: np.zeros(len(catalog.classes), bool) for domain in catalog.domains}
    for domain, present in {(sample.domain, sample.present) for sample in catalog.samples}:
        known[domain] |= np.frombuffer(present, np.int8) >= 0
    return known
