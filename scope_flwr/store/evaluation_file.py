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
    """The counts from which every score on one set of images follows. `on` says which images."""

    by_image: Any  # the task's counts
    by_group: Any = None  # if the images have groups
    unfamiliar: tuple[int, int] | None = None  # the flagged images, and the right ones among them
    on: str = ""
    unadapted: Any = None  # the counts by image with no adapting, if the others are adapted

    @classmethod
    def pooled(cls, parts: Sequence["Scored"]) -> "Scored":
        """Add up several sites' counts. At a site without groups, each image is a group."""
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
    """A model's scores over all the images, and site by site where sites gave them."""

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
        """The task's scores for some `counts`, such as `overall.by_image`."""
        return TASKS[self.task].scores_type(self.classes, counts, self.positive)

    @property
    def has_positive(self) -> bool:
        """Whether there are two classes, of which `positive` is the index of one."""
        return self.task == CLASSIFICATION and len(self.classes) == 2

    @property
    def new_sites(self) -> Scored | None:
        """The pooled counts of the sites that took no part in training, if any."""
        parts = [scored for scored in self.sites.values() if scored.on == NEW]
        return Scored.pooled(parts) if parts else None

    def as_json(self) -> dict[str, Any]:
        """The content of evaluation.json, with the figures and the counts behind them."""
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": self.model}
        content |= {"task": self.task, "classes": self.classes}
        content["positive_class"] = self.classes[self.positive] if self.has_positive else None
        content |= {"threshold": self.threshold, "warnings": self.warnings}
        content |= {"adaptation": self.adaptation} | self._figures(self.overall)
        if self.sites:
            content["new_sites"] = self._figures(new) if (new := self.new_sites) else None
            content["sites"] = {
                site: {"scored_on": scored.on} | self._figures(scored)
                for site, scored in self.sites.items()
            }
        return content

    @classmethod
    def read(cls, path: Path) -> "Evaluation":
        """Read an evaluation.json. A damaged one raises a ScopeError."""
        check_version(path, stored := read_mapping(path), FORMAT_VERSION)
        try:
            classes, name, task = stored["classes"], stored["positive_class"], stored["task"]
            sites = {
                site: _scored(scored, task) for site, scored in stored.get("sites", {}).items()
            }
            rest = (classes.index(name) if name else 1, stored["threshold"], sites)
            last = (stored["warnings"], task, stored.get("adaptation"))
            return cls(stored["model"], classes, _scored(stored, task), *rest, *last)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ScopeError(f"{path} is damaged: {error!r}. Evaluate again.") from None

    def _figures(self, part: Scored) -> dict[str, Any]:
        levels = {"by_image": part.by_image, "by_group": part.by_group, "unadapted": part.unadapted}
        figures = {name: level and self.scores(level).figures() for name, level in levels.items()}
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
        counts = {name: level and level.lists() for name, level in levels.items()}
        return figures | {"unfamiliar": flags, "counts": counts}


def evaluation_in(folder: RunFolder) -> Evaluation | None:
    """The evaluation in a run's folder, or None if it has none."""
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
