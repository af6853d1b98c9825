"""A folder with one picture for each image, such as its heatmap."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from scope_flwr.data.catalog import Sample
from scope_flwr.data.names import absolute
from scope_flwr.data.walk import IMAGE_SUFFIXES
from scope_flwr.errors import ScopeError
from scope_flwr.files import is_in_use


def check_picture_folder(folder: Path) -> None:
    """Raise if the folder holds anything."""
    if is_in_use(folder):
        raise ScopeError(f"{folder} is already in use. Name a new or an empty folder.")


def picture_paths(samples: Sequence[Sample], folder: Path) -> list[Path]:
    """The images' own subfolders and names. The old ending stays where two would share a name."""
    places = [
        absolute(s.path) / f"row-{s.row}" if s.row >= 0 else absolute(s.path) for s in samples
    ]
    top = os.path.commonpath([place.parent for place in places])
    places = [place.relative_to(top) for place in places]
    bare = [p.with_suffix("") if p.name.lower().endswith(IMAGE_SUFFIXES) else p for p in places]
    uses = Counter(str(place).lower() for place in bare)
    return [
        folder / f"{short if uses[str(short).lower()] == 1 else whole}.png"
        for short, whole in zip(bare, places, strict=True)
    ]


def save_picture(picture: Image.Image, path: Path) -> None:
    """Write it, with any folders that it needs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path)
