"""Write a model and its backbone into one folder that opens with no network."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import save_file

from scope_flwr.config import VIT
from scope_flwr.config.groups.run import FROM_TIMM
from scope_flwr.data.scans.views import shape_of
from scope_flwr.errors import ScopeError
from scope_flwr.files import is_in_use, write_atomically, write_json
from scope_flwr.inference import onnx_graph, opening
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.backbones.transformers_format import WITH_TEXT
from scope_flwr.models.licences import licence_of
from scope_flwr.models.weight_files import WeightFiles, find_weights
from scope_flwr.prediction import Predictor
from scope_flwr.privacy import lineage
from scope_flwr.report import model_card
from scope_flwr.report.card_scores import CardScores
from scope_flwr.store import model_file
from scope_flwr.store.evaluation_file import evaluation_in
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import BACKBONE_FOLDER

_TEXT = ("text_model.", "text_projection.")
_TRIED_IMAGES = 5  # on which ONNX Runtime must agree


def check_target(target: Path) -> None:
    """Raise if the folder holds anything."""
    if is_in_use(target):
        raise ScopeError(f"{target} already exists, and an export never overwrites anything.")


def for_export(
    predictor: Predictor, source: Path, site: str | None, library: bool
) -> tuple[Predictor, CardScores]:
    """Describe a model as an export, and gather the scores for its card.

    Args:
        source: The folder that it was opened from.
        site: The simulated site whose own model it is, if any.
        library: Whether it keeps each source site's adapters and name.
    """
    model, description, folder = predictor.model, predictor.description, RunFolder(source)
    stated = description.backbone
    origin = {"origin": Path(name).name if Path(name := stated["model"]).is_absolute() else name}
    origin["licence"] = licence_of(name) or licence_of(predictor.backbone_name) or ""
    if model.settings.backbone:  # The user's code holds the weights, and is never handed on.
        origin = {"origin": Path(model.settings.backbone).name, "licence": ""}
    threshold = predictor.described_threshold or {}
    decision = {key: threshold[key] for key in ("sensitivity", "positive") if threshold.get(key)}
    descent = description.lineage or lineage.of_folder(folder.path)
    description = replace(
        description,
        settings=description.settings | {"model": BACKBONE_FOLDER},
        backbone=origin | stated | {"model": BACKBONE_FOLDER, "bundled": "yes"},
        method=model.settings.traits.as_dict(),
        decision=decision or None,
        lineage=descent if library else lineage.without_names(descent),
    )
    scores = CardScores(
        task=predictor.task,
        result=folder.result() or {},
        evaluation=None if site else evaluation_in(folder),
        run_adapts=model.settings.adapts,
        site=site,
        is_adapted=bool(description.local),
        lost_library=bool(model.trained.library) and not library,
        has_threshold="value" in threshold,
        names_sites=library,
    )
    model = model if library else model.with_parts(library=[])
    return replace(predictor, model=model, description=description), scores


@contextmanager
def new_folder(predictor: Predictor, target: Path) -> Iterator[Path]:
    """Yield a folder that holds the backbone. It gets the name `target` only if all goes well."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        partial = Path(scratch, "export")
        partial.mkdir()
        if predictor.model.settings.network == VIT and not predictor.model.settings.backbone:
            _copy_checkpoint(find_weights(predictor.backbone_name), partial / BACKBONE_FOLDER)
        yield partial
        partial.rename(target)


def write_model(
    predictor: Predictor, folder: Path, name: str, scores: CardScores, onnx: bool
) -> None:
    """Write the model file and its card, which has the title `name`, and with `onnx` the graph."""
    description, settings = predictor.description, predictor.model.settings
    is_pretrained = settings.network == VIT or (
        settings.network in FROM_TIMM and settings.pretrained
    )
    card = model_card.Card(
        name=name,
        model=predictor.model.trained,
        description=description,
        backbone=description.backbone["origin"] if is_pretrained else "",
        scores=scores,
        threshold=predictor.described_threshold,
        has_onnx=onnx,
    )
    if onnx:  # It comes first, since it may be refused.
        _write_onnx(predictor, folder)
    write_atomically(folder / model_card.FILE_NAME, card.markdown().encode(errors="replace"))
    # The model comes last, so that a site whose update was cut short does it again.
    model_file.save_model(folder / model_file.FILE_NAME, predictor.model.trained, description)


def _write_onnx(predictor: Predictor, folder: Path) -> None:
    settings = predictor.model.settings.without_adaptation()
    settings = settings.replace(device="cpu", precision="float32")
    backbone = opening.backbone_of(predictor.description, settings, predictor.backbone_name)
    facts = {"classes": json.dumps(predictor.classes), "window": settings.window}
    facts |= {"channels": settings.channels, "task": settings.task}
    if settings.views:
        facts |= {"views": str(settings.views), "view_planes": settings.view_planes}
    stated = {"threshold": predictor.described_threshold, "unsure": predictor.unsure_rule}
    facts |= {key: json.dumps(value) for key, value in stated.items() if value}
    shape = (_TRIED_IMAGES, *shape_of(settings.image_size, settings.views))
    raw = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    with tempfile.TemporaryDirectory(prefix=".onnx.", dir=folder) as scratch:
        model = replace(predictor.model, settings=settings, backbone=backbone)
        onnx_graph.write_onnx(model, Path(scratch, onnx_graph.FILE_NAME), facts, raw)
        for file in Path(scratch).iterdir():  # A large graph has its weights beside it.
            file.replace(folder / file.name)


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
