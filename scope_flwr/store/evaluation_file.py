"""evaluation.json: a model's scores on labelled images, here or at a deployment's sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.errors import ScopeError
from scope_flwr.files import check_version, read_mapping
from scope_flwr.store.folder import RunFolder
from scope_flwr.tasks import TASKS

FORMAT_VERSION = 2
FILE_NAME = "evaluation.json"
# What a site was scored on.
NEW, UNUSED, VALIDATION = (
    "a new site's images",
    "images that it did not use",
    "its validation images",
)
UNUSED_AND_VALIDATION = "unused and validation images"  # of sites whose counts are added up


@dataclass(frozen=True)
class Scored:
    """One set of images."""

    by_image: Any  # the task's counts
    by_group: Any = None  # if the images have groups
    unfamiliar: tuple[int, int] | None = None  # the flagged images, and the right ones among them
    on: str = ""
    unadapted: Any = None  # the counts by image with no adapting, if the others are adapted

    @classmethod
    def pooled(cls, parts: Sequence["Scored"]) -> "Scored":
        """At a site without groups, each image is its own."""
        total = type(parts[0].by_image).total
        by_group = [part.by_group or part.by_image for part in parts]
        unadapted = [part.unadapted or part.by_image for part in parts]
        flagged = [part.unfamiliar for part in parts if part.unfamiliar]
        return cls(
            total([part.by_image for part in parts]),
            total(by_group) if any(part.by_group for part in parts) else None,
            tuple(np.sum(flagged, axis=0).tolist()) if flagged else None,
            unadapted=total(unadapted) if any(part.unadapted for part in parts) else None,
        )


@dataclass(frozen=True)
class Evaluation:
    model: str  # its folder's name
    classes: list[str]
    overall: Scored
    positive: int = 1
    threshold: dict[str, Any] | None = None
    # Sites whose counts came as one secure sum have one entry, under a name such as "a+b+c".
    sites: dict[str, Scored] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    task: str = CLASSIFICATION
    adaptation: dict[str, Any] | None = None  # "adapted", "parts" and "reason"

    @property
    def site_names(self) -> list[str]:
        """Every site that was scored, alone or in a sum."""
        return [site for entry in self.sites for site in entry.split("+")]

    def scores(self, counts: Any) -> Any:
        return TASKS[self.task].scores_type(self.classes, counts, self.positive)

    @property
    def has_positive(self) -> bool:
        return self.task == CLASSIFICATION and len(self.classes) == 2

    @property
    def new_sites(self) -> Scored | None:
        parts = [own for own in self.sites.values() if own.on == NEW]
        return Scored.pooled(parts) if parts else None

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": self.model}
        found |= {"task": self.task, "classes": self.classes}
        found["positive_class"] = self.classes[self.positive] if self.has_positive else None
        found |= {"threshold": self.threshold, "warnings": self.warnings}
        found |= {"adaptation": self.adaptation} | self._figures(self.overall)
        if self.sites:
            found["new_sites"] = self._figures(new) if (new := self.new_sites) else None
            found["sites"] = {
                site: {"scored_on": own.on} | self._figures(own) for site, own in self.sites.items()
            }
        return found

    @classmethod
    def read(cls, path: Path) -> "Evaluation":
        check_version(path, stored := read_mapping(path), FORMAT_VERSION)
        try:
            classes, name, task = stored["classes"], stored["positive_class"], stored["task"]
            sites = {site: _scored(own, task) for site, own in stored.get("sites", {}).items()}
            rest = (classes.index(name) if name else 1, stored["threshold"], sites)
            last = (stored["warnings"], task, stored.get("adaptation"))
            return cls(stored["model"], classes, _scored(stored, task), *rest, *last)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ScopeError(f"{path} is damaged: {error!r}. Evaluate again.") from None

    def _figures(self, part: Scored) -> dict[str, Any]:
        levels = {"by_image": part.by_image, "by_group": part.by_group, "unadapted": part.unadapted}
        found = {name: own and self.scores(own).figures() for name, own in levels.items()}
        flags: dict[str, Any] | None = None
        if part.unfamiliar:
            flagged, right = part.unfamiliar
            flags = {"count": flagged, "share": flagged / part.by_image.size}
            if self.task == CLASSIFICATION:
                rest, hits = part.by_image.size - flagged, self.scores(part.by_image).accuracy.hits
                flags |= {
                    "right": right,
                    "accuracy_of_the_rest": (hits - right) / rest if rest else None,
                }
        counts = {name: own and own.lists() for name, own in levels.items()}
        return found | {"unfamiliar": flags, "counts": counts}


def evaluation_in(folder: RunFolder) -> Evaluation | None:
    path = folder.path / FILE_NAME
    return Evaluation.read(path) if path.is_file() else None


def _scored(stored: dict[str, Any], task: str) -> Scored:
    counts, flags = stored["counts"], stored["unfamiliar"]
    return Scored(
        TASKS[task].counts_type.from_arrays(counts["by_image"]),
        counts["by_group"] and TASKS[task].counts_type.from_arrays(counts["by_group"]),
        flags and (flags["count"], flags.get("right", 0)),
        stored.get("scored_on", ""),
        counts.get("unadapted") and TASKS[task].counts_type.from_arrays(counts["unadapted"]),
    )
