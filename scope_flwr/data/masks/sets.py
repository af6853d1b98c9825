"""Choose among several sets of masks, such as DRIVE's vessels and its field of view.

A set is a folder beside `images/`, or an ending of file names such as `_mask`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Problem
from scope_flwr.data.layouts.mask_pairs import IMAGE_FOLDERS, MASK_ENDING, MaskPairs, pair_masks
from scope_flwr.data.names import fold, some, split_in
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.errors import ScopeError, suggest

UNCLEAR_MASKS = "unclear-masks"

Sets = dict[str, dict[Path, list[Path]]]  # by its name, each image's masks


def chosen_masks(
    files: Sequence[Path], options: ReadingOptions, problems: list[Problem]
) -> MaskPairs:
    """Pair images with the masks that `mask_source` names, or else with the only ones there are."""
    paired = pair_masks(files)
    if not options.rules.doubts_masks and options.mask_source == AUTO:
        return paired
    sets: Sets = defaultdict(lambda: defaultdict(list))
    for image, masks in paired.masks_of.items():
        for mask in masks:
            sets[_set_of(mask, image)][image].append(mask)
    usual, others = set(sets), set[Path]()
    for name, folder, pairs in _other_folders(paired):
        others.update(folder)
        for image, mask in pairs.items():
            sets[name][image].append(mask)
    images = [path for path in paired.images if path not in others]
    if options.mask_source == AUTO:
        if (unusual := sets.keys() - usual) or _overlap(sets):
            problems.append(_refusal(sets, bool(unusual)))
        return MaskPairs(images, paired.masks, paired.masks_of)
    masks_of: dict[Path, list[Path]] = defaultdict(list)
    for name in options.mask_source.split("+"):
        if name not in sets:
            raise ScopeError(f"mask_source={name} names no set of masks. {suggest(name, sets)}")
        for image, masks in sets[name].items():
            masks_of[image] += masks
    return MaskPairs(
        images, [mask for its_masks in masks_of.values() for mask in its_masks], dict(masks_of)
    )


def set_names(files: Sequence[Path]) -> list[str]:
    """Return the names by which `mask_source` may choose the usual sets among these files."""
    masks_of = pair_masks(files).masks_of
    return sorted({_set_of(mask, image) for image, masks in masks_of.items() for mask in masks})


def _set_of(mask: Path, image: Path) -> str:
    if mask.parent == image.parent:
        ending = MASK_ENDING.search(mask.stem)
        return f"_{ending[1].lower()}" if ending else mask.suffix
    return next(part for part, other in zip(mask.parts, image.parts, strict=True) if part != other)


def _overlap(sets: Sets) -> bool:
    """Say whether an image is in two sets. Domains may well each have a set by another name."""
    return sum(map(len, sets.values())) > len(set().union(*sets.values()))


def _refusal(sets: Sets, has_unusual: bool) -> Problem:
    examples = [str(next(iter(by_image.values()))[0]) for _, by_image in sorted(sets.items())]
    choices = " or ".join(as_setting("mask_source", name) for name in sorted(sets))
    cause = "There are several sets of files" if len(sets) > 1 else "There are files"
    message = f"{cause} that could be the masks, such as {some(examples)}. Give {choices}."
    if len(sets) > 1 and not has_unusual:
        message += (
            f" To lay them together, give {as_setting('mask_source', '+'.join(sorted(sets)))}."
        )
    return Problem("error", UNCLEAR_MASKS, message)


def _other_folders(paired: MaskPairs) -> list[tuple[str, list[Path], dict[Path, Path]]]:
    """Find unpaired folders beside `images/` whose files follow the images' names.

    Each comes as its name, its files, and each image's file in it.
    """
    taken = {mask for its_masks in paired.masks_of.values() for mask in its_masks}
    below = defaultdict(list)
    for path in (*paired.images, *paired.masks):
        for folder in path.parents:
            below[folder].append(path)
    homes = {folder.parent: folder for folder in below if fold(folder.name) in IMAGE_FOLDERS}
    candidates, masks = [], set(paired.masks)
    for folder, files in below.items():
        home = homes.get(folder.parent)
        if not home or fold(folder.name) in IMAGE_FOLDERS or folder in homes or taken & set(files):
            continue
        if files[0] not in masks and (split_in(folder.name) or "unlabel" in fold(folder.name)):
            continue
        images = _by_key([path for path in below[home] if path not in masks], home)
        # Its folders may be sets of their own, as in ManualMask/left and ManualMask/right.
        for top in (folder, *sorted({file.parent for file in files} - {folder})):
            pairs = {images[k]: file for k, file in _by_key(below[top], top).items() if k in images}
            if 2 * len(pairs) > len(below[top]):
                candidates.append((top.relative_to(folder.parent).as_posix(), below[top], pairs))
    return candidates


def _by_key(files: Sequence[Path], top: Path) -> dict[tuple[Path, str], Path]:
    """Key files by what sets each apart, so that `21_training` and `21_manual1` both give `21`."""
    words = [re.findall(r"[^\W\d_]+|\d+", file.stem.lower()) for file in files]
    for end in (-1, 0):
        while words and min(map(len, words)) > 1 and len({parts[end] for parts in words}) == 1:
            for parts in words:
                parts.pop(end)
    by_key = defaultdict(list)
    for file, parts in zip(files, words, strict=True):
        by_key[file.parent.relative_to(top), "_".join(parts)].append(file)
    return {key: parts[0] for key, parts in by_key.items() if len(parts) == 1}
