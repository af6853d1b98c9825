"""model.safetensors: all that prediction needs, apart from the backbone's weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr import migrations, wire
from scope_flwr.algorithms import Arrays
from scope_flwr.algorithms.baseline import Baseline
from scope_flwr.algorithms.centring import Centre
from scope_flwr.algorithms.correction import Correction
from scope_flwr.algorithms.familiarity import Familiarity
from scope_flwr.algorithms.layout import HEAD_BIAS, HEAD_WEIGHT
from scope_flwr.config import PLACES, Settings, stored_settings
from scope_flwr.config.extensions import SEAMS
from scope_flwr.config.groups.run import FROM_TIMM
from scope_flwr.config.method import Traits
from scope_flwr.metrics.calibration import Calibration
from scope_flwr.store import recounting, tensor_file

FORMAT_VERSION = 3
FILE_NAME = "model.safetensors"
BACKBONE_FOLDER = "backbone"  # in an export
_PARTS = {
    "correction": Correction,
    "centre": Centre,
    "calibration": Calibration,
    "familiarity": Familiarity,
    "baseline": Baseline,
}


@dataclass(frozen=True)
class Source:
    """One site's entry in the library: its aligned adapters and its moments."""

    name: str
    count: int
    adapters: Arrays
    moments: Arrays


@dataclass(frozen=True)
class TrainedModel:
    """A model's arrays by name, each source site's adapters, and what was fitted beside them."""

    shared: Arrays
    library: list[Source]
    correction: Correction | None = None  # of a model that was adapted to one site and frozen
    centre: Centre | None = None  # with site centring
    calibration: Calibration | None = None
    familiarity: Familiarity | None = None
    baseline: Baseline | None = None  # What the images of the site that it was adapted to are like.

    @property
    def familiar_with(self) -> Familiarity | None:
        """The images that it takes as usual: its own site's, or else the sources'."""
        return self.baseline.familiarity if self.baseline else self.familiarity

    def sections(self) -> dict[str, Arrays]:
        """All but the library."""
        found = {name: vars(part) for name in _PARTS if (part := getattr(self, name))}
        held = {
            name: {k: v for k, v in own.items() if v is not None} for name, own in found.items()
        }
        return {"shared": self.shared, **held}

    @classmethod
    def of(cls, sections: dict[str, Arrays], library: list[Source]) -> "TrainedModel":
        """The reverse of `sections`."""
        parts = {name: kind(**sections[name]) for name, kind in _PARTS.items() if name in sections}
        return cls(sections.get("shared", {}), library, **parts)

    def shifted(self, shift: np.ndarray) -> "TrainedModel":
        """Its head takes `shift` from the features first."""
        bias = self.shared[HEAD_BIAS] - self.shared[HEAD_WEIGHT] @ shift.astype(np.float32)
        return replace(self, shared=self.shared | {HEAD_BIAS: bias})

    def assessed(self, sums: Mapping[str, Arrays]) -> "TrainedModel":
        """From the "calibration" and "familiar" sums of one site, or of all."""
        calibration = Calibration.of(sums["calibration"]) if "calibration" in sums else None
        familiarity = Familiarity.of(sums["familiar"]) if "familiar" in sums else None
        return replace(self, calibration=calibration, familiarity=familiarity)

    def centred(self, parts: Sequence[Arrays], sites: int) -> "TrainedModel":
        """From the sites' `centred_sums`. Unadapted, it then takes a site for an average one."""
        centre, shift = Centre.of(parts, sites)
        return replace(self.shifted(shift), centre=centre)


@dataclass(frozen=True)
class Description:
    """A model file's header: what its outputs mean, and how it was made."""

    classes: list[str]
    settings: dict[str, Any]
    preprocessing: dict[str, Any]
    backbone: dict[str, str]  # "model" and "fingerprint"; "bundled" if it lies beside this file
    method: dict[str, Any] | None  # its traits, which version 1 lacks
    privacy: dict[str, Any] | None = None  # as in result.json
    decision: dict[str, Any] | None = None  # an export's own "sensitivity" and "positive"
    # The runs that its weights descend from, as `privacy.lineage` has them. Version 3 added it.
    lineage: list[dict[str, Any]] | None = None

    # Of a site's own model: its "version", when it was "made", and what its labels showed.
    local: dict[str, Any] | None = None

    def run_settings(self) -> Settings:
        """The settings of the run that trained it, in today's terms."""
        return stored_settings(self.settings, Traits.of(self.method) if self.method else None)


def describe_model(settings: Settings, classes: list[str], backbone: Any) -> Description:
    """The description of a run's model. It names no path of this machine but the backbone's."""
    from scope_flwr.data.images.decode import DECODE_RULES
    from scope_flwr.data.options import KEYS as FORM_KEYS

    # A model is handed on, so it leaves out where its data and its run were kept.
    places = (*PLACES, *(key for key in FORM_KEYS if key != "task"), "sites", "late_sites")
    of_code = ("method", "recipe_of", *(seam.key for seam in SEAMS))
    names = {key: Path(name).name for key in of_code if (name := getattr(settings, key))}
    return Description(
        classes=classes,
        settings={k: v for k, v in settings.as_dict().items() if k not in places} | names,
        preprocessing={
            "image_size": settings.image_size,
            "mean": backbone.mean,
            "std": backbone.std,
            "decoding": DECODE_RULES | {"window": settings.window},
        },
        backbone={"model": settings.model, "fingerprint": backbone.fingerprint}
        | ({"architecture": backbone.architecture} if settings.network in FROM_TIMM else {}),
        method=settings.traits.as_dict(),
    )


def save_model(path: Path, model: TrainedModel, description: Description) -> None:
    """Write the file whole or not at all."""
    sections = model.sections()
    for index, source in enumerate(model.library):
        sections |= {f"library/{index}": source.adapters, f"moments/{index}": source.moments}
    sites = [{"name": source.name, "count": source.count} for source in model.library]
    header = vars(description) | {"library": sites}
    tensor_file.write(path, "model", FORMAT_VERSION, wire.flatten(sections), header)


def load_model(path: Path) -> tuple[TrainedModel, Description]:
    """Read a model of this release or of an earlier one."""
    arrays, header = tensor_file.read(path, "model", FORMAT_VERSION)
    sections, header = wire.unflatten(arrays), migrations.model_header(header)
    library = [
        Source(
            site["name"],
            site["count"],
            sections.get(f"library/{index}", {}),
            sections[f"moments/{index}"],
        )
        for index, site in enumerate(header["library"])
    ]
    description = Description(
        header["classes"],
        header["settings"],
        header["preprocessing"],
        header["backbone"],
        method=header.get("method"),
        privacy=recounting.restated(header.get("privacy"), header["settings"]["comm"]),
        decision=header.get("decision"),
        lineage=header.get("lineage"),
        local=header.get("local"),
    )
    return TrainedModel.of(sections, library), description
