"""The trainable parts that `adapter=` names: what a run trains on a frozen ViT, besides the head.

Nothing here imports torch, so a server can know every array's name and shape without it.
"""

from scope_flwr.config import Settings
from scope_flwr.config.extensions import PARTS
from scope_flwr.errors import SharedError
from scope_flwr.parts.base import LAYERS, TrainablePart
from scope_flwr.parts.experts import KroneckerExperts, LowRankExperts
from scope_flwr.parts.lora import Lora
from scope_flwr.parts.norms import NormTuning

__all__ = ["LAYERS", "TrainablePart", "part_of"]


def part_of(settings: Settings, width: int) -> TrainablePart:
    """Build the part that the settings name, for a ViT whose blocks have that width."""
    layers = ("qkv", "proj") if settings.where == "every" else ("qkv",)
    if settings.adapter == "norms":
        return NormTuning()
    if settings.adapter == "lora":
        return Lora(layers, settings.expert_rank, settings.lora_alpha)
    if settings.adapter == "experts":
        sizes = (layers, width, settings.num_experts, settings.expert_rank)
        if settings.expert_form == "low_rank":
            return LowRankExperts(*sizes)
        return KroneckerExperts(*sizes, settings.train_rule)
    return _users_part(settings)


def _users_part(settings: Settings) -> TrainablePart:
    named, kind = f"adapter={settings.adapter}", PARTS.imported(settings.adapter)
    if not (isinstance(kind, type) and issubclass(kind, TrainablePart)):
        raise SharedError(f"{named} must be a subclass of scope_flwr.parts.TrainablePart.")
    part: TrainablePart = PARTS.built(settings)
    layers = part.layers
    if not layers or not set(layers) <= LAYERS.keys() or len(set(layers)) < len(layers):
        raise SharedError(
            f"{named} has layers={layers!r}. Give a tuple of some of {', '.join(LAYERS)}."
        )
    return part
