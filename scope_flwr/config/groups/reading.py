"""What the user can say about a data set's files, where the reader would have to guess."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import Group, setting
from scope_flwr.config.groups.data import has_data
from scope_flwr.config.groups.run import MULTILABEL

AUTO, NONE = "auto", "none"

_NUMBER = r"-?\d+(\.\d+)?(e[-+]?\d+)?"
_RANGE = rf"{_NUMBER}\.\.{_NUMBER}"
_KIND = rf"(integer|float|hounsfield|ct_values):{_RANGE}"
_LEVEL = r"(domain|class|split|group|scan|\*)"


def _column(what: str) -> Any:
    return setting(AUTO, f"The column of {what}", free_text=True, read_if=has_data)


def _has_masks(s: Any) -> bool:
    return has_data(s) and bool(s.is_dense)


def _has_findings(s: Any) -> bool:
    return has_data(s) and s.task == MULTILABEL


def _choice(meaning: str, choices: tuple[str, ...], read_if: Any) -> Any:
    return setting(AUTO, meaning, choices=(AUTO, *choices), read_if=read_if)


@dataclass(frozen=True)
class ReadingSettings(Group):
    """With `auto`, the files decide, and a run stops to ask if they leave a doubt. `none` says that
    no column has that meaning. [Data](data.md#saying-what-the-files-mean) has examples.
    """

    title = "Reading the files"

    path_column: str = _column("the images' paths or ids, or a pattern such as `{patient}/{view}`")
    label_column: str = _column("the labels. For findings, it may be several, as in `a+b`")
    domain_column: str = _column("the domains")
    group_column: str = _column("the patients or objects. `none` also ignores DICOM's patient ids")
    split_column: str = _column("the splits")
    scan_column: str = _column("the ids by which images make one [scan](scans.md), if it is named")
    blank_means: str = _choice(
        "What a blank cell says of a [finding](multilabel.md#the-table). `auto` takes a few "
        "blanks as unknown",
        ("absent", "unknown"),
        _has_findings,
    )
    uncertain_means: str = _choice(
        "What `-1`, `?` or `uncertain` says of a finding. `auto` takes them as unknown if some "
        "cell says absent",
        ("unknown", "present", "absent"),
        _has_findings,
    )
    raters: str = _choice(
        "How many raters must see a finding, where [an image's "
        "rows](multilabel.md#a-row-for-each-finding) disagree",
        ("any", "majority", "all"),
        _has_findings,
    )
    mask_source: str = setting(
        AUTO,
        "Which of several [sets of masks](segmentation.md#masks) to learn: a folder such as "
        "`1st_manual`, an ending such as `_gt`, several as in `left+right`, or an export's "
        "format or file",
        free_text=True,
        read_if=_has_masks,
    )
    mask_values: str = _choice(
        "`classes` takes each value in the masks as a class. `objects` makes one class of all but "
        "0, as for numbered cells",
        ("classes", "objects"),
        _has_masks,
    )
    mask_orientation: str = _choice(
        "Whether masks were drawn before or after their images were turned by the EXIF tag",
        ("stored", "upright"),
        _has_masks,
    )
    mask_overlap: str = _choice(
        "Which object lies on top where two classes' "
        "[outlines](segmentation.md#exports-of-annotation-tools) overlap. `ignore` leaves those "
        "pixels out",
        ("smaller", "later", "ignore"),
        _has_masks,
    )
    mask_boxes: str = _choice(
        "What to do with an object that has only a box",
        ("fill", "skip"),
        _has_masks,
    )
    unlisted_images: str = _choice(
        "What to do with images that an export does not annotate. `auto` takes them as empty for "
        "YOLO",
        ("empty", "skip"),
        _has_masks,
    )
    run_lengths: str = _choice(
        "Whether a table's run lengths go down the columns or along the rows, and whether their "
        "starts count from 1, from 0 or from the end of the last run",
        tuple(f"{a}_{b}" for a in ("columns", "rows") for b in ("from_1", "from_0", "relative")),
        _has_masks,
    )
    mask_column: str = setting(
        AUTO, "The column of the masks' paths or run lengths", free_text=True, read_if=_has_masks
    )
    mask_classes: str | None = setting(
        None,
        "A table of [names with their values or colours](segmentation.md#masks)",
        free_text=True,
        read_if=_has_masks,
    )
    ignore_value: str = setting(
        AUTO,
        "The mask value or colour that neither trains nor counts. `auto` is 255, unless that is "
        "the object",
        choices=(AUTO, NONE),
        pattern=(r"\d{1,5}|#[0-9a-fA-F]{6}", "a number or #RRGGBB"),
        read_if=_has_masks,
    )
    layout: str | None = setting(
        None,
        "What each level of folders means, as in `class/group` or `split/class/*`",
        pattern=(rf"{_LEVEL}(/{_LEVEL})*/?", "domain, class, split, group, scan or *, joined by /"),
        read_if=has_data,
    )
    merge_spellings: bool = setting(
        True, "Whether `Dog` and `dog` in a table are one name", read_if=has_data
    )
    dataset_config: str | None = setting(
        None,
        "The configurations of a hub data set to read: one, `a+b` or `all`. Each becomes a domain",
        read_if=has_data,
    )
    dataset_revision: str | None = setting(
        None, "A hub data set's branch, tag or commit", read_if=has_data
    )
    window: str = setting(
        AUTO,
        "The values that become black and white in [high-bit images](data.md#brightness), as in "
        "`-160..240`",
        choices=(AUTO, "per_image"),
        pattern=(rf"{_RANGE}|{_KIND}(\+{_KIND})*", "LOW..HIGH"),
    )
    label_checks: bool = setting(
        True,
        "Only a stored run of release 0.2.0 or earlier has `false`, and reads its data as it did",
    )
    data_reading: str = setting(
        "own",
        "Only a stored run of release 0.1.0 has `first_release`, and reads its data as it did",
        choices=("own", "first_release"),
    )
