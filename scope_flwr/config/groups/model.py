"""The network's backbone, adapters and head."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import BY_RECIPE, Group, setting
from scope_flwr.config.groups.run import CLASSIFICATION, VIT


def has_adapters(s: Any) -> bool:
    """Whether any block of the backbone gets a trainable part."""
    return bool(s.adapter_blocks != "none")


def has_matrices(s: Any) -> bool:
    """Whether the adapters are experts or LoRA, which share some settings."""
    return has_adapters(s) and s.adapter in ("experts", "lora")


def has_experts(s: Any) -> bool:
    """Whether the adapters are mixtures of experts."""
    return has_adapters(s) and s.adapter == "experts"


def solves_head(s: Any) -> bool:
    """Whether the server solves the closed-form head from the sites' sums."""
    return bool(s.head_init == "ridge" and s.protocol != "unlabelled")


def can_solve_own_head(s: Any) -> bool:
    """Whether `own_head` has a say. With findings or masks, a lone site always solves its head."""
    is_linear = s.network == VIT and not s.traits.head
    return bool("own_head" in s.traits.reads and is_linear and s.task == CLASSIFICATION)


def solves_own_head(s: Any) -> bool:
    """Whether a site that shares nothing starts from the closed-form head of its own images."""
    if s.task == CLASSIFICATION:
        return bool(s.own_head and can_solve_own_head(s))
    return bool(s.network == VIT)


def reads_text(s: Any) -> bool:
    """Whether the head is made of the class names, or is shrunk towards them."""
    return bool(s.head_init == "text" or (solves_head(s) and s.text_prior))


@dataclass(frozen=True)
class ModelSettings(Group):
    """`conf/networks.yaml` says which network reads which of these."""

    title = "The model"

    model: str = setting(
        BY_RECIPE,
        "The [backbone](backbones.md). With `network=resnet`, one of timm's ResNets",
        free_text=True,
        may_change=True,
        read_if=lambda s: not s.backbone or s.network != VIT,
    )
    backbone: str | None = setting(
        None,
        "[Your own code](extending.md) for a frozen backbone, in place of `model`",
        free_text=True,
    )
    adapter_blocks: str = setting(
        BY_RECIPE,
        "The blocks that get adapters. `early` is block 2 and the odd blocks of the first three "
        "quarters",
        pattern=(
            r"early|odd|all|none|[1-9]\d*(\+[1-9]\d*)*",
            "early, odd, all, none or block numbers from 1, such as 1+3+6",
        ),
    )
    adapter: str = setting(
        "experts",
        "The trainable part: `experts`, `lora`, `norms` or [your own](extending.md)",
        free_text=True,
        read_if=has_adapters,
    )
    lora_alpha: float = setting(
        BY_RECIPE,
        "LoRA's output is multiplied by this over `expert_rank`",
        above=0,
        read_if=lambda s: has_adapters(s) and s.adapter == "lora",
    )
    where: str = setting(
        BY_RECIPE,
        "`every` adapts the attention's output projection too",
        choices=("every_qkv", "every"),
        read_if=has_matrices,
    )
    expert_form: str = setting(
        BY_RECIPE,
        "`kronecker` is [the published form](scope.md#the-model) of the experts",
        choices=("low_rank", "kronecker"),
        read_if=has_experts,
    )
    num_experts: int = setting(
        4, "The number of experts in each adapter", at_least=1, read_if=has_experts
    )
    expert_rank: int = setting(
        8, "The rank of each expert, or LoRA's", at_least=1, read_if=has_matrices
    )
    train_rule: bool = setting(
        BY_RECIPE,
        "Train and upload the Kronecker rule (u, v), or derive it from the seed",
        read_if=lambda s: has_experts(s) and s.expert_form == "kronecker",
    )
    common_start: bool = setting(
        BY_RECIPE, "Whether all clients start from the same values", read_if=has_adapters
    )
    head_init: str = setting(
        BY_RECIPE,
        "`ridge` solves the head in closed form before round 1. `text` makes it of the "
        "[class names](backbones.md#a-head-from-the-class-names) alone",
        choices=("ridge", "random", "text"),
    )
    own_head: bool = setting(
        BY_RECIPE,
        "With `method=local` on the ViT, a site starts from the closed-form head of its own images",
        read_if=can_solve_own_head,
    )
    head_penalty: float | None = setting(
        None,
        "The closed-form head's ridge penalty. Without it, 20 is divided by the images of an "
        "average class, and kept between 0.1 and 2",
        above=0,
        read_if=lambda s: s.head_init == "ridge" or (s.own_head and can_solve_own_head(s)),
    )
    text_prior: bool = setting(
        True,
        "Whether the closed-form head is drawn towards the class names, if the backbone reads text",
        read_if=solves_head,
    )
    class_descriptions: str | None = setting(
        None,
        "A YAML file of `class: sentence` lines, which are read in place of the names",
        free_text=True,
        read_if=reads_text,
    )
    head_width: int = setting(
        512,
        "The width of the hidden layers in an `mlp` head and in FedPall's amplifier",
        at_least=1,
        read_if=lambda s: s.traits.head == "mlp",
    )
    decoder: str = setting(
        BY_RECIPE,
        "The decoder of masks. `deep` reads three blocks of the backbone, and `light` only the "
        "last",
        choices=("deep", "light"),
        read_if=lambda s: s.is_dense and s.network == VIT,
    )
    decoder_width: int = setting(
        16,
        "That decoder's number of channels. 0 leaves it out",
        at_least=0,
        read_if=lambda s: s.is_dense and s.network == "vit_adapters",
    )
    pretrained: bool = setting(True, "Whether a ResNet or MobileNet starts from `model`'s weights")
    network_width: int = setting(64, "The channels of `cnn` and `focalnet`", at_least=1)
    network_depth: int = setting(4, "The blocks of `cnn` and `focalnet`", at_least=1)
