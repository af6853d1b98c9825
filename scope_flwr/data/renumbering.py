"""Labels, findings and masks under another list of classes, such as a run's or a model's."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data.catalog import Catalog, Sample
from scope_flwr.data.masks.classes import IGNORED, number_of
from scope_flwr.data.names import Lookup


@dataclass(frozen=True)
class Renumbering:
    task: str
    places: np.ndarray  # of each of the catalog's classes among the others, or −1
    classes: int

    @classmethod
    def of(cls, catalog: Catalog, classes: list[str]) -> "Renumbering":
        if catalog.task == SEGMENTATION:
            numbers = {number_of(name): place for place, name in enumerate(classes)}
            places = [numbers.get(number_of(name), -1) for name in catalog.classes]
        else:
            places = list(map(Lookup(classes), catalog.classes))
        return cls(catalog.task, np.array(places, np.int64), len(classes))

    def labels(self, samples: list[Sample]) -> np.ndarray:
        """For `Images`: each image's class, or its findings. Masks are apart, and give 0 or −1."""
        labels = np.array([sample.label for sample in samples], np.int64)
        if self.task == SEGMENTATION:
            return np.minimum(labels, 0)
        if self.task != MULTILABEL:
            return np.append(self.places, -1)[labels]  # −1 stays −1
        own = np.frombuffer(b"".join(sample.present for sample in samples), np.int8)
        found, kept = np.full((len(samples), self.classes), -1, np.int64), self.places >= 0
        found[:, self.places[kept]] = own.reshape(len(samples), len(self.places))[:, kept]
        return found

    @property
    def of_masks(self) -> np.ndarray:
        """A table for indexing with a mask."""
        table = np.full(256, IGNORED, np.uint8)
        table[: len(self.places)] = np.where(self.places >= 0, self.places, IGNORED)
        return table
