"""Write a model and its backbone into one folder that opens with no network."""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from scope_flwr.config import VIT
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.inference import onnx_graph
from scope_flwr.inference.answers import Answers
from scope_flwr.inference.classifier import Classifier
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.backbones.transformers_format import WITH_TEXT
from scope_flwr.models.licences import licence_of
from scope_flwr.models.weight_files import WeightFiles, find_weights
from scope_flwr.prediction import Predictor
from scope_flwr.store import model_file
from scope_flwr.store.model_file import BACKBONE_FOLDER, Description, TrainedModel

_TEXT = ("text_model.", "text_projection.")
_TRIED_IMAGES = 5  # on which ONNX Runtime must agree


def check_target(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ScopeError(f"{target} already exists, and an export never overwrites anything.")


def check_adapts(predictor: Predictor) -> None:
    if not predictor._site.settings.adapts:
        raise ScopeError(
            "This model does not adapt: it is frozen already, is a site's own, or was trained "
            "with no adaptation. Export it without images."
        )


def exported(
    predictor: Predictor, library: bool, adapted: Answers | None
) -> tuple[TrainedModel, Description]:
    """If it has `adapted`, it stays so, and test-time adaptation is switched off."""
    site, description = predictor._site, predictor._description
    trained = site.trained if library else dataclasses.replace(site.trained, library=[])
    settings = description.settings | {"model": BACKBONE_FOLDER}
    if adapted:
        trained = site.frozen(adapted.adaptation)
        settings |= {"ttablend_target": "none", "tta_correction": False, "site_centring": False}
    stated = description.backbone
    origin = {"origin": Path(name).name if Path(name := stated["model"]).is_absolute() else name}
    origin["licence"] = licence_of(name) or licence_of(predictor._backbone_name) or ""
    threshold = predictor._described_threshold or {}
    decision = {key: threshold[key] for key in ("sensitivity", "positive") if threshold.get(key)}
    return trained, dataclasses.replace(
        description,
        settings=settings,
        backbone=origin | stated | {"model": BACKBONE_FOLDER, "bundled": "yes"},
        method=site.settings.traits.as_dict(),
        decision=decision or None,
    )


@contextmanager
def writing(
    predictor: Predictor, trained: TrainedModel, description: Description, target: Path
) -> Iterator[Path]:
    """Yield the folder, for more files. It gets its name only if all goes well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        partial = Path(scratch, "export")
        partial.mkdir()
        if predictor._site.settings.network == VIT:
            _copy_checkpoint(find_weights(predictor._backbone_name), partial / BACKBONE_FOLDER)
        model_file.save_model(partial / model_file.FILE_NAME, trained, description)
        yield partial
        partial.rename(target)


def add_onnx(
    predictor: Predictor, trained: TrainedModel, folder: Path, adapted: Answers | None
) -> None:
    settings = predictor._site.settings.without_adaptation().replace(
        device="cpu", precision="float32"
    )
    plain = Classifier(trained, len(predictor.classes), settings, predictor._backbone(settings))
    facts = {"classes": json.dumps(predictor.classes), "window": settings.window}
    facts |= {"channels": settings.channels, "task": settings.task}
    if threshold := predictor._described_threshold:
        facts["threshold"] = json.dumps(threshold)
    shape = (_TRIED_IMAGES, settings.image_size, settings.image_size, 3)
    raw = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    if adapted:
        raw = adapted.images.read(np.arange(_TRIED_IMAGES) % len(adapted.images))
    onnx_graph.write_onnx(plain, folder / onnx_graph.FILE_NAME, facts, raw)


def _copy_checkpoint(checkpoint: WeightFiles, folder: Path) -> None:
    folder.mkdir(parents=True)
    first, *others = checkpoint.weights
    if checkpoint.config.get("model_type") in WITH_TEXT:  # prediction needs no text tower
        state = read_weights(checkpoint.weights)
        kept = {name: one.contiguous() for name, one in state.items() if not name.startswith(_TEXT)}
        save_file(kept, folder / "model.safetensors")
    elif others:
        for shard in checkpoint.weights:
            shutil.copyfile(shard, folder / shard.name)
        index = {"weight_map": {shard.name: shard.name for shard in checkpoint.weights}}
        write_json(folder / "model.safetensors.index.json", index)
    else:
        safe = first.suffix == ".safetensors"
        shutil.copyfile(first, folder / ("model.safetensors" if safe else "pytorch_model.bin"))
    if checkpoint.config:
        write_json(folder / "config.json", checkpoint.config)
    if checkpoint.preprocessor:
        write_json(folder / "preprocessor_config.json", checkpoint.preprocessor)
