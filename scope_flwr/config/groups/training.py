"""How a client, or a server, trains."""

from dataclasses import dataclass

from scope_flwr.config.declaration import BY_RECIPE, Group, setting
from scope_flwr.config.groups.data import trains
from scope_flwr.config.groups.run import CLASSIFICATION, VIT


@dataclass(frozen=True)
class TrainingSettings(Group):
    """These say how a client trains in one round."""

    title = "Training"

    local_epochs: int | None = setting(
        BY_RECIPE,
        "Passes over a client's images. Without it, [the steps are planned](training.md#steps)",
        at_least=1,
        read_if=lambda s: s.comm and not s.local_steps,
    )
    local_steps: int | None = setting(
        None, "A number of batches, in place of `local_epochs`", at_least=1, read_if=trains
    )
    batch_size: int = setting(
        BY_RECIPE,
        "The images in a training batch. An epoch's last batch is filled up from its first",
        at_least=1,
        read_if=trains,
    )
    even_batches: bool = setting(
        BY_RECIPE,
        "Use smaller batches where filling up would add more than a tenth to an epoch",
        read_if=lambda s: (
            s.comm and s.traits.model == "adapters" and not (s.dp_epsilon or s.plans_steps)
        ),
    )
    token_keep: float = setting(
        BY_RECIPE,
        "The share of an image's patches that [the early rounds](speed.md#less-work) train on",
        above=0,
        at_most=1,
        read_if=lambda s: (
            s.comm > 1
            and (s.traits.model == "adapters" or (s.plans_steps and s.network == VIT))
            and not (s.is_dense or s.dp_epsilon)
        ),
    )
    test_batch_size: int = setting(
        32, "The images in a batch for scoring and prediction", at_least=1
    )
    optimizer: str = setting(
        BY_RECIPE,
        "[The optimiser](training.md#the-optimiser), which starts afresh each round",
        choices=("muon", "adamw", "sgd"),
        read_if=trains,
    )
    lr: float = setting(BY_RECIPE, "The learning rate", above=0, read_if=trains)
    relative_lr: bool = setting(
        BY_RECIPE,
        "Scale the rate of experts and of LoRA by the size of the frozen weights",
        read_if=lambda s: trains(s) and s.adapter != "norms",
    )
    head_lr_scale: float = setting(
        BY_RECIPE, "The head's rate, as a multiple of `lr`", at_least=0, read_if=trains
    )
    lr_policy: str = setting(
        BY_RECIPE,
        "The rate's course over the whole run. `step` divides it by 10 after 80%",
        choices=("constant", "step", "cosine"),
        read_if=trains,
    )
    momentum: float = setting(
        BY_RECIPE,
        "The optimiser's momentum, which is β₁ for AdamW",
        at_least=0,
        at_most=0.999,
        read_if=trains,
    )
    weight_decay: float = setting(
        BY_RECIPE, "The optimiser's weight decay", at_least=0, read_if=trains
    )
    balanced_loss: bool = setting(
        BY_RECIPE,
        "Add the log of the client's class counts to the logits in training. Planned steps also "
        "draw the classes more evenly",
        read_if=trains,
    )
    label_smoothing: float = setting(
        BY_RECIPE,
        "The share of each label that is spread over all classes",
        at_least=0,
        at_most=0.5,
        read_if=lambda s: trains(s) and s.task == CLASSIFICATION,
    )
    aux_loss_weight: float = setting(
        0.01,
        "The weight of the experts' load-balancing loss",
        at_least=0,
        read_if=lambda s: trains(s) and s.adapter == "experts",
    )

    @property
    def plans_steps(self) -> bool:
        """Whether a round's steps follow from the site's images, with no epochs or steps given."""
        return not (self.local_epochs or self.local_steps)


@dataclass(frozen=True)
class ServerTrainingSettings(Group):
    """FedPall and TransFed read these, and DualAdapt reads `server_epochs`."""

    title = "Training on the server"
    listed_as = "server_training"

    server_epochs: int = setting(
        1, "The server's passes a round. TransFed's pass is one step", at_least=1
    )
    server_optimizer: str = setting(
        "sgd", "The server's optimiser, whose state lasts through the run", choices=("sgd", "adam")
    )
    server_lr: float = setting(0.01, "Its learning rate", above=0)
    server_momentum: float = setting(
        0.9, "Its momentum, which is β₁ for Adam", at_least=0, at_most=0.999
    )
    server_weight_decay: float = setting(1e-5, "Its weight decay", at_least=0)
