"""Classify new images with a run's model. It needs neither Ray nor the training data."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from scope_flwr.config import VIT, Settings
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.decode import decode_image, read_images
from scope_flwr.data.form import Form
from scope_flwr.data.intensity import Intensity
from scope_flwr.data.sources import list_images
from scope_flwr.data.survey import fit_intensity
from scope_flwr.errors import ScopeError
from scope_flwr.inference.answers import Answers, Decoded, staged
from scope_flwr.inference.classifier import Classifier
from scope_flwr.inference.thresholds import Threshold, decided, positive_class
from scope_flwr.models.backbone import Backbone, load_backbone
from scope_flwr.models.backbones.facts import Facts
from scope_flwr.models.backbones.normalisation import as_text
from scope_flwr.models.encoders import Start
from scope_flwr.runs import model_file
from scope_flwr.runs.folder import RunFolder
from scope_flwr.training.runtime import choose_runtime, place

PathLike = str | os.PathLike[str]
ImageLike = PathLike | bytes | Image.Image | np.ndarray

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image given in memory
    label: str
    confidence: float
    probabilities: dict[str, float]
    unfamiliar: bool | None = None  # None if the model cannot tell


class Predictor:
    """A trained model, as `scope_flwr.load` returns it. `classes` lists its class names."""

    def __init__(
        self,
        run_folder: PathLike,
        *,
        device: str = "auto",
        model: PathLike | None = None,
        adapt: bool = True,
        site: str | None = None,
        sensitivity: float | None = None,
        positive: str | None = None,
    ) -> None:
        folder = RunFolder(Path(run_folder).expanduser())
        path = _model_path((folder.site(site) if site else folder).path)
        trained, self._description = model_file.load_model(path)
        self.classes = self._description.classes
        settings = self._description.run_settings().replace(device=device)
        settings = settings if adapt else settings.without_adaptation()

        decision = self._description.decision or {}
        sensitivity = decision.get("sensitivity") if sensitivity is None else sensitivity
        positive = positive or decision.get("positive")
        self._positive, self._threshold = positive_class(self.classes, positive), None
        if sensitivity is not None:  # it was measured without the correction, which swaps answers
            self._threshold = Threshold.of(trained, self.classes, sensitivity, positive)
            trained = dataclasses.replace(trained, correction=None)
            settings = settings.replace(tta_correction=False)

        stated = self._description.backbone
        name = str(path.parent / stated["model"]) if "bundled" in stated else stated["model"]
        self._backbone_name = name if model is None else os.fspath(model)
        self._site = Classifier(trained, len(self.classes), settings, self._backbone(settings))

    def _backbone(self, settings: Settings) -> Backbone | Start:
        stated = self._description.backbone
        mean, std = (tuple(self._description.preprocessing[key]) for key in ("mean", "std"))
        if settings.network != VIT:  # all its weights are in the model file
            return Start(stated["fingerprint"], mean, std, stated.get("architecture", ""))
        facts = dataclasses.replace(Facts.of(settings), normalisation=as_text((mean, std)))
        backbone = load_backbone(self._backbone_name, settings.image_size, facts)
        if backbone.fingerprint != stated["fingerprint"]:
            raise ScopeError(
                f"The weights of {self._backbone_name} are not those that this model was trained "
                "on. Give the original weights with --model, or model= in Python."
            )
        runtime = choose_runtime(settings.device, settings.precision)
        return place(backbone, runtime)

    def predict(self, images: ImageLike | Iterable[ImageLike], **reading: Any) -> list[Prediction]:
        """Classify files, folders, Pillow images or arrays, in the order given.

        Test-time adaptation looks at the images together, so pass one site's images in one call.
        `reading` takes the settings that say what files mean, such as `path_column`.
        """
        names, decoded = self._decoded(images, Form.given(reading))
        if not names:
            return []
        answers = Answers(self._site, staged(decoded, self._site.settings, skip_bad=False))
        found = [prediction for _, prediction in self._predictions(answers, names)]
        for message in unfamiliar_warning(sum(bool(one.unfamiliar) for one in found), len(found)):
            log.warning("Warning: %s", message)
        return found

    def _decoded(
        self, images: ImageLike | Iterable[ImageLike], form: Form
    ) -> tuple[list[str | None], Decoded]:
        size, given = self._site.settings.image_size, Intensity.of(self._site.settings.window)
        names: list[str | None] = []
        parts: list[Decoded] = []
        for item in _as_list(images):
            if isinstance(item, str | os.PathLike):
                catalog, intensity = self._listed([Path(item)], form)
                names += [sample.name for sample in catalog.samples]
                parts.append(_read(catalog, size, intensity))
            else:
                names.append(None)
                parts.append(map(decode_image, [item], [size], [given]))
        return names, itertools.chain.from_iterable(parts)

    def _listed(self, paths: Sequence[PathLike], form: Form) -> tuple[Catalog, Intensity]:
        """The images, and the model's rule for their brightness."""
        catalog = list_images(list(map(Path, paths)), self.classes, form)
        fitted = fit_intensity(catalog.samples, self._site.settings.window)
        catalog.add(fitted.problems)
        return catalog, fitted.applied

    def _answers(self, catalog: Catalog, intensity: Intensity, skip_bad: bool) -> Answers:
        decoded = _read(catalog, self._site.settings.image_size, intensity)
        return Answers(self._site, staged(decoded, self._site.settings, skip_bad))

    def _predictions(
        self, answers: Answers, names: Sequence[str | None]
    ) -> Iterator[tuple[int, Prediction]]:
        """Each with its place among `names`. An unreadable image has none."""
        for part in answers:
            labels = decided(part.probabilities, self._threshold)
            for n, row in enumerate(part.rows.tolist()):
                by_class = dict(zip(self.classes, part.probabilities[n].tolist(), strict=True))
                label = self.classes[labels[n]]
                flag = None if part.unfamiliar is None else bool(part.unfamiliar[n])
                yield row, Prediction(names[row], label, by_class[label], by_class, flag)


def unfamiliar_warning(flagged: int, images: int) -> list[str]:
    if 2 * flagged <= images:
        return []
    return [
        f"{flagged:,} of the {images:,} images are unlike those that the model was trained on. Do "
        "not rely on these answers before you have checked them with labelled images."
    ]


def _read(catalog: Catalog, size: int, intensity: Intensity) -> Decoded:
    """A generator, to keep `catalog` alive: it holds an unpacked archive in the cache."""
    yield from read_images(catalog.samples, size, intensity)


def _as_list(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    if isinstance(images, np.ndarray):
        return list(images) if images.ndim == 4 else [images]
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    return list(images)


def _model_path(path: Path) -> Path:
    folder = RunFolder(path)
    if path.is_file() or folder.model.is_file():
        return (path if path.is_file() else folder.model).absolute()
    if cause := folder.error():
        raise ScopeError(f"The run in {path} failed, so it holds no model. {cause}")
    if folder.result_file.is_file():
        raise ScopeError(f"{folder.model} is gone. `scope-flwr resume {path}` rebuilds it.")
    raise ScopeError(f"{path} is not the folder of a finished run: it has no {folder.model.name}.")
