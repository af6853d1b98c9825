"""Find the files that `model=` names: on disk, in the hub's cache, or on the hub."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from scope_flwr.errors import ScopeError, suggest

ALIASES = {"clip_moe_style": "vit_base_patch16_clip_224.laion2b"}

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# The key under which a config holds open_clip_config.json, so that an export keeps that too.
OPEN_CLIP = "open_clip"

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass(frozen=True)
class WeightFiles:
    """Weight files, with their config.json and preprocessor_config.json (empty if absent)."""

    weights: list[Path]
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    place: "_Folder | _Repository | None" = None
    # The file's name gave an architecture with no tag, so the config is only that of timm's
    # default weights for it.
    is_config_borrowed: bool = False

    def beside(self, name: str) -> Path | None:
        """Return a further file of the model if it has one, and download it only now."""
        return self.place.first(name) if self.place else None


def find_weights(model: str, *, weights: bool = True) -> WeightFiles:
    """Locate `model`, downloading what is not cached. `weights=False` needs only its config."""
    if model.startswith(("hf-hub:", "hf_hub:")):  # never read as a path
        name = ALIASES.get(model[7:], model[7:])
        return _from_timm(name, weights) if is_timm_name(name) else _from_hub(name, weights)
    name = ALIASES.get(model, model)
    path = Path(name).expanduser()
    if path.is_file():
        folder = _Folder(path.parent)
        config, is_borrowed = _read_json(folder.first("config.json")), False
        if not config and is_timm_name(path.stem):
            config, is_borrowed = timm_config(path.stem), "." not in path.stem
        config |= _open_clip_config(folder)
        return WeightFiles([path], config, _preprocessor(folder, config), folder, is_borrowed)
    if path.is_dir():
        return _from_files(_Folder(path), weights)
    if is_timm_name(name):
        return _from_timm(name, weights)
    if path.suffix in _WEIGHT_SUFFIXES or path.parent.parts[:1] == ("..",):
        raise ScopeError(f"model={model}: there is no such file or folder.")
    if HUB_ID.fullmatch(name):
        return _from_hub(name, weights)
    if "/" in name:
        raise ScopeError(f"model={model}: there is no such file or folder.")
    import timm

    hint = suggest(name, [*ALIASES, *timm.list_models("vit_*")])
    raise ScopeError(
        f"model={model} is not a timm name, a hub id, a file or a folder."
        + (f" {hint}" if hint.startswith("Did") else "")
    )


def is_timm_name(name: str) -> bool:
    """Whether timm knows a model of this name, with or without a tag for its weights."""
    if "/" in name or ":" in name:
        return False
    import timm  # only here, so that a folder or a hub id is found without torch

    return timm.is_model(name)


class _Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)

    def first(self, *names: str) -> Path | None:
        return next((path for name in names if (path := Path(self.name, name)).is_file()), None)


class _Repository:
    def __init__(self, name: str) -> None:
        self.name = name

    def first(self, *names: str) -> Path | None:
        """The cache comes first, so a run that has its files never calls out."""
        cached = [try_to_load_from_cache(self.name, name) for name in names]
        for entry in cached:
            if isinstance(entry, str):
                return Path(entry)
        # The cache answers None for "not known", and remembers files that do not exist.
        for name in (name for name, entry in zip(names, cached, strict=True) if entry is None):
            try:
                return Path(hf_hub_download(self.name, name))
            except RemoteEntryNotFoundError:
                continue
            except Exception as error:  # the hub's errors share no base class
                cause = "the hub is switched off" if constants.HF_HUB_OFFLINE else _line(error)
                raise ScopeError(
                    f"{name} of the model {self.name} is not on this machine and cannot be "
                    f"downloaded ({cause}). Check the name, run `scope-flwr fetch` with the same "
                    "settings where there is a network, or give a local folder with model=PATH."
                ) from None
        return None


def _from_hub(name: str, weights: bool) -> WeightFiles:
    if not HUB_ID.fullmatch(name):
        raise ScopeError(f"{name} is not a timm name or a hub id.")
    return _from_files(_Repository(name), weights)


def _from_files(place: _Folder | _Repository, weights: bool) -> WeightFiles:
    config = _read_json(place.first("config.json"))
    if not weights and config.keys() & {"architecture", "model_type"}:
        return WeightFiles([], config, {})
    names = (*_WEIGHT_FILES, *_OPEN_CLIP_FILES)
    if (file_path := place.first(*names)) is None:
        raise ScopeError(f"{place.name} holds no weights: expected {' or '.join(names)}.")
    # The hub is asked only if need be, so that a model that is in the cache opens offline.
    if file_path.name in _OPEN_CLIP_FILES or isinstance(place, _Folder):
        config |= _open_clip_config(place)
    files = [file_path]
    if file_path.suffix == ".json":
        files = []
        for name in _shard_names(file_path):
            if (shard := place.first(name)) is None:
                raise ScopeError(f"{place.name} lacks the weights file {name}.")
            files.append(shard)
    return WeightFiles(files, config, _preprocessor(place, config), place)


def _shard_names(index: Path) -> list[str]:
    """Whoever published the model wrote these, so none may lead to another file of this machine."""
    shards = _read_json(index).get("weight_map")
    if not shards or not isinstance(shards, dict):
        raise ScopeError(f"{index} has no weight_map that names the files of the weights.")
    for name in shards.values():
        is_plain = isinstance(name, str) and not re.search(r"^[/~]|[\\:\0]", name)
        if not is_plain or ".." in PurePosixPath(name).parts or not name.endswith(_WEIGHT_SUFFIXES):
            raise ScopeError(
                f"{index} names {name!r} as a shard, which is not a weights file inside the "
                "model's own folder."
            )
    return sorted(set(shards.values()))


def _open_clip_config(place: _Folder | _Repository) -> dict[str, Any]:
    config = _read_json(place.first("open_clip_config.json"))
    return {OPEN_CLIP: config} if config else {}


def _preprocessor(place: _Folder | _Repository, config: dict[str, Any]) -> dict[str, Any]:
    return _read_json(place.first("preprocessor_config.json")) if "model_type" in config else {}


def _from_timm(name: str, weights: bool) -> WeightFiles:
    config = timm_config(name)
    if not weights:
        return WeightFiles([], config, {})
    source = config["pretrained_cfg"]
    if not source.get("hf_hub_id"):
        raise ScopeError(f"timm has no pretrained weights on the hub for model={name}.")
    names: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
    if file := source.get("hf_hub_filename"):
        names = (file.replace("pytorch_model.bin", "model.safetensors"), file)
    file_path = _Repository(source["hf_hub_id"]).first(*names)
    if file_path is None:
        raise ScopeError(f"{source['hf_hub_id']} holds no weights: expected {' or '.join(names)}.")
    return WeightFiles([file_path], config, {})


def timm_config(name: str) -> dict[str, Any]:
    """Return the config.json that timm would save for a model of this name."""
    import timm

    try:
        source = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(name.partition(".")[0])
        raise ScopeError(f"timm has no weights called {name}. {suggest(name, tagged)}") from None
    return {
        "architecture": name.partition(".")[0],
        "pretrained_cfg": source.to_dict() if source else {},
    }


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise ScopeError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ScopeError(f"{path} must hold a JSON object.")
    return content


def _line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
