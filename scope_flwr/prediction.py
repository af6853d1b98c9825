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
from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.images import contrast
from scope_flwr.data.images.decode import attempt, map_sources, open_image, read_images, resized
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.masks.classes import number_of
from scope_flwr.data.options import Form
from scope_flwr.data.sources import list_images, open_catalog, unbounded_cache
from scope_flwr.errors import ScopeError
from scope_flwr.inference.answers import Answers, Decoded, staged
from scope_flwr.inference.classifier import Classifier
from scope_flwr.inference.thresholds import decided, positive_class, threshold_of
from scope_flwr.models.backbone import Backbone, load_backbone
from scope_flwr.models.backbones.facts import Facts
from scope_flwr.models.backbones.normalisation import as_text
from scope_flwr.models.encoders import Start
from scope_flwr.store import model_file
from scope_flwr.store.folder import RunFolder
from scope_flwr.tasks.segmentation import mask_at
from scope_flwr.training.runtime import choose_runtime, for_answers, place

PathLike = str | os.PathLike[str]
ImageLike = PathLike | bytes | Image.Image | np.ndarray
Sized = tuple[np.ndarray, tuple[int, int]]  # resized pixels, and the image's own size

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image given in memory
    label: str
    confidence: float
    probabilities: dict[str, float]
    unfamiliar: bool | None = None  # None if the model cannot tell
    adapted: bool = False  # to the other images of its call
    adaptation: str = ""  # why, or why not


@dataclasses.dataclass(frozen=True)
class Findings:
    """A prediction of task=multilabel."""

    path: str | None
    labels: list[str]  # those that reach their thresholds
    probabilities: dict[str, float]
    unfamiliar: bool | None
    adapted: bool = False
    adaptation: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    """A prediction of task=segmentation."""

    path: str | None
    mask: np.ndarray  # the classes' numbers, at the image's own size
    unfamiliar: bool | None
    adapted: bool = False
    adaptation: str = ""


class Predictor:
    """A trained model, as `scope_flwr.load` returns it. `classes` lists its class names."""

    def __init__(
        self,
        run_folder: PathLike,
        *,
        device: str = "auto",
        model: PathLike | None = None,
        adapt: bool = False,
        site: str | None = None,
        sensitivity: float | None = None,
        positive: str | None = None,
        fast: bool = False,
    ) -> None:
        folder = RunFolder(Path(run_folder).expanduser())
        path = _model_path((folder.site(site) if site else folder).path)
        trained, self._description = model_file.load_model(path)
        self.classes = self._description.classes
        settings = self._description.run_settings().replace(device=device)
        settings = for_answers(settings, fast)

        decision = self._description.decision or {}
        sensitivity = decision.get("sensitivity") if sensitivity is None else sensitivity
        positive = positive or decision.get("positive")
        self.task = settings.task
        self._threshold = threshold_of(trained, self.task, self.classes, sensitivity, positive)
        self._positive = positive_class(self.classes, positive)
        self._described_threshold = (
            self._threshold.described(self.classes) if self._threshold else None
        )
        if self._threshold:  # it was measured without the correction, which swaps answers
            trained = dataclasses.replace(trained, correction=None)
            settings = settings.replace(tta_correction=False)

        stated = self._description.backbone
        name = str(path.parent / stated["model"]) if "bundled" in stated else stated["model"]
        self._backbone_name = name if model is None else os.fspath(model)
        backbone = self._backbone(settings)
        self._site = Classifier(trained, len(self.classes), settings, backbone, whole_site=adapt)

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

    def predict(self, images: ImageLike | Iterable[ImageLike], **reading: Any) -> list[Any]:
        """Classify files, folders, Pillow images or arrays, in the order given.

        Each image is answered alone, unless the model was loaded with `adapt=True`: then each call
        must be a whole site's images. An answer's `adapted` and `adaptation` say which, and why.
        `reading` takes the settings that say what files mean, such as `path_column`. An answer is
        a `Prediction`, or for the other tasks `Findings` or an `Outline`.
        """
        names, decoded = self._decoded(images, Form.given(reading))
        if not names:
            return []
        sizes: list[tuple[int, int]] = []

        def pixels() -> Decoded:
            for own in decoded:
                sizes.append((0, 0) if isinstance(own, ScopeError) else own[1])
                yield own if isinstance(own, ScopeError) else own[0]

        answers = Answers(self._site, staged(pixels(), self._site.settings, skip_bad=False))
        found = [prediction for _, prediction in self._predictions(answers, names, sizes)]
        for message in unfamiliar_warning(sum(bool(one.unfamiliar) for one in found), len(found)):
            log.warning("Warning: %s", message)
        return found

    def _decoded(
        self, images: ImageLike | Iterable[ImageLike], form: Form
    ) -> tuple[list[str | None], Iterator[Sized | ScopeError]]:
        size = self._site.settings.image_size
        given = contrast.rule_for_call(self._site.settings, form)

        def sized(source: Any, intensity: Intensity) -> Sized:
            return resized(image := open_image(source, intensity), size), image.size

        def of_files(catalog: Catalog, intensity: Intensity) -> Iterator[Sized | ScopeError]:
            yield from map_sources(catalog.samples, lambda _, source: sized(source, intensity))

        def in_memory(image: Any) -> Iterator[Sized]:
            if isinstance(found := attempt("The image", lambda: sized(image, given)), ScopeError):
                raise found
            yield found

        names: list[str | None] = []
        parts: list[Iterator[Sized | ScopeError]] = []
        for item in _as_list(images):
            if isinstance(item, str | os.PathLike):
                catalog, intensity = self._listed([Path(item)], form)
                for problem in catalog.problems:
                    if problem.kind == contrast.KIND:
                        log.warning("Warning: %s", problem.message)
                names += [sample.name for sample in catalog.samples]
                parts.append(of_files(catalog, intensity))
            else:
                names.append(None)
                parts.append(in_memory(item))
        return names, itertools.chain.from_iterable(parts)

    def _listed(
        self, paths: Sequence[PathLike], form: Form, to_score: bool = False
    ) -> tuple[Catalog, Intensity]:
        """The images, and the model's rule for their brightness."""
        form = dataclasses.replace(form, task=self.task)
        if not to_score or self.task == CLASSIFICATION:
            catalog = list_images(list(map(Path, paths)), self.classes, form)
        elif len(paths) != 1:
            raise ScopeError(f"A model of task={self.task} is scored on one folder or table.")
        else:
            catalog = open_catalog(
                str(Path(paths[0]).expanduser().absolute()), unbounded_cache(), form
            )
        is_site = to_score or self._site.whole_site
        return catalog, contrast.checked_rule(catalog, self._site.settings, form, is_site)

    def _answers(self, catalog: Catalog, intensity: Intensity, skip_bad: bool) -> Answers:
        decoded = read_images(catalog.samples, self._site.settings.image_size, intensity)
        return Answers(self._site, staged(decoded, self._site.settings, skip_bad))

    def _predictions(
        self, answers: Answers, names: Sequence[str | None], sizes: Sequence[tuple[int, int]] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Each with its place among `names`. An unreadable image has none."""
        account = answers.account
        for part in answers:
            for n, row in enumerate(part.rows.tolist()):
                flag = None if part.unfamiliar is None else bool(part.unfamiliar[n])
                remarks = (flag, account.adapted, account.reason)
                if self.task == SEGMENTATION:
                    numbers = np.array(list(map(number_of, self.classes)), np.uint8)
                    mask = numbers[mask_at(part.probabilities[n], sizes[row])]
                    yield row, Outline(names[row], mask, *remarks)
                    continue
                by_class = dict(zip(self.classes, part.probabilities[n].tolist(), strict=True))
                said = decided(part.probabilities[n : n + 1], self._threshold)[0]
                if self.task == CLASSIFICATION:
                    label = self.classes[said]
                    yield row, Prediction(names[row], label, by_class[label], by_class, *remarks)
                else:
                    labels = list(itertools.compress(self.classes, said))
                    yield row, Findings(names[row], labels, by_class, *remarks)


def unfamiliar_warning(flagged: int, images: int) -> list[str]:
    if 2 * flagged <= images:
        return []
    return [
        f"{flagged:,} of the {images:,} images are unlike those that the model was trained on. Do "
        "not rely on these answers before you have checked them with labelled images."
    ]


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
