"""Tell the domains and splits of segmentation data from its folders, which name no classes."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from scope_flwr.data.layouts.mask_pairs import IMAGE_FOLDERS
from scope_flwr.data.names import absolute, domain_from, fold, split_in, split_of

# These are the words from which annotation tools and competitions make their folders' names.
_PLAIN_WORDS = IMAGE_FOLDERS | {
    "default",
    "data",
    "obj",
    "dicom",
    "png",
    "jpg",
    "v",
    "set",
    "stage",
}
_NNUNET = {"imagesTr": "train", "imagesTs": "test"}


def is_plain(name: str) -> bool:
    """Say whether a folder's name is just a split, or a word for images."""
    return bool(split_of(name)) or fold(name) in IMAGE_FOLDERS


def is_plain_in_export(name: str) -> bool:
    """Say the same of an export's folders, such as `train2017`, `test_images` or `imagesTr`."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    is_made_up = all(word in _PLAIN_WORDS or split_of(word) for word in words)
    return (
        name in _NNUNET
        or is_plain(name)
        or name == "default"
        or (is_made_up and bool(split_in(name)))
    )


def split_in_export(folders: Iterable[str]) -> str:
    """Return the split that the first of these folders' names gives, or ""."""
    splits = (_NNUNET.get(name) or split_in(name) for name in folders if is_plain_in_export(name))
    return next(filter(None, splits), "")


def domains_of(
    root: Path, folders: Iterable[Path], says_nothing: Callable[[str], bool] = is_plain
) -> dict[Path, str]:
    """Return the domain of each folder under `root`: its first level that differs from the others'.

    Levels for which `says_nothing` is true are passed over.
    """
    telling = {
        folder: [name for name in folder.relative_to(root).parts if not says_nothing(name)]
        for folder in set(folders)
    }
    levels = map(set, zip(*telling.values(), strict=False))
    wrappers = [min(names) for names in itertools.takewhile(lambda level: len(level) == 1, levels)]
    only = domain_from([*absolute(root).parts[-2:], *wrappers])
    return {folder: next(iter(names[len(wrappers) :]), only) for folder, names in telling.items()}
