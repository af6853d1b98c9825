"""Read weights files without running their code, and find the ViT among what training saved."""

import argparse
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from scope_flwr.errors import ScopeError, suggest
from scope_flwr.models.backbones import State
from scope_flwr.models.backbones.facts import LoadNotes

# A tensor that each ViT has once: in timm's names, Transformers' two kinds, and OpenAI's.
_FIRST_LAYERS = (
    "patch_embed.proj.weight",
    "embeddings.patch_embeddings.projection.weight",
    "embeddings.patch_embedding.weight",
    "conv1.weight",
)
_WRAPPERS = ("state_dict.", "model.", "module.")
# Of the several networks that self-supervised training keeps, these are the ones to use.
_TEACHERS = ("teacher", "target_encoder", "base_encoder")
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Stored:
    """A ViT's tensors as a checkpoint holds them, under the names that its library gives them.

    Attributes:
        state: The ViT's tensors.
        key: The prefix under which they lie in the file.
        everything: All of the file's tensors.
        arguments: The training script's arguments, if it saved them.
    """

    state: State
    key: str
    everything: State
    arguments: dict[str, Any]

    @property
    def is_self_supervised(self) -> bool:
        """Whether the file looks like one that DINO, MoCo or MAE saved."""
        taught = any(word in self.key.split(".") for word in (*_TEACHERS, "student"))
        return taught or "decoder_embed.weight" in self.state

    def beside(self, *towers: str) -> State | None:
        """Return the whole model's tensors, if the ViT is its part with one of these names."""
        for tower in towers:
            if f".{self.key}".endswith(f".{tower}."):
                return _under(self.everything, self.key.removesuffix(f"{tower}."))
        return None


class _Inert:
    """Stands in for every class and function that a pickle names, so that none is run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(files: list[Path]) -> State:
    """Return the files' tensors, without the prefixes that training wrappers add."""
    everything, _ = _read(files)
    return _under(everything, _wrapping(everything))


def find_vit(files: list[Path], notes: LoadNotes) -> Stored:
    """Read the files and find the ViT in them. If there are several, `backbone_key` decides."""
    everything, arguments = _read(files)
    if not everything:
        raise ScopeError(
            f"{files[0]} holds no tensors under names. If it is a whole pickled model, save that "
            "model's state_dict() instead."
        )
    keys = [
        name.removesuffix(layer)
        for name in everything
        for layer in _FIRST_LAYERS
        if f".{name}".endswith(f".{layer}")
        and (layer != "conv1.weight" or name.removesuffix(layer) + "class_embedding" in everything)
    ]
    key = _choose(keys, notes) if keys else _wrapping(everything)
    if not keys and notes.facts.key:
        raise ScopeError(f"backbone_key names no ViT. {contents(everything)}")
    return Stored(_under(everything, key), key, everything, arguments)


def contents(state: State) -> str:
    """Return a sentence that lists how the tensors' names start, for a message."""
    starts = list(dict.fromkeys(".".join(name.split(".")[:3]) for name in state))
    more = ", …" if len(starts) > 12 else "."
    return f"Its tensors' names start with {', '.join(starts[:12])}{more}"


def _choose(keys: list[str], notes: LoadNotes) -> str:
    names = [key.rstrip(".") for key in keys]
    if stated := notes.facts.key:
        fitting = [key for key in keys if f".{stated.strip('.')}." in f".{key}"]
        if len(fitting) != 1:
            raise ScopeError(f"backbone_key={stated} does not name one ViT. {suggest('', names)}")
        return fitting[0]
    best = keys
    for word in ("state_dict", "model"):
        best = [key for key in best if key.partition(".")[0] == word] or best
    for word in _TEACHERS:
        best = [key for key in best if word in key.split(".")] or best
    if len(best) > 1:
        raise ScopeError(f"It holds several ViTs. Give backbone_key. {suggest('', names)}")
    if len(keys) > 1:
        notes.assume("key", best[0].rstrip("."))
        notes.warnings.append(f"It holds several ViTs: {', '.join(names)}.")
    return best[0]


def _read(files: list[Path]) -> tuple[State, dict[str, Any]]:
    state: State = {}
    arguments: dict[str, Any] = {}
    for file in files:
        try:
            content = load_file(file) if file.suffix == ".safetensors" else _unpickle(file)
        except Exception as error:  # each format fails in its own way
            raise ScopeError(f"{file} is not a readable weights file: {_cause(error)}") from None
        state |= _tensors(content, "", set())
        if isinstance(content, Mapping) and isinstance(content.get("args"), argparse.Namespace):
            arguments = vars(content["args"])
    return state, arguments


def _unpickle(file: Path) -> Any:
    zipped = zipfile.is_zipfile(file)  # torch can list the classes only of its newer format
    named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
    inert = [(_Inert, name) for name in named if name != "argparse.Namespace"]
    with torch.serialization.safe_globals([argparse.Namespace, *inert]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _cause(error: Exception) -> str:
    """Torch's own advice, to unpickle freely, is left out."""
    _, refused, reason = str(error).partition("WeightsUnpickler error:")
    line = (reason.strip() if refused else str(error)).partition("\n")[0].partition(". ")[0][:200]
    advice = ". Save its tensors alone, with safetensors, where it was trained."
    return line + advice if refused else line


def _tensors(content: Any, start: str, seen: set[int]) -> Iterator[tuple[str, torch.Tensor]]:
    if torch.is_tensor(content) and start:
        yield start[:-1], content
    elif isinstance(content, Mapping) and id(content) not in seen and start.count(".") < _MAX_DEPTH:
        seen.add(id(content))  # a pickle can hold itself
        for name, value in content.items():
            yield from _tensors(value, f"{start}{name}.", seen)


def _wrapping(state: State) -> str:
    key = ""
    for wrapper in _WRAPPERS:
        if any(name.startswith(key + wrapper) for name in state):
            key += wrapper
    return key


def _under(state: State, key: str) -> State:
    return {name.removeprefix(key): one for name, one in state.items() if name.startswith(key)}
