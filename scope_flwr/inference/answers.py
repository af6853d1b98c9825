"""Answer for any number of images in bounded memory, in the order in which they were given."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scope_flwr.config import Settings
from scope_flwr.data.row_file import RowFile
from scope_flwr.errors import ScopeError
from scope_flwr.inference.account import Account, answered_alone
from scope_flwr.inference.model import Model
from scope_flwr.tasks import TASKS
from scope_flwr.training.batches import Images
from scope_flwr.training.learner import pooled

FITTED_IMAGES = 4096  # An adaptation learns from this many. The correction compares every pair.
_AT_ONCE = 256


class SiteImages:
    """Unlabelled images in an order that does not follow their classes, with their features.

    The features are computed once for all models that differ only in their heads.
    """

    def __init__(self, images: Images) -> None:
        self.images = images
        self._encoded: list[tuple[Model, RowFile | np.ndarray]] = []

    def __len__(self) -> int:
        return len(self.images)

    def features(self, model: Model) -> np.ndarray:
        """Return the model's features of the first 4,096 images, as images × width.

        For masks, an image's row is the mean over its patches.
        """
        stored, places = self.encoded(model), np.arange(min(len(self), FITTED_IMAGES))
        chunks = np.array_split(places, -(-len(places) // TASKS[model.settings.task].chunk))
        return np.concatenate([pooled(stored[chunk]) for chunk in chunks])

    def pixels(self, count: int = FITTED_IMAGES) -> np.ndarray:
        """Return the first `count` images, as images × size × size × 3 bytes."""
        return self.images.read(np.arange(min(len(self), count)))

    def encoded(self, model: Model) -> RowFile | np.ndarray:
        """Return the model's features of all the images, in a temporary file."""
        for other, features in self._encoded:
            if model.has_features_of(other):
                return features
        computed = RowFile()
        for chunk in self.images.chunks(TASKS[model.settings.task].chunk):
            computed.extend(model.features(chunk))
        self.keep(model, computed)
        return computed

    def keep(self, model: Model, features: RowFile | np.ndarray) -> None:
        """Take features that a pass of the caller's own has given."""
        self._encoded.append((model, features))


class AnswerBatch(NamedTuple):
    """Some of the answers. `rows` are the images' places among those that were given."""

    rows: np.ndarray
    probabilities: np.ndarray
    unfamiliar: np.ndarray | None


@dataclass(frozen=True)
class Answers:
    """A model's answers for some images. Iterating gives them, batch by batch.

    Attributes:
        model: The model that answers.
        site: The images.
        account: Whether it was adapted to them, and why.
        received: The model before that, if it was to be adapted.
        view_names: For scans, the names of each one's views, in the order that they were given.
    """

    model: Model
    site: SiteImages
    account: Account
    received: Model | None = None
    view_names: Sequence[Sequence[str]] = ()

    @classmethod
    def alone(cls, model: Model, images: Images) -> "Answers":
        """The answers that the images get one at a time."""
        return cls(model, SiteImages(images), answered_alone(model))

    @property
    def images(self) -> Images:
        """The images that could be read."""
        return self.site.images

    def unadapted(self) -> "Answers":
        """The answers that the same images get from the model as it was received."""
        model = self.received or self.model
        return Answers(model, self.site, answered_alone(model))

    def of(self, places: np.ndarray) -> AnswerBatch:
        """The answers for the images at these places of `images`."""
        model, features = self.model, self.site.encoded(self.model)[places]
        pixels = self.images.read(places) if model.settings.is_dense else None
        probabilities = model.probabilities(features, pixels)
        return AnswerBatch(self.images.rows[places], probabilities, model.unfamiliar(features))

    def all(self) -> AnswerBatch:
        """All the answers at once, in the order of `images`."""
        return self.of(np.arange(len(self.images)))

    def __iter__(self) -> Iterator[AnswerBatch]:
        settings, order = self.model.settings, np.argsort(self.images.rows)
        size = settings.test_batch_size if settings.is_dense else _AT_ONCE
        return (self.of(order[start : start + size]) for start in range(0, len(order), size))


def staged(
    decoded: Iterable[np.ndarray | ScopeError], settings: Settings, skip_bad: bool
) -> Images:
    """Hold the images in a temporary file, ordered by a hash of their pixels.

    Files often come sorted by class, and a batch of one class would leak it to L-TTA.
    """
    pixels, keys, problems = RowFile(), {}, []
    for row, image in enumerate(decoded):
        if isinstance(image, ScopeError):
            problems.append(str(image))
            continue
        keys[row] = hashlib.sha256(str(settings.seed).encode() + image.tobytes()).digest()
        while len(pixels) < row:  # Those that could not be read keep their rows.
            pixels.extend(np.zeros_like(image)[None])
        pixels.extend(image[None])
    if not keys or (problems and not skip_bad):
        heading = f"{len(problems)} of the {len(problems) + len(keys)} images cannot be read:"
        raise ScopeError("\n".join([heading, *problems]))
    rows = np.array(sorted(keys, key=keys.__getitem__))
    return Images(pixels, rows, np.full(len(rows), -1))
