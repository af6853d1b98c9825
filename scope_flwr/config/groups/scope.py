"""SCOPE's own parts: the private trunk, DRIFT, ELMA and L-TTA."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import BY_RECIPE, Group, setting


def _drifts(s: Any) -> bool:
    return bool(s.do_drift)


def _blends(s: Any) -> bool:
    return bool(s.ttablend_target != "none")


@dataclass(frozen=True)
class ScopeSettings(Group):
    """[SCOPE](scope.md) has the formulas."""

    title = "SCOPE's training"
    listed_as = "scope_training"

    private_blocks_count: int = setting(
        BY_RECIPE, "The number of first blocks whose adapters never leave their site", at_least=0
    )
    private_dropout: float = setting(
        BY_RECIPE,
        "The share of steps that skip the private adapters",
        at_least=0,
        at_most=0.9,
        read_if=lambda s: s.private_blocks_count,
    )
    do_drift: bool = setting(True, "Pull each site's feature moments towards the common ones")
    drift_lambda_mean: float = setting(
        BY_RECIPE, "The weight of the pull on the mean", at_least=0, read_if=_drifts
    )
    drift_lambda_var: float = setting(
        BY_RECIPE, "The weight of the pull on the variance", at_least=0, read_if=_drifts
    )
    drift_form: str = setting(
        BY_RECIPE,
        "The form of DRIFT's loss. `raw` is the published one",
        choices=("scale_free", "raw"),
        read_if=_drifts,
    )
    moments: str = setting(
        BY_RECIPE,
        "Whether the moments come from the last epoch's batches, or from a further pass without "
        "augmentation",
        choices=("running", "exact"),
        read_if=lambda s: s.shares_moments,
    )
    avg_tokens: bool = setting(
        False,
        "Take the moments of the mean token in place of the class token",
        read_if=lambda s: s.shares_moments,
    )
    agg_strategy: str = setting(
        "elma",
        "Whether ELMA matches the experts before they are combined",
        choices=("elma", "fedavg"),
    )
    elma_at: str = setting(
        "server",
        "Where ELMA runs. With `sites`, each site matches its experts to those that it was sent",
        choices=("server", "sites"),
        read_if=lambda s: s.agg_strategy == "elma",
    )
    elma_temp: float = setting(
        0.5,
        "Lower makes the most accurate client the anchor more often",
        above=0,
        read_if=lambda s: s.agg_strategy == "elma" and s.elma_at == "server",
    )


@dataclass(frozen=True)
class AdaptationSettings(Group):
    """These steer [L-TTA](scope.md#a-round), which blends the sites' adapters for a new site."""

    title = "SCOPE's test-time adaptation"
    listed_as = "scope_adaptation"

    ttablend_target: str = setting(
        "layer_wise",
        "How the sites' adapters are blended. `shared` uses the last block's weights everywhere, "
        "and `both` blends the private adapters too",
        choices=("layer_wise", "shared", "both", "none"),
    )
    release_private_trunk: bool = setting(
        False,
        "The simulated sites' consent to `both`. A deployed site gives its own",
        read_if=lambda s: s.ttablend_target == "both",
    )
    tta_scope: str = setting(
        BY_RECIPE,
        "Whether there is one blend for all the images, or one for each batch",
        choices=("target", "batch"),
        read_if=_blends,
    )
    domain_tracker: str = setting(
        "offline_cosine_muvar",
        "`offline_cosine` compares features without dividing them by the sites' deviations",
        choices=("offline_cosine_muvar", "offline_cosine"),
        read_if=_blends,
    )
    normalize_features: bool = setting(
        True, "false has the same effect as `domain_tracker=offline_cosine`", read_if=_blends
    )
    batch_agg_type: str = setting(
        "pre_similarity",
        "Compare the images' mean with each site, or compare each image and then average",
        choices=("pre_similarity", "post_similarity"),
        read_if=_blends,
    )
    inv_temp: float = setting(
        2, "Higher gives the most similar site more of the blend", at_least=0, read_if=_blends
    )
    blend_margin: float = setting(
        BY_RECIPE,
        "How far some site's share must exceed an even one for the adapters to be blended. With "
        "0.1, one of three sites needs 36.7%",
        at_least=0,
        read_if=lambda s: s.may_skip_blend,
    )

    @property
    def blends(self) -> bool:
        """Whether a new site gets a blend of the sites' adapters, which is L-TTA."""
        return _blends(self)

    @property
    def may_skip_blend(self) -> bool:
        """Whether `blend_margin` applies. With `both`, only the blend holds the private trunks."""
        return self.ttablend_target in ("layer_wise", "shared") and self.tta_scope == "target"
