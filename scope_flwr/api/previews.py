"""`scope-flwr data --preview`: a few images of each domain and class, as the model sees them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from scope_flwr.data.catalog import Catalog, Masks, Sample
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.masks.classes import IGNORED
from scope_flwr.data.scans.views import read_samples, side_by_side
from scope_flwr.data.survey import spread
from scope_flwr.data.walk import IMAGE_SUFFIXES, stem_of
from scope_flwr.errors import ScopeError
from scope_flwr.inference.mask_pictures import overlay
from scope_flwr.inference.picture_folder import check_picture_folder, save_picture

PER_CLASS = 4
_UNLABELLED, _NO_FINDING = "unlabelled", "no finding"
_LONGEST = 120  # bytes of a name


def check_preview_folder(folder: Path, source: str) -> None:
    """Refuse a folder that holds anything, or whose pictures would later be taken for data."""
    check_picture_folder(folder)
    if Path(source).is_dir() and folder.resolve().is_relative_to(Path(source).resolve()):
        raise ScopeError(f"{folder} is inside the data. Name a folder elsewhere for the preview.")


def write_preview(catalog: Catalog, size: int, rule: Intensity, folder: Path) -> int:
    """Write `<domain>/<class>/<name>.png` under `folder`, and return the number of pictures.

    An image with masks or findings goes under the classes that it shows. Its mask is tinted and
    outlined, and pixels that do not count are hatched. A scan's views lie side by side. An
    unreadable image is passed over.
    """
    targets: dict[Sample, list[Path]] = defaultdict(list)
    taken: set[str] = set()
    domains = {domain: _unused(folder, domain, taken) for domain in catalog.domains}
    for (domain, name), samples in _by_class(catalog).items():
        place = _unused(domains[domain], name, taken)
        for sample in sorted(spread(samples, PER_CLASS), key=_position):
            targets[sample].append(_unused(place, _stem(sample), taken, ".png"))
    chosen, written = sorted(targets, key=_position), 0
    for sample, pixels in zip(chosen, read_samples(chosen, size, rule), strict=True):
        if isinstance(pixels, ScopeError):
            continue
        picture = side_by_side(pixels)
        if sample.masks and catalog.mask_classes:
            picture = _with_mask(picture, sample, catalog.mask_classes)
        for path in targets[sample]:
            try:
                save_picture(picture, path)
            except OSError as error:
                raise ScopeError(f"Cannot write {path}: {error.strerror or error}.") from error
            written += 1
    return written


def _by_class(catalog: Catalog) -> dict[tuple[str, str], list[Sample]]:
    by_class = defaultdict(list)
    for sample in sorted(catalog.samples, key=_position):
        for name in _classes_of(sample, catalog.classes):
            by_class[sample.domain, name].append(sample)
    return by_class


def _classes_of(sample: Sample, classes: Sequence[str]) -> Iterator[str]:
    if not sample.present:
        yield classes[sample.label] if sample.label >= 0 else _UNLABELLED
    elif 1 in sample.present:
        yield from (name for name, value in zip(classes, sample.present, strict=True) if value == 1)
    else:
        yield _NO_FINDING if 0 in sample.present else _UNLABELLED


def _with_mask(picture: Image.Image, sample: Sample, masks: Masks) -> Image.Image:
    full = attempt(sample.name, lambda: masks.read(sample))
    if isinstance(full, ScopeError):  # the command's list of problems names it
        return picture
    mask = np.asarray(Image.fromarray(full).resize(picture.size, Image.Resampling.NEAREST))
    pixels = np.array(overlay(picture, np.where(mask == IGNORED, 0, mask)))
    pixels[(mask == IGNORED) & (np.indices(mask.shape).sum(axis=0) % 4 == 0)] = 128
    return Image.fromarray(pixels)


def _position(sample: Sample) -> tuple[str, int]:
    return sample.path, sample.row


def _stem(sample: Sample) -> str:
    path = Path(sample.path)
    if sample.row >= 0:
        return f"{path.stem}-row-{sample.row}"
    if sample.parts:
        return path.parent.name
    return stem_of(path) if path.name.lower().endswith(IMAGE_SUFFIXES) else path.name


def _unused(parent: Path, name: str, taken: set[str], ending: str = "") -> Path:
    """Return a safe path for `name` directly in `parent` that is not yet `taken`, and take it."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)
    name = name.encode(errors="replace")[:_LONGEST].decode(errors="ignore").strip(". ") or "_"
    path, number = parent / f"{name}{ending}", 1
    while str(path).casefold() in taken:
        number += 1
        path = parent / f"{name}-{number}{ending}"
    taken.add(str(path).casefold())
    return path
