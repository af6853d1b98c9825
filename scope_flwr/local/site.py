"""A site's folder: its current model, the labels so far, and every earlier model."""

import hashlib
import io
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from scope_flwr import exporting
from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data import contrast
from scope_flwr.data.images.decode import map_sources, open_image
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.names import absolute
from scope_flwr.data.options import DEFAULT_OPTIONS, ReadingOptions
from scope_flwr.data.scans.views import read_samples, side_by_side
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike, read_mapping, write_json
from scope_flwr.inference import onnx_graph
from scope_flwr.inference.thresholds import decided
from scope_flwr.local import joining, labels, learning, making, pool
from scope_flwr.local.labels import CANT_TELL as CANT_TELL
from scope_flwr.local.labels import Sheet
from scope_flwr.local.pool import CHECK, Pool, PoolImage
from scope_flwr.prediction import Predictor
from scope_flwr.report.card_scores import CardScores
from scope_flwr.store import model_file

LONGEST_SIDE = 2048  # Of a picture for labelling.
LONGEST_LABEL = 500
_MEANT = "new_classes.json"  # The new classes that the user has vouched for.


class ImageToLabel(NamedTuple):
    """An image to label. `purpose` is teach, more, check or given, and `label` may be empty."""

    id: int
    path: str
    purpose: str
    label: str


class Version(NamedTuple):
    """One of a site's models, with the numbers of labels that taught it and that checked it."""

    number: int
    made: str
    taught: int
    checked: int
    is_current: bool


class LocalSite:
    """The folder that `scope_flwr.adapt` writes. It serves wherever a path is taken.

    All its state is in the folder, so the command, the page and a spreadsheet can take turns.
    `device`, `model` and `code` are as in `scope_flwr.load`.
    """

    def __init__(
        self,
        folder: PathLike,
        device: str = "auto",
        model: PathLike | None = None,
        code: PathLike | Iterable[PathLike] | None = None,
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        if not self.is_site(self.folder):
            raise ScopeError(f"{folder} is no site's model. `scope-flwr adapt` makes one.")
        self._read: dict[Path, tuple[Any, Any]] = {}
        self._locks = {"labels": threading.RLock(), "model": threading.RLock()}
        self._opened = Predictor.open(self.folder, device=device, model=model, code=code)

    def __fspath__(self) -> str:
        return str(self.folder)

    @staticmethod
    def is_site(folder: PathLike) -> bool:
        """Whether `scope_flwr.adapt` wrote the folder."""
        return Path(folder, pool.FILE_NAME).expanduser().is_file()

    @property
    def model(self) -> Predictor:
        """The current model."""
        return self._model_in(self.folder / model_file.FILE_NAME)

    @property
    def pool(self) -> Pool:
        """The images that the model was adapted to."""
        return self._cached(self.folder / pool.FILE_NAME, lambda: Pool.load(self.folder))

    def find_images(
        self, paths: Sequence[PathLike], options: ReadingOptions = DEFAULT_OPTIONS
    ) -> None:
        """Recognise the site's images in `paths` by their pixels, and show them from there.

        They keep their names in to_label.csv. Raise if most of them are not there.
        """
        catalog, intensity = self.model.listed(paths, options)
        if self.pool.images[0].path in {str(absolute(one.path)) for one in catalog.samples}:
            return
        read, moved = self.model.answers_for(catalog, intensity, skip_bad=True).images, {}
        for place, row in enumerate(read.rows):
            image = PoolImage.of(catalog.samples[row], read.read(np.array([place])))
            moved[image.digest] = image
        with self._turn("labels"):
            earlier = self.pool.images
            if 2 * sum(one.digest in moved for one in earlier) <= len(earlier):
                raise ScopeError(
                    f"{self.folder} was adapted to other images. To adapt to these, start from the "
                    "model that you received, and name a new folder. --labels can bring the old "
                    "labels along."
                )
            now = [moved.get(i.digest, i)._replace(name=i.name, group=i.group) for i in earlier]
            replace(self.pool, images=now).save(self.folder)

    # Labels.

    def entries(self) -> list[ImageToLabel]:
        """The images to label, in the order in which to label them."""
        sheet, images = self._sheet, self.pool.images
        return [
            ImageToLabel(number, images[number].name, purpose, sheet.labels.get(number, ""))
            for number, purpose in sheet.purposes(self.pool).items()
        ]

    def picture(self, id: int) -> bytes:
        """An image as the model's rule for brightness shows it, or a scan's views, as PNG."""
        self._image(id)
        sample, rule = self.pool.to_show(id), self._intensity
        if rule.views:
            (views,) = read_samples([sample], LONGEST_SIDE // 6, rule)
            image = views if isinstance(views, ScopeError) else side_by_side(views)
        else:
            (image,) = map_sources([sample], lambda _, source: open_image(source, rule))
        if isinstance(image, ScopeError):
            raise ScopeError(
                f"{image} If the images have moved, run `scope-flwr adapt {self.folder} IMAGES`."
            )
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        image.save(encoded := io.BytesIO(), "PNG", compress_level=1)
        return encoded.getvalue()

    def guess(self, id: int) -> str | None:
        """The model's answer. The random sample has none, or it would sway the check."""
        self._image(id)
        if self.pool.purposes().get(id) == CHECK:
            return None
        model = self.model
        (named,) = decided(model.model.probabilities(self.pool.features[[id]]), model.threshold)
        if model.task != MULTILABEL:
            return model.classes[named]
        return labels.JOINER.join(np.compress(named, model.classes)) or labels.NO_FINDING

    def set_label(self, id: int, label: str) -> None:
        """Give an image a label, which may name a new class. An empty one takes it back."""
        self._image(id)
        if len(label := label.strip()) > LONGEST_LABEL or not label.isprintable():
            raise ScopeError(f"A label is one line of at most {LONGEST_LABEL} characters.")
        with self._turn("labels"):
            sheet = self._sheet
            changed = {n: one for n, one in (sheet.labels | {id: label}).items() if one}
            self._vouch_for(self._new_classes([label]))
            replace(sheet, labels=changed).write(self.folder / labels.FILE_NAME, self.pool)

    def add_labels(
        self,
        source: PathLike,
        options: ReadingOptions = DEFAULT_OPTIONS,
        new_classes: Sequence[str] = (),
    ) -> int:
        """Take in a table's labels, or those of class folders, and return their number.

        They replace earlier labels of the same images, and images that the site lacks join it. If
        any cannot be used, none is.
        """
        findings = self.model.classes if self._has_findings else []
        rows = labels.read_labels(Path(source).expanduser(), options, findings)
        with self._turn("labels"):
            grown, numbers = joining.numbered(rows, self.pool, self.model.model, self._intensity)
            given: dict[int, str] = {}
            for number, row in zip(numbers, rows, strict=True):
                if given.setdefault(number, row.label) != row.label:
                    raise ScopeError(f"{source} gives {row.path}, or a copy of it, two labels.")
            sheet = replace(self._sheet, labels=self._sheet.labels | given)
            self._refuse_slips(sheet, new_classes)
            if len(grown.images) > len(self.pool.images):
                grown.save(self.folder)
            sheet.write(self.folder / labels.FILE_NAME, grown)
        return len(given)

    @property
    def has_new_labels(self) -> bool:
        """Whether the labels differ from those that made the current model."""
        return _digest(self._sheet) != self._local(self.model).get("labels", _digest(Sheet()))

    def lost_labels(self) -> tuple[int, Path]:
        """Count the newest version's labels that to_label.csv lacks, and name their table."""
        table = making.version_path(self.folder, self.versions()[-1].number).with_suffix(".csv")
        return len(Sheet.read(table, self.pool).labels.keys() - self._sheet.labels.keys()), table

    # Models.

    def update(self, accuracy: float | None = None, new_classes: Sequence[str] = ()) -> None:
        """Teach, check and calibrate with the labels so far, and make that the current model.

        Args:
            accuracy: What the answers that are not `unsure` are to reach. Without it, the last
                one that was stated stands, and 0 takes that back.
            new_classes: Names that are meant as new classes, though they are like known ones.
        """
        check_accuracy(accuracy)
        with self._turn("model"):
            with self._turn("labels"):
                sheet, images = self._sheet, self.pool
                self._refuse_slips(sheet, new_classes)
            number = self.versions()[-1].number + 1
            if accuracy is None:  # The newest version has it, also after going back.
                accuracy = _header(making.version_path(self.folder, number - 1)).get("accuracy")
            learnt, outcome = learning.learn(self._first, images, sheet.labels, accuracy or None)
            local = making.stamp(number) | outcome | {"labels": _digest(sheet)}
            learnt = replace(learnt, description=replace(learnt.description, local=local))
            sheet.write(making.version_path(self.folder, number).with_suffix(".csv"), images)
            making.save_version(learnt, self.folder)
            self._make_current(learnt)

    def check(self) -> dict[str, Any] | None:
        """What the random sample says of the current model, or None while it is unchecked."""
        return self._local(self.model).get("check")

    def versions(self) -> list[Version]:
        """Every model that the site has made. Version 0 has had no label."""
        current, versions = self._local(self.model)["version"], []
        for path in (self.folder / making.VERSIONS).glob("*.safetensors"):
            local = self._cached(path.with_suffix(""), lambda p=path: _header(p), path)
            counts = (local.get("taught", 0), (local.get("check") or {}).get("images", 0))
            versions.append(
                Version(local["version"], local["made"], *counts, local["version"] == current)
            )
        return sorted(versions)

    def go_back(self, number: int) -> None:
        """Make an earlier model the current one. The labels and the later models are kept."""
        if number not in (numbers := [version.number for version in self.versions()]):
            raise ScopeError(f"There is no version {number}. This site has 0 to {max(numbers)}.")
        with self._turn("model"):
            self._make_current(self._model_in(making.version_path(self.folder, number)))

    def add_onnx(self) -> None:
        """Write model.onnx. From then on, it follows the current model."""
        with self._turn("model"):
            self._make_current(self.model, onnx=True)

    def _make_current(self, predictor: Predictor, onnx: bool = False) -> None:
        origin, onnx = self.pool.origin, onnx or (self.folder / onnx_graph.FILE_NAME).exists()
        scores = CardScores(
            predictor.task, origin["result"], None, origin["run_adapts"], is_adapted=True
        )
        exporting.write_model(predictor, self.folder, self.folder.name, scores, onnx)

    @property
    def _first(self) -> Predictor:
        return self._model_in(making.version_path(self.folder, 0))

    def _model_in(self, path: Path) -> Predictor:
        def read() -> Predictor:
            trained, description = model_file.load_model(path)
            model = replace(self._opened.model, trained=trained, classes=description.classes)
            return Predictor.of(model, description, self._opened.backbone_name)

        return self._cached(path, read)

    @staticmethod
    def _local(predictor: Predictor) -> dict[str, Any]:
        if not predictor.description.local:
            raise ScopeError("The site's model file has been replaced by another model's.")
        return predictor.description.local

    # The files.

    @property
    def _sheet(self) -> Sheet:
        path = self.folder / labels.FILE_NAME
        return self._cached(path, lambda: Sheet.read(path, self.pool))

    @property
    def _has_findings(self) -> bool:
        if self._opened.task == SEGMENTATION:
            raise ScopeError("A model that draws masks takes no labels, only unlabelled images.")
        return self._opened.task == MULTILABEL

    @property
    def _intensity(self) -> Intensity:
        stated = {key: self.pool.origin[key] for key in ("window", "channels")}
        return contrast.rule_for_call(self._opened.model.settings, ReadingOptions(**stated))

    def _image(self, id: int) -> PoolImage:
        if not 0 <= id < len(self.pool.images):
            raise ScopeError(f"The site has no image {id}.")
        return self.pool.images[id]

    def _new_classes(self, given: Iterable[str]) -> list[str]:
        return labels.new_classes(given, self._first.classes, self._has_findings)

    def _refuse_slips(self, sheet: Sheet, meant: Sequence[str]) -> None:
        known, added = self._first.classes, self._new_classes(sheet.labels.values())
        labels.refuse_slips(added, known, [*self._meant, *meant])
        if self._has_findings:
            findings = list(dict.fromkeys([*self.model.classes, *added]))
            labels.refuse_unknown_doubts(sheet.labels.values(), findings)
        self._vouch_for(meant)

    @property
    def _meant(self) -> list[str]:
        return list(read_mapping(self.folder / _MEANT).get("classes", []))

    def _vouch_for(self, names: Sequence[str]) -> None:
        if set(names) - set(self._meant):
            content = {"format_version": 1, "classes": sorted({*self._meant, *names})}
            write_json(self.folder / _MEANT, content)

    def _cached(self, key: Path, read: Any, file: Path | None = None) -> Any:
        """What `read` gives, which is read again only once the file has been replaced or edited."""
        status = path.stat() if (path := file or key).exists() else None
        mark = status and (status.st_ino, status.st_mtime_ns, status.st_size)
        if key not in self._read or self._read[key][0] != mark:
            self._read[key] = (mark, read())
        return self._read[key][1]

    @contextmanager
    def _turn(self, what: str) -> Iterator[None]:
        """One writer at a time, among threads and processes. Labelling goes on in an update."""
        with self._locks[what], FileLock(self.folder / f".{what}.lock"):
            yield


def check_accuracy(accuracy: float | None) -> None:
    """Raise unless it can be stated as the accuracy that a site needs."""
    if accuracy is not None and not 0 <= accuracy < 1:
        raise ScopeError(f"An accuracy is between 0 and 1, as in 0.95, not {accuracy:g}.")


def _header(path: Path) -> dict[str, Any]:
    return model_file.load_model(path)[1].local or {}


def _digest(sheet: Sheet) -> str:
    return hashlib.sha256(json.dumps(sorted(sheet.labels.items())).encode()).hexdigest()
