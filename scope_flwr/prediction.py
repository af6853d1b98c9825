"""Classify new images with a run's model. It needs neither Ray nor the training data."""

import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from scope_flwr.config import VIT, Settings
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.decode import decode_image, read_images
from scope_flwr.data.sources import list_images
from scope_flwr.errors import ScopeError
from scope_flwr.inference.classifier import Classifier
from scope_flwr.models.backbone import Backbone, load_backbone
from scope_flwr.models.backbones.facts import Facts
from scope_flwr.models.backbones.normalisation import as_text
from scope_flwr.models.encoders import Start
from scope_flwr.runs import model_file
from scope_flwr.runs.folder import RunFolder
from scope_flwr.training.batches import Images
from scope_flwr.training.runtime import choose_runtime, place

PathLike = str | os.PathLike[str]
ImageLike = PathLike | bytes | Image.Image | np.ndarray
Decoded = Iterable[np.ndarray | ScopeError]


@dataclasses.dataclass(frozen=True)
class Prediction:
    path: str | None  # None for an image given in memory
    label: str
    confidence: float
    probabilities: dict[str, float]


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
    ) -> None:
        folder = RunFolder(Path(run_folder).expanduser())
        path = _model_path((folder.site(site) if site else folder).path)
        trained, self._description = model_file.load_model(path)
        self.classes = self._description.classes
        settings = self._description.run_settings().replace(device=device)
        settings = settings if adapt else settings.without_adaptation()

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

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Prediction]:
        """Classify files, folders, Pillow images or arrays, in the order given.

        Test-time adaptation looks at the images together, so pass one site's images in one call.
        """
        size = self._site.settings.image_size
        names: list[str | None] = []
        parts: list[Decoded] = []
        for item in _as_list(images):
            if isinstance(item, str | os.PathLike):
                catalog = list_images([Path(item)], self.classes)
                names += [sample.name for sample in catalog.samples]
                parts.append(_read(catalog, size))
            else:
                names.append(None)
                parts.append(map(decode_image, [item], [size]))
        decoded = (pixels for part in parts for pixels in part)
        return [found for found in self._predict(names, decoded, skip_bad=False) if found]

    def _predict_catalog(self, catalog: Catalog, skip_bad: bool) -> list[Prediction | None]:
        """One entry a sample: None for an unreadable image, if those are skipped."""
        decoded = _read(catalog, self._site.settings.image_size)
        return self._predict([sample.name for sample in catalog.samples], decoded, skip_bad)

    def _predict(
        self, names: Sequence[str | None], decoded: Decoded, skip_bad: bool
    ) -> list[Prediction | None]:
        predictions: list[Prediction | None] = [None] * len(names)
        if not names:
            return predictions
        with staged(decoded, self._site.settings, skip_bad) as images:
            probabilities = self._site.classify(images).probabilities
        for row, values in zip(images.rows, probabilities.tolist(), strict=True):
            by_class = dict(zip(self.classes, values, strict=True))
            label = max(by_class, key=by_class.__getitem__)
            predictions[row] = Prediction(names[row], label, by_class[label], by_class)
        return predictions


@contextmanager
def staged(decoded: Decoded, settings: Settings, skip_bad: bool) -> Iterator[Images]:
    """Hold the images in a temporary file, ordered by a hash of their pixels.

    Files often come sorted by class, and a batch of one class would leak it to L-TTA.
    """
    shape = (settings.image_size, settings.image_size, 3)
    keys, problems = {}, []
    with tempfile.TemporaryFile() as file:
        for row, image in enumerate(decoded):
            if isinstance(image, ScopeError):
                problems.append(str(image))
                image = np.zeros(shape, np.uint8)
            else:
                keys[row] = hashlib.sha256(str(settings.seed).encode() + image.tobytes()).digest()
            file.write(image.tobytes())
        if not keys or (problems and not skip_bad):
            heading = f"{len(problems)} of the {len(problems) + len(keys)} images cannot be read:"
            raise ScopeError("\n".join([heading, *problems]))
        file.flush()
        pixels = np.memmap(file, np.uint8, "r").reshape(-1, *shape)
        rows = np.array(sorted(keys, key=keys.__getitem__))
        yield Images(pixels, rows, np.full(len(rows), -1))


def _read(catalog: Catalog, size: int) -> Decoded:
    """A generator, to keep `catalog` alive: it holds an unpacked archive in the cache."""
    yield from read_images(catalog.samples, size)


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
