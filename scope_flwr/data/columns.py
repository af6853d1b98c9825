"""The columns of a manifest or a Parquet file, under the names that people give them."""

import re
from collections.abc import Sequence

from scope_flwr.data.names import SPLITS, fold, split_of
from scope_flwr.errors import ScopeError, suggest

# The first name that a table has wins.
_NAMES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "labels", "category"),
    "domain": ("domain", "site"),
    "split": ("split",),
    "group": ("group", "groupid", "patient", "patientid"),
}


def find_columns(header: Sequence[str]) -> dict[str, int]:
    """Map each role that the header has to its position."""
    folded = [fold(name) for name in header]
    columns = {}
    for role, names in _NAMES.items():
        if name := next((name for name in names if name in folded), None):
            columns[role] = folded.index(name)
    return columns


def cell_text(value: object) -> str:
    """Return a cell as a name. A column of numbers with gaps is often saved as `3.0`."""
    if value is None or value != value:  # NaN
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def split_cell(text: str, where: str) -> str:
    if text and not split_of(text):
        raise ScopeError(f"{where}: '{text}' is not a split. {suggest(text, SPLITS)}")
    return split_of(text)
