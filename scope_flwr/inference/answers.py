"""Answer for any number of images in bounded memory, in the order in which they were given."""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from scope_flwr.config import Settings
from scope_flwr.data.row_file import RowFile
from scope_flwr.errors import ScopeError
from scope_flwr.inference.account import account_of
from scope_flwr.inference.classifier import FITTED_IMAGES, Classifier
from scope_flwr.training.batches import Images

Decoded = Iterable[np.ndarray | ScopeError]
_AT_ONCE = 256


class Part(NamedTuple):
    rows: np.ndarray  # the images' places among those given
    probabilities: np.ndarray
    unfamiliar: np.ndarray | None


class Answers:
    """The model has met all of `images` once this is built. Iterating gives the answers."""

    def __init__(self, classifier: Classifier, images: Images) -> None:
        self.classifier, self.images, self._features = classifier, images, RowFile()
        weights = classifier.encode(images, self._features.extend)
        self._is_dense = classifier.settings.is_dense
        self._adapt(weights)

    def _adapt(self, weights: Tensor | None) -> None:
        fitted = min(len(self.images), 1 if self._is_dense else FITTED_IMAGES)
        self.adaptation = self.classifier.adapt(self._features[np.arange(fitted)], weights)
        self.account = account_of(self.classifier, self.adaptation)

    def unadapted(self) -> "Answers":
        """The answers that the same images get one at a time."""
        alone = self.classifier.given(whole_site=False)
        if self.classifier.library:  # the blend has changed the features themselves
            return Answers(alone, self.images)
        answers = copy.copy(self)
        answers.classifier = alone
        answers._adapt(None)
        return answers

    def __iter__(self) -> Iterator[Part]:
        order, size = (
            np.argsort(self.images.rows),
            self.classifier.settings.test_batch_size if self._is_dense else _AT_ONCE,
        )
        for start in range(0, len(order), size):
            places = order[start : start + size]
            features = self._features[places]
            probabilities = self.classifier.answer(
                features, self.adaptation, self.images.read(places) if self._is_dense else None
            )
            yield Part(self.images.rows[places], probabilities, self.classifier.flag(features))


def staged(decoded: Decoded, settings: Settings, skip_bad: bool) -> Images:
    """Hold the images in a temporary file, ordered by a hash of their pixels.

    Files often come sorted by class, and a batch of one class would leak it to L-TTA.
    """
    pixels, keys, problems = RowFile(), {}, []
    for row, image in enumerate(decoded):
        if isinstance(image, ScopeError):
            problems.append(str(image))
            image = np.zeros((settings.image_size, settings.image_size, 3), np.uint8)
        else:
            keys[row] = hashlib.sha256(str(settings.seed).encode() + image.tobytes()).digest()
        pixels.extend(image[None])
    if not keys or (problems and not skip_bad):
        heading = f"{len(problems)} of the {len(problems) + len(keys)} images cannot be read:"
        raise ScopeError("\n".join([heading, *problems]))
    rows = np.array(sorted(keys, key=keys.__getitem__))
    return Images(pixels, rows, np.full(len(rows), -1))
