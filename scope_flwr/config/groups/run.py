"""Which method runs, how it is scored, and which of its rounds is kept."""

from dataclasses import dataclass

from scope_flwr.config.declaration import BY_RECIPE, Group, setting

VIT = "vit_adapters"
FROM_TIMM = ("resnet", "deeplab")  # the networks that are trained whole, and start from `model`
CLASSIFICATION, MULTILABEL, SEGMENTATION = "classification", "multilabel", "segmentation"


@dataclass(frozen=True)
class RunSettings(Group):
    """A method's recipe may change `recipe_of`, `network` and `protocol`."""

    title = "The run"

    method: str = setting(
        "scope",
        "[One of ours](methods.md), or [your own](adding-a-method.md) as `FILE.yaml`",
        free_text=True,
    )
    task: str = setting(
        CLASSIFICATION,
        "One class for each image, [several findings](multilabel.md), or [a mask](segmentation.md)",
        choices=(CLASSIFICATION, MULTILABEL, SEGMENTATION),
    )
    recipe: str = setting(
        "tuned",
        "A set of defaults. `tuned` is ours, and `paper` has the published settings",
        choices=("tuned", "paper"),
    )
    recipe_of: str = setting(
        "scope",
        "The method whose network, protocol and schedule a baseline borrows",
        free_text=True,
    )
    network: str = setting(VIT, "[What is trained](methods.md#networks)")
    protocol: str = setting(
        "unseen",
        "[What is scored](methods.md#protocols)",
        choices=("unseen", "per_site", "unlabelled"),
    )
    seed: int = setting(
        0,
        "The seed of every random choice",
        at_least=0,
        at_most=2**32 - 1,
    )
    output_dir: str | None = setting(
        None,
        "The run's folder, which must be new or empty. Without it, `runs/<time>`",
        free_text=True,
        role="place",
    )
    init_from: str | None = setting(
        None,
        "An earlier run, whose model [is round 0](running.md#starting-from-an-earlier-run)",
        free_text=True,
        role="place",
    )
    comm: int = setting(BY_RECIPE, "The number of rounds", at_least=0, may_change=True)
    client_fraction: float = setting(
        1,
        "The share of clients drawn for each round. Below 1, the last round is kept",
        above=0,
        at_most=1,
        read_if=lambda s: s.comm,
    )
    aggregator: str = setting(
        "mean",
        "How the sites' models combine: `mean`, `median`, `trimmed_mean` or "
        "[your own](extending.md)",
        free_text=True,
        read_if=lambda s: s.comm,
    )
    trim_share: float = setting(
        0.2,
        "The share of the sites whose values `trimmed_mean` drops at each end",
        above=0,
        at_most=0.49,
        read_if=lambda s: s.comm and s.aggregator == "trimmed_mean",
    )
    select_by: str = setting(
        BY_RECIPE,
        "The validation score that chooses the round, or `last` to keep the last one. Findings "
        "and masks go by their own scores",
        choices=("accuracy", "balanced_accuracy", "last"),
        read_if=lambda s: s.comm and s.protocol != "unlabelled",
    )
    select_margin: float = setting(
        BY_RECIPE,
        "The [round that is kept](training.md#the-round-that-is-kept) is the last within this many "
        "standard errors of the best. 0 keeps the best",
        at_least=0,
        read_if=lambda s: s.comm and not s.keeps_last_round,
    )
    select_start: bool = setting(
        True,
        "Whether round 0, the model before any training, may be the round that is kept",
        read_if=lambda s: s.comm and s.head_init != "random" and not s.keeps_last_round,
    )
    validate_every: int = setting(
        1,
        "Rounds between validations. The last round always has one",
        at_least=1,
        read_if=lambda s: s.comm and s.protocol != "unlabelled",
    )
    test_every_round: bool = setting(
        False,
        "Also score every round on the held-out domain. That never affects the choice of round",
        read_if=lambda s: s.protocol == "unseen" and not s.sites,
    )
    tta_correction: bool = setting(
        BY_RECIPE,
        "Whether a new site's answers are [corrected](scope.md#the-correction) with its "
        "unlabelled images",
        read_if=lambda s: s.protocol == "unseen" or s.blends,
    )
    site_centring: bool = setting(
        BY_RECIPE,
        "Whether each site [removes its style](scope.md#site-centring) from its features",
        read_if=lambda s: s.protocol == "unseen" and s.head_init == "ridge",
    )
    adaptation: str | None = setting(
        None,
        "[Your own way](extending.md#an-adaptation) of adapting to a new site",
        free_text=True,
        read_if=lambda s: s.protocol == "unseen",
    )
    calibrate: bool = setting(
        True,
        "[Fit the confidence](prediction.md#confidence) to the sites' validation images",
        read_if=lambda s: s.protocol != "unlabelled" and not s.dp_epsilon,
    )
    flag_unfamiliar: bool = setting(
        True,
        "Whether the model flags [unfamiliar images](prediction.md#unfamiliar-images)",
    )
    estimate_new_site: bool = setting(
        True,
        "Whether to estimate [the score at a new site](evaluation.md#what-to-expect-at-a-new-site)",
        read_if=lambda s: s.protocol == "unseen" and s.solves_head and not s.is_protected,
    )
    reuse_features: bool = setting(
        True,
        "Measure a site's own model by [the shared model's features](speed.md#less-work)",
        read_if=lambda s: s.assesses,
    )

    @property
    def is_dense(self) -> bool:
        """Whether the task has an answer for every pixel."""
        return self.task == SEGMENTATION

    @property
    def keeps_last_round(self) -> bool:
        """Whether the last round is kept, whatever the validation says.

        Rounds that different sites scored, or that no site can score, cannot be compared.
        """
        return self.select_by == "last" or self.client_fraction < 1 or self.protocol == "unlabelled"

    def sites_a_round(self, sites: int) -> int:
        """How many of so many `sites` are drawn for each round."""
        return max(1, round(self.client_fraction * sites))
