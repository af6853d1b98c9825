"""Answer for image files with a stored model. It needs neither Ray nor the training data."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from scope_flwr.adaptation.whole_site import adapted
from scope_flwr.algorithms.baseline import Comparison
from scope_flwr.config.extensions import ADAPTATIONS, BACKBONES, PARTS
from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.data import contrast
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.images.decode import attempt, map_sources, open_image
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.masks.classes import number_of
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.scans.views import decode_views, source_of
from scope_flwr.data.sources import list_images, open_catalog, unbounded_cache
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, as_paths
from scope_flwr.inference import heatmaps, mask_pictures, opening
from scope_flwr.inference.account import change_in_words, unfamiliar_warning
from scope_flwr.inference.answers import AnswerBatch, Answers, SiteImages, staged
from scope_flwr.inference.model import Model
from scope_flwr.inference.predictions import Findings, Outline, Prediction, confidences
from scope_flwr.inference.thresholds import Decision, decided, positive_class, threshold_of
from scope_flwr.store import model_file
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import Description
from scope_flwr.tasks.segmentation import mask_at
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import for_answers

ImageLike = PathLike | bytes | Image.Image | np.ndarray
RECENT_IMAGES = 100  # This many of a call are compared with a site's baseline.
NAMED_VIEWS = 3  # of a scan, in its prediction

log = logging.getLogger(__name__)


class Decoded(NamedTuple):
    """An image as the model sees it, with its own width and height and where it came from."""

    pixels: np.ndarray
    size: tuple[int, int]
    name: str | None
    source: Any
    views: tuple[str, ...] = ()  # Their names, if it is a scan.


class Answered(NamedTuple):
    """Some images' predictions, with the rows that `Predictor.change` compares."""

    predictions: list[Any]
    features: np.ndarray
    probabilities: np.ndarray


@dataclass(frozen=True, eq=False)
class Predictor:
    """A stored model, as `scope_flwr.load` returns it. It never changes, so threads can share it.

    Attributes:
        model: The model itself.
        description: The header of its file.
        backbone_name: The path or hub id from which its backbone was read.
        threshold: How probabilities become labels, if that is not by the likeliest class.
        positive: The number of the positive one of two classes.
        whole_site: Whether it adapts to the images of each call.
    """

    model: Model
    description: Description
    backbone_name: str
    threshold: Decision | None
    positive: int
    whole_site: bool = False

    @classmethod
    def open(
        cls,
        run_folder: PathLike,
        *,
        device: str = "auto",
        model: PathLike | None = None,
        adapt: bool = False,
        site: str | None = None,
        sensitivity: float | None = None,
        positive: str | None = None,
        fast: bool = False,
        code: PathLike | Iterable[PathLike] | None = None,
    ) -> "Predictor":
        """Open a run's or an export's model. `scope_flwr.load` explains the arguments."""
        folder = RunFolder(Path(run_folder).expanduser())
        path = opening.model_path((folder.site(site) if site else folder).path)
        trained, description = model_file.load_model(path)
        seams = [PARTS, BACKBONES, *[ADAPTATIONS] * adapt]
        settings = opening.with_code(description.run_settings(), seams, as_paths(code))
        settings = for_answers(settings.replace(device=device), fast)
        stated = description.backbone
        name = str(path.parent / stated["model"]) if "bundled" in stated else stated["model"]
        name = name if model is None else os.fspath(model)
        backbone = opening.backbone_of(description, settings, name)
        opened = Model(trained, description.classes, settings, backbone)
        return cls.of(opened, description, name, sensitivity, positive, adapt)

    @classmethod
    def of(
        cls,
        model: Model,
        description: Description,
        backbone_name: str,
        sensitivity: float | None = None,
        positive: str | None = None,
        whole_site: bool = False,
    ) -> "Predictor":
        """For a model in memory. Without `sensitivity` and `positive`, it has the description's."""
        decision = description.decision or {}
        sensitivity = decision.get("sensitivity") if sensitivity is None else sensitivity
        positive = positive or decision.get("positive")
        task, classes = model.settings.task, model.classes
        threshold = threshold_of(model.trained, task, classes, sensitivity, positive)
        if threshold:  # It was measured without the correction, which swaps answers.
            uncorrected = model.settings.replace(tta_correction=False)
            model = replace(model.with_parts(correction=None), settings=uncorrected)
        number = positive_class(classes, positive)
        return cls(model.check(), description, backbone_name, threshold, number, whole_site)

    @property
    def classes(self) -> list[str]:
        """The names of the classes or findings."""
        return self.model.classes

    @property
    def task(self) -> str:
        """One of "classification", "multilabel" and "segmentation"."""
        return self.model.settings.task

    @property
    def described_threshold(self) -> dict[str, Any] | None:
        """The threshold, as a card and evaluation.json give it."""
        return self.threshold.described(self.classes) if self.threshold else None

    @property
    def unsure_rule(self) -> dict[str, Any] | None:
        """The "accuracy" that a site has stated, and the confidence from which it is reached."""
        return ((self.description.local or {}).get("check") or {}).get("unsure")

    def predict(self, images: ImageLike | Iterable[ImageLike], **reading: Any) -> list[Any]:
        """Answer for files, folders, Pillow images, bytes or arrays, in the order given.

        Each image is answered alone, unless the model was loaded with `adapt=True`: then each call
        must be a whole site's images. An answer's `adapted` and `adaptation` say which, and why.
        `reading` takes the settings that say what files mean, such as `path_column`. An answer is
        a `Prediction`, or for the other tasks `Findings` or an `Outline`.
        """
        options, names, sizes = (
            ReadingOptions.given(reading),
            list[str | None](),
            list[tuple[int, int]](),
        )
        views: list[tuple[str, ...]] = []

        def pixels() -> Iterator[np.ndarray | ScopeError]:
            for image in itertools.chain(*(self._decoded(item, options) for item in items)):
                if isinstance(image, ScopeError):  # `staged` names them all, and raises.
                    yield image
                    continue
                names.append(image.name)
                sizes.append(image.size)
                views.append(image.views)
                yield image.pixels

        if not (items := _as_list(images, bool(self.model.settings.views))):
            return []
        answers = self._meeting(staged(pixels(), self.model.settings, skip_bad=False))
        answers = replace(answers, view_names=views)
        predictions = [one for _, one in self.predictions(answers, names, sizes)]
        warnings = unfamiliar_warning(sum(bool(one.unfamiliar) for one in predictions), len(names))
        if (change := self.change_in(answers)) and change.images_changed:
            warnings.append(change_in_words(change))
        for message in warnings:
            log.warning("Warning: %s", message)
        return predictions

    def decode(self, source: ImageLike, name: str | None = None) -> Decoded:
        """Read one image, such as an upload's bytes. Raise a ScopeError if it cannot be read."""
        rule = contrast.rule_for_call(self.model.settings, ReadingOptions())
        decoded = attempt(name or "The image", lambda: self._sized(source, name, rule))
        if isinstance(decoded, ScopeError):
            raise decoded
        return decoded

    def answers(self, images: Sequence[Decoded]) -> Answered:
        """Answer for decoded images, each alone. Nothing is written to disk."""
        rows, pixels = np.arange(len(images)), np.stack([image.pixels for image in images])
        answers = Answers.alone(self.model, Images(pixels, rows, rows))
        answers = replace(answers, view_names=[image.views for image in images])
        answers.site.keep(self.model, self.model.features(answers.images))
        names, sizes = [one.name for one in images], [one.size for one in images]
        batch = answers.all()
        predictions = [one for _, one in self._worded(batch, answers, names, sizes)]
        return Answered(predictions, answers.site.features(self.model), batch.probabilities)

    def heatmap(self, image: Decoded) -> Image.Image:
        """The image beside a map of where the model looked, or with its mask laid over it."""
        if image.views:
            (label,) = self.drawn_labels(self.answers([image]).probabilities)
            return heatmaps.of_scan(self.model, image.pixels, label)
        whole = open_image(
            image.source, contrast.rule_for_call(self.model.settings, ReadingOptions())
        )
        shown, answered = heatmaps.shrunk(whole), self.answers([image])
        if self.task == SEGMENTATION:
            return mask_pictures.overlay(shown, self._mask(answered.probabilities[0], shown.size))
        labels = self.drawn_labels(answered.probabilities)
        return heatmaps.drawn(shown, heatmaps.relevance(self.model, image.pixels[None], labels)[0])

    def drawn_labels(self, probabilities: np.ndarray) -> np.ndarray:
        """The class that each image's heatmap explains: its label, or its likeliest finding."""
        return decided(probabilities, None if self.task == MULTILABEL else self.threshold)

    def change(self, features: np.ndarray, probabilities: np.ndarray | None) -> Comparison | None:
        """Compare recent images with the site's baseline. None if the model has none."""
        baseline = self.model.trained.baseline
        with_mix = probabilities if self.task == CLASSIFICATION else None
        return baseline.compared(features, with_mix) if baseline else None

    def change_in(self, answers: Answers) -> Comparison | None:
        """The same for a call. Its images are ordered by a hash, so the first are a fair sample."""
        if not self.model.trained.baseline:
            return None
        features = answers.site.features(answers.model)[:RECENT_IMAGES]
        has_mix = self.task == CLASSIFICATION
        return self.change(features, answers.model.probabilities(features) if has_mix else None)

    def listed(
        self, paths: Sequence[PathLike], options: ReadingOptions, to_score: bool = False
    ) -> tuple[Catalog, Intensity]:
        """List the images in `paths`, and give the model's rule for their brightness.

        Findings and masks are read only `to_score` the model.
        """
        rule = contrast.rule_for_call(self.model.settings, options)
        options = replace(options, task=self.task, views=rule.views)
        if not to_score or self.task == CLASSIFICATION:
            catalog = list_images(list(map(Path, paths)), self.classes, options)
        elif len(paths) != 1:
            raise ScopeError(f"A model of task={self.task} is scored on one folder or table.")
        else:
            source = str(Path(paths[0]).expanduser().absolute())
            catalog = open_catalog(source, unbounded_cache(), options)
        is_site = to_score or self.whole_site
        return catalog, contrast.checked_rule(catalog, self.model.settings, options, is_site)

    def answers_for(self, catalog: Catalog, intensity: Intensity, skip_bad: bool) -> Answers:
        """Decode the `listed` images, and adapt to them if they are a whole site's."""
        views: list[tuple[str, ...]] = []

        def pixels() -> Iterator[np.ndarray | ScopeError]:
            for one in self._of_files(catalog, intensity):
                views.append(() if isinstance(one, ScopeError) else one.views)
                yield one if isinstance(one, ScopeError) else one.pixels

        answers = self._meeting(staged(pixels(), self.model.settings, skip_bad))
        return replace(answers, view_names=views)

    def predictions(
        self, answers: Answers, names: Sequence[str | None], sizes: Sequence[tuple[int, int]] = ()
    ) -> Iterator[tuple[int, Any]]:
        """Yield each prediction with its place among `names`. An unreadable image has none."""
        for batch in answers:
            yield from self._worded(batch, answers, names, sizes)

    def _meeting(self, images: Images) -> Answers:
        if self.whole_site:
            return adapted(self.model, SiteImages(images))
        return Answers.alone(self.model, images)

    def _worded(
        self,
        batch: AnswerBatch,
        answers: Answers,
        names: Sequence[str | None],
        sizes: Sequence[tuple[int, int]],
    ) -> Iterator[tuple[int, Any]]:
        rule, account = self.unsure_rule, answers.account
        weightiest = self._weightiest(batch, answers)
        for n, row in enumerate(batch.rows.tolist()):
            flag = None if batch.unfamiliar is None else bool(batch.unfamiliar[n])
            remarks, shares = (flag, account.adapted, account.reason), batch.probabilities[n]
            if self.task == SEGMENTATION:
                yield row, Outline(names[row], self._mask(shares, sizes[row]), *remarks)
                continue
            by_class = dict(zip(self.classes, shares.tolist(), strict=True))
            named = decided(shares[None], self.threshold)
            confidence, unsure = float(confidences(shares[None], named)[0]), None
            if rule:
                least = rule["from_confidence"]
                unsure = least is None or confidence < least or bool(flag)
            more = (unsure, weightiest[n])
            if self.task == CLASSIFICATION:
                label = self.classes[named[0]]
                yield row, Prediction(names[row], label, confidence, by_class, *remarks, *more)
            else:
                labels = list(itertools.compress(self.classes, named[0]))
                yield row, Findings(names[row], labels, by_class, *remarks, *more)

    def _weightiest(self, batch: AnswerBatch, answers: Answers) -> Sequence[list[str] | None]:
        """Name the views that weighed most in each answer for a scan."""
        if not (answers.view_names and self.model.settings.views):
            return [None] * len(batch.rows)
        scans = replace(answers.images, rows=batch.rows, labels=batch.rows)
        ranked = answers.model.ranked_views(scans, self.drawn_labels(batch.probabilities))
        return [
            list(dict.fromkeys(answers.view_names[row][place] for place in places))[:NAMED_VIEWS]
            for row, places in zip(batch.rows, ranked, strict=True)
        ]

    def _mask(self, probabilities: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        numbers = np.array(list(map(number_of, self.classes)), np.uint8)
        return numbers[mask_at(probabilities, size)]

    def _sized(self, source: Any, name: str | None, intensity: Intensity) -> Decoded:
        pixels, views, size = decode_views(source, self.model.settings.image_size, intensity)
        return Decoded(pixels, size, name, source, views)

    def _of_files(self, catalog: Catalog, intensity: Intensity) -> Iterator[Decoded | ScopeError]:
        # As a generator it keeps the catalog alive, and with it any archive that was unpacked.
        yield from map_sources(
            catalog.samples,
            lambda sample, one: self._sized(source_of(sample, one), sample.name, intensity),
        )

    def _decoded(self, item: ImageLike, options: ReadingOptions) -> Iterator[Decoded | ScopeError]:
        if not isinstance(item, str | os.PathLike):
            rule = contrast.rule_for_call(self.model.settings, options)
            yield attempt("The image", lambda: self._sized(item, None, rule))
            return
        catalog, intensity = self.listed([Path(item)], options)
        for problem in catalog.problems:
            if problem.kind == contrast.KIND:
                log.warning("Warning: %s", problem.message)
        yield from self._of_files(catalog, intensity)


def _as_list(images: ImageLike | Iterable[ImageLike], are_scans: bool) -> list[ImageLike]:
    if isinstance(images, np.ndarray):  # For a model of scans, frames in colour are one clip.
        is_clip = are_scans and images.ndim == 4 and images.shape[3] in (1, 3, 4)
        return list(images) if images.ndim >= 4 and not is_clip else [images]
    if isinstance(images, str | os.PathLike | bytes | Image.Image):
        return [images]
    return list(images)
