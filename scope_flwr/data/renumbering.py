"""Labels, findings and masks under another list of classes, such as a run's or a model's."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data.catalog import Catalog, Sample
from scope_flwr.data.masks.classes import IGNORED, number_of
from scope_flwr.data.masks.drawn import DrawnMasks
from scope_flwr.data.names import Lookup, fold


@dataclass(frozen=True)
class Renumbering:
    """Translates a catalog's class indices into those of another list of classes.

    Attributes:
        places: for each of the catalog's classes, its index in the other list, or −1.
        classes: the length of the other list.
    """

    task: str
    places: np.ndarray
    classes: int

    @classmethod
    def of(cls, catalog: Catalog, classes: list[str]) -> "Renumbering":
        """Match the catalog's classes to `classes` by name, or for mask files by their numbers."""
        if catalog.task == SEGMENTATION:
            numbers = {number_of(name): place for place, name in enumerate(classes)}
            places = [numbers.get(number_of(name), -1) for name in catalog.classes]
            if isinstance(catalog.mask_classes, DrawnMasks):
                places = list(map(partial(_by_name, classes), catalog.classes, places))
        else:
            places = list(map(Lookup(classes), catalog.classes))
        return cls(catalog.task, np.array(places, np.int64), len(classes))

    def labels(self, samples: list[Sample]) -> np.ndarray:
        """Return the samples' targets, with −1 for what is unknown or not in the other list.

        Classes have the shape [samples], and findings [samples, classes]. For segmentation it is
        [samples], with 0 for an image that has a mask.
        """
        labels = np.array([sample.label for sample in samples], np.int64)
        if self.task == SEGMENTATION:
            return np.minimum(labels, 0)
        if self.task != MULTILABEL:
            return np.append(self.places, -1)[labels]  # −1 stays −1
        present = np.frombuffer(b"".join(sample.present for sample in samples), np.int8)
        findings, kept = np.full((len(samples), self.classes), -1, np.int64), self.places >= 0
        findings[:, self.places[kept]] = present.reshape(len(samples), len(self.places))[:, kept]
        return findings

    @property
    def of_masks(self) -> np.ndarray:
        """A table of 256 indices, such that `of_masks[mask]` is the renumbered mask."""
        table = np.full(256, IGNORED, np.uint8)
        table[: len(self.places)] = np.where(self.places >= 0, self.places, IGNORED)
        return table


def _by_name(classes: list[str], name: str, by_number: int) -> int:
    """Return the place of an export's class, whose number may differ from one export to the next.

    Its number counts only if one of the two sides has no names.
    """
    words = [fold(other.partition(" ")[2]) for other in classes]
    word = fold(name.partition(" ")[2])
    if not word or not number_of(name) or (by_number >= 0 and words[by_number] in ("", word)):
        return by_number
    return words.index(word) if word in words else -1
