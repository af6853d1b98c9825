"""How releases 0.1.0 and 0.2.0 read a data set, where that differs from today.

A stored run must find the images, classes and groups that it had, or it would resume on another
split. Its settings `data_reading`, `label_checks` and `pixel_rule` say which release made it, and
`rules_for` turns them into the `Rules` that the readers ask. How those releases made pixels of a
file is in images/earlier_pixels.py.
"""

from dataclasses import dataclass, replace
from functools import cache

from scope_flwr.config.groups.data import PIXEL_RULE


@dataclass(frozen=True)
class Rules:
    """Each way of reading that a release has added. The defaults are today's."""

    readers: tuple[str, ...] | None = None  # The names of the readers to ask, if not all.
    waived: tuple[str, ...] = ()  # The kinds of problem that do not stop the run.

    # Release 0.2.0 added these.
    knows_later_formats: bool = True  # DICOM, HEIC, workbooks, JSON, Arrow, .npz and .cls files.
    guesses_columns: bool = True  # It tries further names and the cells, and refuses a tie.
    keeps_unlabelled_splits: bool = True  # A split folder needs no class folders.
    keeps_like_folders_apart: bool = True  # The folders `Dog` and `dog` are two classes.
    leaves_masks_out: bool = True  # Masks are not taken for images to classify.
    hides_minus_one: bool = True  # A split whose labels are all −1 is unlabelled.
    asks_for_hub_config: bool = True

    # Release 0.3.0 added these.
    doubts_columns: bool = True  # Bookkeeping, checksums and JSON are not taken for labels.
    looks_for_rival_labels: bool = True  # Files that were not read may overrule the folders.
    groups_by_folder: bool = True  # Folders such as `patient042` are groups.
    restores_zeros: bool = True  # The id 7 may stand for `007.png`.
    joins_rows: bool = True  # An image may have a row for each finding.
    doubts_masks: bool = True  # Several sets, soft edges, instances and colours are noticed.
    doubts_dicom_headers: bool = True  # Doses are no images, and "Anonymous" is no patient.


_RELEASE_0_2_0 = Rules(
    readers=("Parquet or Arrow files", ".npz files", "images with .cls files"),
    waived=("unclear-cells", "one-value", "unlikely-domains"),
    doubts_columns=False,
    looks_for_rival_labels=False,
    groups_by_folder=False,
    restores_zeros=False,
    joins_rows=False,
    doubts_masks=False,
)
_RELEASE_0_1_0 = replace(
    _RELEASE_0_2_0,
    waived=(*_RELEASE_0_2_0.waived, "unlikely-classes", "joined-labels", "spellings"),
    knows_later_formats=False,
    guesses_columns=False,
    keeps_unlabelled_splits=False,
    keeps_like_folders_apart=False,
    leaves_masks_out=False,
    hides_minus_one=False,
    asks_for_hub_config=False,
)


@cache
def rules_for(data_reading: str, label_checks: bool, pixel_rule: int) -> Rules:
    """Return the rules of the release that stored a run with these three settings."""
    later = Rules() if label_checks else _RELEASE_0_2_0
    rules = _RELEASE_0_1_0 if data_reading == "first_release" else later
    return replace(rules, doubts_dicom_headers=pixel_rule == PIXEL_RULE)
