"""site.safetensors: the images that a site's model was adapted to, as features and names."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scope_flwr.algorithms.asking import most_teaching
from scope_flwr.data.catalog import Entry, Sample
from scope_flwr.data.layouts.patients import grouped_by_dicom_header
from scope_flwr.data.names import absolute
from scope_flwr.data.options import DEFAULT_OPTIONS
from scope_flwr.data.readers import READERS
from scope_flwr.data.readers.packed import PackedReader
from scope_flwr.store import tensor_file

FILE_NAME, FORMAT_VERSION = "site.safetensors", 1
FIRST_TO_TEACH, MOST_TO_TEACH, MOST_TO_CHECK = 20, 100, 300
TEACH, MORE, CHECK, GIVEN = "teach", "more", "check", "given"


class PoolImage(NamedTuple):
    """Where one image is. `row` and `column` are those of a shard, and `digest` of its pixels."""

    name: str
    path: str
    row: int
    column: str
    group: str
    digest: str
    parts: Sequence[str] = ()  # The files of a scan that has several.

    @classmethod
    def of(cls, sample: Sample, pixels: np.ndarray) -> "PoolImage":
        """A file goes by its whole path, so that a table of labels can lie anywhere."""
        path, digest = str(absolute(sample.path)), hashlib.sha256(pixels.tobytes()).hexdigest()[:24]
        is_file = sample.row < 0 and Path(sample.name).exists()
        name = str(absolute(sample.name if sample.parts else path)) if is_file else sample.name
        parts = [str(absolute(part)) for part in sample.parts]
        return cls(name, path, sample.row, sample.column, sample.group, digest, parts)

    @property
    def sample(self) -> Sample:
        """As the readers take it."""
        sample = Sample(self.name, "", -1, path=self.path, row=self.row, column=self.column)
        return replace(sample, parts=tuple(self.parts))


@dataclass(frozen=True)
class Pool:
    """A site's images. An image's number is its place in `images` and its row of `features`.

    Attributes:
        images: Their names and places.
        features: Images × width, from the site's model. Teaching changes no feature.
        to_teach: The numbers of those whose labels would teach most, the best first.
        to_check: The numbers of the random sample, in a random order.
        received: For each of those, the probabilities of the model as it was received.
        origin: The received model's digest, how pixels were read, and the run's scores.
    """

    images: list[PoolImage]
    features: np.ndarray
    to_teach: np.ndarray
    to_check: np.ndarray
    received: np.ndarray
    origin: dict[str, Any]

    def purposes(self) -> dict[int, str]:
        """What each image that is put up for labelling is for, in the order to label them."""
        first, rest = np.split(self.to_teach, [FIRST_TO_TEACH])
        parts = {TEACH: first, MORE: rest, CHECK: self.to_check}
        return {number: purpose for purpose, part in parts.items() for number in part.tolist()}

    def to_show(self, number: int) -> Sample:
        """An image as the readers take it, with the function that fetches it from its shard."""
        sample = self.images[number].sample
        for reader in READERS if sample.row >= 0 else ():
            if isinstance(reader, PackedReader) and sample.path.lower().endswith(reader.suffixes):
                return replace(sample, unpack=reader.images)
        return sample

    def related_to(self, numbers: Iterable[int]) -> np.ndarray:
        """Say for each image whether it shares its pixels or its patient with one of these."""
        return _related(self.images, numbers)

    def with_images(self, images: list[PoolImage], features: np.ndarray) -> "Pool":
        """The pool with further images, which came with their labels."""
        # `layout=group/*` is not stated again, so a patient's folder speaks for its further files.
        groups = defaultdict(set)
        for image in self.images:
            groups[Path(image.path).parent].add(image.group)
        known = {folder: one.pop() for folder, one in groups.items() if len(one) == 1}
        images = [
            one._replace(group=one.group or known.get(Path(one.path).parent, "")) for one in images
        ]
        more = np.concatenate([self.features, features])
        return replace(self, images=self.images + images, features=more)

    def save(self, folder: Path) -> None:
        """Write the file whole or not at all."""
        arrays = {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        header = {"images": self.images, "origin": self.origin}
        tensor_file.write(folder / FILE_NAME, "site", FORMAT_VERSION, arrays, header)

    @classmethod
    def load(cls, folder: Path) -> "Pool":
        """Read the file in a site's folder."""
        arrays, header = tensor_file.read(folder / FILE_NAME, "site", FORMAT_VERSION)
        return cls([PoolImage(*one) for one in header["images"]], **arrays, origin=header["origin"])


def dicom_patients(paths: Iterable[str]) -> dict[str, str]:
    """Number the patients of those files that are DICOM, all in one count."""
    entries = [Entry(name=path, domain="", label="", path=path) for path in dict.fromkeys(paths)]
    return {
        e.path: e.group for e in grouped_by_dicom_header(entries, DEFAULT_OPTIONS, []) if e.group
    }


def _related(images: list[PoolImage], numbers: Iterable[int]) -> np.ndarray:
    chosen = [images[number] for number in numbers]
    groups = {image.group for image in chosen} - {""}
    digests = {image.digest for image in [*chosen, *(one for one in images if one.group in groups)]}
    return np.array([image.digest in digests for image in images], bool)


def _units(images: list[PoolImage]) -> np.ndarray:
    """A number for each image, shared by the images of one patient and by copies."""
    numbers: dict[tuple[str, str], int] = {}
    units: list[int] = []
    for image in images:
        keys = [("pixels", image.digest), *([("group", image.group)] if image.group else [])]
        unit = next((numbers[key] for key in keys if key in numbers), len(units))
        numbers |= {key: unit for key in keys if key not in numbers}
        units.append(unit)
    return np.array(units, np.int64)


def choose(
    images: list[PoolImage], features: np.ndarray, probabilities: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the images to teach with, and those of the random sample.

    The sample has one image each of up to a third of the patients, so that its intervals count
    independent cases. No other image of those patients teaches.
    """
    rng, units, members = np.random.default_rng(seed), _units(images), defaultdict(list)
    for number, unit in enumerate(units.tolist()):
        members[unit].append(number)
    drawn = rng.permutation(list(members))[: min(len(members) // 3, MOST_TO_CHECK)]
    to_check = np.array([rng.choice(members[unit]) for unit in drawn], np.int64)
    distinct = np.unique([image.digest for image in images], return_index=True)[1]
    others = np.sort(distinct[~_related(images, to_check)[distinct]])
    best = most_teaching(features[others], probabilities[others], MOST_TO_TEACH, seed)
    return others[best], to_check
