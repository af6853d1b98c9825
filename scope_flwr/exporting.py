"""Write a model and its backbone into one folder that opens with no network."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from scope_flwr.config import VIT
from scope_flwr.data.catalog import Catalog
from scope_flwr.data.decode import read_images
from scope_flwr.errors import ScopeError
from scope_flwr.files import write_json
from scope_flwr.models.backbones.checkpoints import read_weights
from scope_flwr.models.backbones.transformers_format import WITH_TEXT
from scope_flwr.models.weight_files import WeightFiles, find_weights
from scope_flwr.prediction import Predictor, staged
from scope_flwr.runs import model_file
from scope_flwr.runs.model_file import BACKBONE_FOLDER, TrainedModel

_TEXT = ("text_model.", "text_projection.")


def check_target(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ScopeError(f"{target} already exists, and an export never overwrites anything.")


def export_model(
    predictor: Predictor, target: Path, *, library: bool, adapt_to: Catalog | None
) -> TrainedModel:
    """With `adapt_to`, adapt to those images once, and switch test-time adaptation off."""
    check_target(target)
    site, description = predictor._site, predictor._description
    trained = site.trained if library else dataclasses.replace(site.trained, library=[])
    settings = description.settings | {"model": BACKBONE_FOLDER}
    if adapt_to is not None:
        if not site.settings.adapts:
            raise ScopeError(
                "This model does not adapt: it is frozen already, is a site's own, or was trained "
                "with no adaptation. Export it without images."
            )
        decoded = read_images(adapt_to.samples, site.settings.image_size)
        with staged(decoded, site.settings, skip_bad=False) as images:
            trained = site.frozen(site.classify(images))
        settings |= {"ttablend_target": "none", "tta_correction": False, "site_centring": False}
    backbone = description.backbone | {"model": BACKBONE_FOLDER, "bundled": "yes"}
    method = site.settings.traits.as_dict()
    description = dataclasses.replace(
        description, settings=settings, backbone=backbone, method=method
    )

    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        partial = Path(scratch, "export")
        partial.mkdir()
        if site.settings.network == VIT:
            _copy_checkpoint(find_weights(predictor._backbone_name), partial / BACKBONE_FOLDER)
        model_file.save_model(partial / model_file.FILE_NAME, trained, description)
        partial.rename(target)
    return trained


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
