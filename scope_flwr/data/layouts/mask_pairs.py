"""Tell masks from images by their names, and pair the two."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scope_flwr.data.names import fold
from scope_flwr.data.walk import stem_of

IMAGE_FOLDERS = frozenset({"image", "images", "img", "imgs", "jpegimages", "pngimages"})
_MASK_FOLDER = re.compile(
    r"\w*masks?|labels?|annotations?|segmentations?|segmentationclass|segs?|gts?|groundtruths?"
)
MASK_ENDING = re.compile(r"[_ -](mask|seg|segmentation|gt)([_ -]?\d)?$", re.IGNORECASE)


@dataclass(frozen=True)
class MaskPairs:
    """Image files, sorted into images and masks. `masks_of` has only images that have a mask."""

    images: list[Path]
    masks: list[Path]
    masks_of: dict[Path, list[Path]]  # by image


def pair_masks(files: Sequence[Path]) -> MaskPairs:
    """Pair each image with its masks, which are in `masks/` beside `images/` or named `X_mask`."""
    folders = {
        folder for parent in {path.parent for path in files} for folder in (parent, *parent.parents)
    }
    beside = {folder.parent: folder for folder in folders if fold(folder.name) in IMAGE_FOLDERS}
    twins = {
        folder: beside[folder.parent]
        for folder in folders
        if folder.parent in beside and _MASK_FOLDER.fullmatch(fold(folder.name))
    }
    # For each folder of masks, the folder in which their images are.
    homes = {
        folder: twins[top] / folder.relative_to(top)
        for folder in folders
        for top in (folder, *folder.parents)
        if top in twins
    }
    stems = {(path.parent, stem_of(path).lower()) for path in files}
    images, masks, by_stem = [], [], defaultdict(list)
    for path in files:
        stem, home = stem_of(path).lower(), homes.get(path.parent)
        bare = MASK_ENDING.sub("", stem)
        is_volume = ".nii" in path.name.lower()  # Its scans may be named X_t1 and X_flair.
        if home or (bare != stem and (is_volume or (path.parent, bare) in stems)):
            masks.append(path)
            by_stem[(home, stem) if (home, stem) in stems else (home or path.parent, bare)].append(
                path
            )
        else:
            images.append(path)
    by_image = {path: by_stem.get((path.parent, stem_of(path).lower())) for path in images if masks}
    return MaskPairs(
        images, masks, {path: its_masks for path, its_masks in by_image.items() if its_masks}
    )
