"""Label cells that are not what they seem: several findings in one, and −1 for none."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.data.catalog import Entry, Problem
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.data.tables.table import JOINER, TextTable

_JOINERS = (JOINER, ";", ",", "+", " ")


def check_joined(
    labels: Collection[str], table: TextTable, column: str, options: ReadingOptions
) -> list[Problem]:
    """Report labels that join several findings, when each image should have one class.

    It is only a warning if the user has named the column.
    """
    joined = None if options.task != CLASSIFICATION else joined_labels(labels)
    if joined is None:
        return []
    message = (
        f"In {table}, labels such as {some(map(repr, joined[1]), 2)} join several findings. "
        "To learn each on its own, give task=multilabel."
    )
    if options.label_column != AUTO:
        return [Problem("warning", "joined-labels", message)]
    message += f" To take each combination as a class, give {as_setting('label_column', column)}."
    return [Problem("error", "joined-labels", message)]


def joined_labels(labels: Collection[str]) -> tuple[str, list[str]] | None:
    """Return the sign that joins findings and the labels that have it, or None if none does."""
    for joiner in _JOINERS:
        parts = {label: split_findings(label, joiner) for label in sorted(labels)}
        uses = Counter(part for findings in parts.values() for part in set(findings))
        alone = {findings[0] for findings in parts.values() if len(findings) == 1}
        # `red apple` and `green pear` are two classes, even beside `red pear`.
        recurring = alone if joiner == " " else {part for part in uses if uses[part] > 1}
        joined = [
            label
            for label, findings in parts.items()
            if len(findings) > 1 and (joiner == JOINER or recurring.issuperset(findings))
        ]
        if joined:
            return joiner, joined
    return None


def split_findings(cell: str, joiner: str) -> list[str]:
    """Split a cell into names. It may also be a list as pandas saves it, such as `['a', 'b']`."""
    inner = cell[1:-1] if cell.startswith("[") and cell.endswith("]") else cell
    return [name for part in inner.split(joiner) if (name := part.strip(" '\""))]


def without_hidden_labels(entries: list[Entry], problems: list[Problem]) -> list[Entry]:
    """Remove the labels of a split in which all are −1, as a hidden test set's are."""
    labels = {entry.label for entry in entries} - {""}
    if "-1" not in labels:
        return entries
    told = {entry.split for entry in entries if entry.label not in ("", "-1")}
    kept = [entry if entry.split in told else replace(entry, label="") for entry in entries]
    if (left := sum(entry.label == "-1" for entry in kept)) and labels != {"-1", "1"}:
        message = (
            f"{left} images have the label -1, which counts as a class. If it means that they "
            "have none, empty those cells."
        )
        problems.append(Problem("warning", "minus-one", message))
    return kept
