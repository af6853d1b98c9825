"""Match labelled files to a site's images, and take in those that the site lacks."""

from functools import partial
from pathlib import Path

import numpy as np

from scope_flwr.data.catalog import Sample
from scope_flwr.data.images.decode import attempt
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.scans.views import holds_scan, read_samples
from scope_flwr.errors import ScopeError
from scope_flwr.inference.model import Model
from scope_flwr.local import labels
from scope_flwr.local.labels import Finder, Given
from scope_flwr.local.pool import Pool, PoolImage, dicom_patients
from scope_flwr.training.batches import Images


def numbered(
    rows: list[Given], pool: Pool, model: Model, rule: Intensity
) -> tuple[Pool, list[int]]:
    """Return the pool with the images that join it, and the number of each row's image.

    A file from elsewhere that has the pixels of one of the pool's images is that image.
    """
    finder = Finder(pool)
    numbers = [finder.number(row) for row in rows]
    outside = [place for place, number in enumerate(numbers) if number is None]
    if missing := [rows[n].path for n in outside if not labels.file_of(rows[n])]:
        raise ScopeError(
            f"{len(missing)} of the {len(rows)} labelled images are neither the site's nor "
            f"files, such as {missing[0]}."
        )
    files = [labels.file_of(rows[place]) for place in outside]
    for file in filter(None, files if rule.views > 1 else ()):
        if attempt("", partial(holds_scan, file, rule.channels, True)) is False:
            raise ScopeError(
                f"{file} is a single image, and of none of the site's scans. A scan of several "
                "files can be labelled only if the site was adapted to it."
            )
    groups = _patients(list(filter(None, files)), pool)
    samples = [
        Sample(name, "", -1, group=groups.get(name, ""), path=name) for name in map(str, files)
    ]
    by_pixels = {image.digest: number for number, image in enumerate(pool.images)}
    size = model.settings.image_size
    joining, features, first = list[PoolImage](), [pool.features[:0]], np.zeros(1, int)
    for place, sample, pixels in zip(
        outside, samples, read_samples(samples, size, rule), strict=True
    ):
        if isinstance(pixels, ScopeError):
            raise pixels
        if (image := PoolImage.of(sample, pixels)).digest not in by_pixels:
            by_pixels[image.digest] = len(pool.images) + len(joining)
            joining.append(image)
            features.append(model.features(Images(pixels[None], first, first)))
        numbers[place] = by_pixels[image.digest]
    return pool.with_images(joining, np.concatenate(features)), [n or 0 for n in numbers]


def _patients(files: list[Path], pool: Pool) -> dict[str, str]:
    """Name each file's patient as the pool does, so that none both teaches and checks.

    DICOM patients are numbered afresh each time, so the pool's files are read along with these.
    """
    known = {one.path: one.group for one in pool.images if one.group and Path(one.path).exists()}
    groups = dicom_patients([*map(str, files), *known]) if files else {}
    names = {group: known[path] for path, group in groups.items() if path in known}
    return {
        path: names.get(group, f"{group}, after image {len(pool.images)}")
        for path, group in groups.items()
    }
