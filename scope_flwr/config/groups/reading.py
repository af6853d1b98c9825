"""What the user can say about a data set's files, where the reader would have to guess."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import Group, setting
from scope_flwr.config.groups.data import has_data

AUTO, NONE = "auto", "none"

_NUMBER = r"-?\d+(\.\d+)?(e[-+]?\d+)?"
_RANGE = rf"{_NUMBER}\.\.{_NUMBER}"
_KIND = rf"(integer|float|hounsfield):{_RANGE}"
_LEVEL = r"(domain|class|split|group|\*)"


def _column(what: str) -> Any:
    return setting(AUTO, f"The column of {what}", free_text=True, absent=AUTO, read_if=has_data)


@dataclass(frozen=True)
class ReadingSettings(Group):
    """[Saying what the files mean](data.md#saying-what-the-files-mean). A column that is `auto` is
    found by its name, and `none` uses none.
    """

    title = "Reading the files"

    path_column: str = _column("the images' paths or ids, or a pattern such as `{patient}/{view}`")
    label_column: str = _column("the labels")
    domain_column: str = _column("the domains")
    group_column: str = _column("the patients or objects. `none` also ignores DICOM's patient ids")
    split_column: str = _column("the splits")
    layout: str | None = setting(
        None,
        "What each level of folders means, as in `class/group` or `split/class/*`",
        pattern=(rf"{_LEVEL}(/{_LEVEL})*/?", "domain, class, split, group or *, joined by /"),
        absent=None,
        read_if=has_data,
    )
    merge_spellings: bool = setting(
        True, "Whether `Dog` and `dog` in a table are one name", absent=True, read_if=has_data
    )
    dataset_config: str | None = setting(
        None,
        "Of a hub data set with several: one, `a+b` or `all`. Each becomes a domain",
        absent=None,
        read_if=has_data,
    )
    dataset_revision: str | None = setting(
        None, "A hub data set's branch, tag or commit", absent=None, read_if=has_data
    )
    window: str = setting(
        AUTO,
        "The values that become black and white in [high-bit images](data.md#brightness), as in "
        "`-160..240`",
        choices=(AUTO, "per_image"),
        pattern=(rf"{_RANGE}|{_KIND}(\+{_KIND})*", "LOW..HIGH"),
        absent="per_image",
    )
    data_reading: str = setting(
        "own",
        "`first_release` knows only the columns and formats of release 0.1.0. Its runs get this by "
        "themselves",
        choices=("own", "first_release"),
        absent="first_release",
    )
