"""What the coordinator, and whoever gets the model, can learn of a site's images."""

from dataclasses import dataclass

from scope_flwr.config.declaration import Group, setting


@dataclass(frozen=True)
class PrivacySettings(Group):
    """[Security](security.md) and [Differential privacy](differential-privacy.md) say what each
    guarantees, and which other settings it changes."""

    title = "Privacy"

    secure_aggregation: bool = setting(
        False,
        "Whether the coordinator sees only sums. A deployment has this on [wherever it "
        "can](security.md#secure-aggregation), unless you give `false`",
    )
    dp_epsilon: float | None = setting(
        None,
        "Turns differential privacy on, with the ε that the whole run spends",
        at_least=0.05,
        at_most=100,
    )
    dp_delta: float = setting(
        1e-5,
        "Its δ. Keep it below one over the number of images",
        at_least=1e-10,
        at_most=0.01,
        read_if=lambda s: s.dp_epsilon,
    )
    dp_clip: float = setting(
        1,
        "The length to which each image's or group's gradient is cut",
        above=0,
        read_if=lambda s: s.dp_epsilon and s.comm,
    )
    dp_head_share: float = setting(
        0.5,
        "The closed-form head's share of the budget, as one over its noise's variance. "
        "Training gets the rest",
        at_least=0.01,
        at_most=0.9,
        read_if=lambda s: s.dp_epsilon and s.comm and s.solves_head,
    )

    @property
    def is_protected(self) -> bool:
        """Whether the run has secure aggregation, differential privacy or both."""
        return self.secure_aggregation or self.dp_epsilon is not None
