"""Facts about a pretrained backbone that its files may not state."""

from dataclasses import dataclass

from scope_flwr.config.declaration import BY_RECIPE, Group, setting

_THREE = r"\d*\.?\d+(\+\d*\.?\d+){2}"


@dataclass(frozen=True)
class BackboneSettings(Group):
    """These are read from the backbone's files, unless you give them. See
    [Backbones](backbones.md#facts-that-a-checkpoint-does-not-state).
    """

    title = "The backbone's facts"
    listed_as = "backbone_facts"

    backbone_architecture: str | None = setting(
        None, "timm's name of the model that the weights belong to"
    )
    backbone_key: str | None = setting(
        None, "The ViT to take from a checkpoint that has several, such as `student`"
    )
    backbone_heads: int | None = setting(None, "The number of attention heads", at_least=1)
    backbone_activation: str | None = setting(
        None,
        "The activation in each block's MLP",
        choices=("gelu", "gelu_tanh", "quick_gelu", "silu", "relu"),
    )
    backbone_norm_eps: float | None = setting(None, "The ε of the layer norms", above=0)
    backbone_pooling: str | None = setting(
        None,
        "How the tokens become one feature",
        choices=("class_token", "mean", "attention"),
    )
    backbone_projection: bool | None = setting(
        BY_RECIPE, "Whether the feature passes its last linear layer, as in CLIP"
    )
    backbone_normalisation: str | None = setting(
        None,
        "The pixels' mean and deviation",
        choices=("imagenet", "clip", "half"),
        pattern=(f"{_THREE}/{_THREE}", "R+G+B/R+G+B"),
    )
    backbone_guesses: bool = setting(
        False,
        "Guess the facts that the files do not state, and read no OpenCLIP config",
    )
    backbone_reading: str = setting(
        "own",
        "`first_release` takes the class token without a projection from every ViT, as release "
        "0.1.0 did. Its runs and models get this by themselves",
        choices=("own", "first_release"),
    )
