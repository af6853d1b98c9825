"""The type and the allowed values of every setting. The defaults are in conf/."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from scope_flwr.errors import ScopeError, suggest


@dataclass(frozen=True)
class _Rule:
    allows: Callable[[Any], object]
    complaint: Callable[[Any], str]


def _one_of(*choices: str) -> _Rule:
    return _Rule(choices.__contains__, lambda value: f"is not known. {suggest(value, choices)}")


def _at_least(low: float, most: float = math.inf) -> _Rule:
    wanted = f"at least {low}" if most == math.inf else f"from {low} to {most}"
    return _must_be(wanted, lambda value: low <= value <= most and math.isfinite(value))


def _above_zero(most: float = math.inf) -> _Rule:
    wanted = "above 0" if most == math.inf else f"above 0 and at most {most}"
    return _must_be(wanted, lambda value: 0 < value <= most and math.isfinite(value))


def _must_be(wanted: str, allows: Callable[[Any], object]) -> _Rule:
    return _Rule(allows, lambda _: f"is not allowed: it must be {wanted}.")


VIT = "vit_adapters"
NO_DATASET = "sites"  # a deployment's `dataset`
_BLOCKS = _must_be(
    "early, odd, none or block numbers from 1, such as 1+3+6",
    re.compile(r"early|odd|none|[1-9]\d*(\+[1-9]\d*)*").fullmatch,
)
SITE_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}", re.IGNORECASE | re.ASCII)
_SITES = _must_be(
    "distinct names of letters, digits, - and _, joined as in a+b+c",
    lambda value: (
        all(map(SITE_NAME.fullmatch, names := value.lower().split("+")))
        and len(set(names)) == len(names)
    ),
)
_AGGREGATION = _Rule(
    re.compile(r"elma|fedavg|[\w.]+:[\w.]+").fullmatch,
    lambda value: f"is not known. {suggest(value, ('elma', 'fedavg', 'module:function'))}",
)


@dataclass(frozen=True)
class Settings:
    """A run's settings, each described in docs/settings.md."""

    method: str
    recipe: Annotated[str, _one_of("tuned", "paper")]
    recipe_of: str
    network: str
    protocol: Annotated[str, _one_of("unseen", "per_site", "unlabelled")]
    seed: Annotated[int, _at_least(0, 2**32 - 1)]
    output_dir: str | None

    dataset: str
    data_dir: str | None
    test_domain: str | None
    source_domains: str | None
    source_domain: str | None
    num_classes: Annotated[int | None, _at_least(2)]
    clients_per_domain: Annotated[int, _at_least(1)]
    partition: Annotated[str, _one_of("domain", "dirichlet", "pathological")]
    num_clients: Annotated[int, _at_least(1)]
    dirichlet_beta: Annotated[float, _above_zero()]
    classes_per_client: Annotated[int, _at_least(1)]
    val_fraction: Annotated[float, _above_zero(0.5)]
    test_fraction: Annotated[float, _above_zero(0.5)]
    max_per_class: Annotated[int | None, _at_least(1)]
    max_test_images: Annotated[int | None, _at_least(1)]
    group_pattern: str | None
    skip_bad_images: bool
    image_size: Annotated[int, _at_least(8, 2048)]
    crop_min_area: Annotated[float, _above_zero(1)]
    flip_prob: Annotated[float, _at_least(0, 1)]
    color_jitter: Annotated[float, _at_least(0, 0.5)]
    greyscale_prob: Annotated[float, _at_least(0, 1)]

    model: str
    private_blocks_count: Annotated[int, _at_least(0)]
    adapter_blocks: Annotated[str, _BLOCKS]
    where: Annotated[str, _one_of("every_qkv", "every")]
    num_experts: Annotated[int, _at_least(1)]
    expert_rank: Annotated[int, _at_least(1)]
    pretrained: bool
    network_width: Annotated[int, _at_least(1)]
    network_depth: Annotated[int, _at_least(1)]
    train_rule: bool
    common_start: bool
    head_init: Annotated[str, _one_of("ridge", "random")]

    comm: Annotated[int, _at_least(0)]
    local_epochs: Annotated[int, _at_least(1)]
    batch_size: Annotated[int, _at_least(1)]
    local_steps: Annotated[int | None, _at_least(1)]
    client_fraction: Annotated[float, _above_zero(1)]
    optimizer: Annotated[str, _one_of("adamw", "sgd")]
    lr: Annotated[float, _above_zero()]
    relative_lr: bool
    head_lr_scale: Annotated[float, _at_least(0)]
    lr_policy: Annotated[str, _one_of("constant", "step", "cosine")]
    momentum: Annotated[float, _at_least(0, 0.999)]
    weight_decay: Annotated[float, _at_least(0)]
    balanced_loss: bool
    aux_loss_weight: Annotated[float, _at_least(0)]
    private_dropout: Annotated[float, _at_least(0, 0.9)]
    select_by: Annotated[str, _one_of("accuracy", "balanced_accuracy", "last")]
    validate_every: Annotated[int, _at_least(1)]
    test_every_round: bool

    do_drift: bool
    drift_lambda_mean: Annotated[float, _at_least(0)]
    drift_lambda_var: Annotated[float, _at_least(0)]
    drift_form: Annotated[str, _one_of("scale_free", "raw")]
    moments: Annotated[str, _one_of("running", "exact")]
    avg_tokens: bool
    agg_strategy: Annotated[str, _AGGREGATION]
    elma_temp: Annotated[float, _above_zero()]

    ttablend_target: Annotated[str, _one_of("layer_wise", "shared", "both", "none")]
    tta_scope: Annotated[str, _one_of("target", "batch")]
    tta_correction: bool
    release_private_trunk: bool
    domain_tracker: Annotated[str, _one_of("offline_cosine_muvar", "offline_cosine")]
    normalize_features: bool
    batch_agg_type: Annotated[str, _one_of("pre_similarity", "post_similarity")]
    inv_temp: Annotated[float, _at_least(0)]
    test_batch_size: Annotated[int, _at_least(1)]

    server_epochs: Annotated[int, _at_least(1)]
    server_optimizer: Annotated[str, _one_of("sgd", "adam")]
    server_lr: Annotated[float, _above_zero()]
    server_momentum: Annotated[float, _at_least(0, 0.999)]
    server_weight_decay: Annotated[float, _at_least(0)]

    kl_weight: Annotated[float, _at_least(0)]
    nce_weight: Annotated[float, _at_least(0)]
    nce_temp: Annotated[float, _above_zero()]
    global_head: bool
    head_width: Annotated[int, _at_least(1)]
    mix_min: Annotated[float, _at_least(0, 1)]
    mask_keep: Annotated[float, _above_zero(1)]
    mask_per: Annotated[str, _one_of("image", "site")]

    pretrain_epochs: Annotated[int, _at_least(1)]
    client_lr: Annotated[float, _above_zero()]
    self_training_weight: Annotated[float, _at_least(0)]
    mixture_weighting: bool
    mixture_components: Annotated[int | None, _at_least(1)]
    mixture_covariance: Annotated[str, _one_of("diag", "full")]
    pca_dim: Annotated[int, _at_least(1)]

    outer_optimizer: Annotated[str, _one_of("sgd", "adam")]
    outer_lr: Annotated[float | None, _above_zero()]

    embedding_size: Annotated[int, _at_least(1)]
    late_sites: str | None
    join_rounds: Annotated[int, _at_least(1)]

    prox_mu: Annotated[float, _at_least(0)]
    ga_step: Annotated[float, _at_least(0)]
    ga_centre: bool

    device: Annotated[str, _one_of("auto", "cpu", "cuda")]
    precision: Annotated[str, _one_of("auto", "float32", "bfloat16")]
    compile: Annotated[str, _one_of("auto", "always", "never")]
    cuda_graphs: bool
    parallel_clients: Annotated[int | None, _at_least(1)]
    sites: Annotated[str | None, _SITES]
    quorum: Annotated[float | None, _above_zero(1)]
    round_timeout: Annotated[float, _above_zero()]
    join_timeout: Annotated[float, _above_zero()]
    cache_dir: str
    cache_gb: Annotated[float, _above_zero()]

    def check(self) -> None:
        """Raise a ScopeError for the first value, or pair of values, that is not allowed."""
        for key, hint in get_type_hints(Settings, include_extras=True).items():
            value = getattr(self, key)
            for rule in getattr(hint, "__metadata__", ()):
                if value is not None and not rule.allows(value):
                    raise ScopeError(f"{key}={value} {rule.complaint(value)}")
        self._check_protocol()
        if self.sites:
            self._check_deployment()
        elif self.ttablend_target == "both" and not self.release_private_trunk:
            raise ScopeError(
                "ttablend_target=both uploads every client's private adapters. "
                "Consent to that with release_private_trunk=true."
            )
        if self.test_every_round and not self.test_domain:
            raise ScopeError("test_every_round=true needs a test_domain.")
        if self.test_every_round and self.ttablend_target == "both":
            raise ScopeError(
                "test_every_round=true cannot go with ttablend_target=both: "
                "only the chosen round's private trunks are released."
            )
        if self.comm == 0 and (self.head_init != "ridge" or self.protocol == "unlabelled"):
            raise ScopeError(
                "comm=0 trains nothing, so it needs head_init=ridge and labelled sites."
            )
        if self.head_init == "ridge" and self.network != VIT:
            raise ScopeError(f"head_init=ridge needs the frozen features of network={VIT}.")
        if self.outer_optimizer == "adam" and self.outer_lr is None:
            raise ScopeError("outer_optimizer=adam needs an outer_lr, such as 0.001.")
        if self.network == "focalnet" and self.image_size % 4:
            raise ScopeError("network=focalnet needs an image_size that is a multiple of 4.")

    def _check_protocol(self) -> None:
        for key, protocol in {"test_domain": "unseen", "source_domain": "unlabelled"}.items():
            if getattr(self, key) and self.protocol != protocol:
                raise ScopeError(
                    f"{key} belongs to protocol={protocol}, and method={self.method} runs here "
                    f"with protocol={self.protocol}."
                )
        if self.partition != "domain" and self.protocol == "unlabelled":
            raise ScopeError(
                f"partition={self.partition} divides by labels, which these sites lack."
            )
        if self.partition != "domain" and self.clients_per_domain > 1:
            raise ScopeError(
                f"partition={self.partition} takes num_clients, not clients_per_domain."
            )

    def _check_deployment(self) -> None:
        if self.release_private_trunk:
            raise ScopeError(
                "In a deployment only a site can consent to release its private trunk, "
                "in its node config. Leave release_private_trunk out."
            )
        simulated: dict[str, Any] = {"clients_per_domain": 1, "partition": "domain"}
        simulated |= dict.fromkeys(("test_domain", "source_domains", "max_test_images"))
        if self.protocol != "unlabelled":  # whose server has images of its own
            simulated |= {"dataset": NO_DATASET, "data_dir": None}
        for key, unset in simulated.items():
            if getattr(self, key) != unset:
                raise ScopeError(
                    f"{key} has no place in a deployment, where each site's node config names "
                    "its own images."
                )

    @property
    def keeps_last_round(self) -> bool:
        """Rounds that different sites scored, or that no site can score, cannot be compared."""
        return self.select_by == "last" or self.client_fraction < 1 or self.protocol == "unlabelled"

    @property
    def network_name(self) -> str:
        return self.model if self.network in (VIT, "resnet") else self.network

    @property
    def site_names(self) -> list[str]:
        return sorted(self.sites.split("+")) if self.sites else []

    @property
    def shares_moments(self) -> bool:
        """Moments leave a client only if DRIFT or L-TTA will read them."""
        return self.do_drift or self.ttablend_target != "none"

    def on_server(self) -> "Settings":
        """device=cuda is for the clients: a cluster's login node may have no GPU."""
        return dataclasses.replace(self, device="auto") if self.device == "cuda" else self

    def without_adaptation(self) -> "Settings":
        return dataclasses.replace(self, ttablend_target="none")

    def without_places(self) -> "Settings":
        """For a site, to which the coordinator's paths mean nothing."""
        model = "a-local-file" if Path(self.model).is_absolute() else self.model
        blank: dict[str, Any] = dict.fromkeys(PLACES, "")
        return dataclasses.replace(self, model=model, **blank)

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


TYPES: dict[str, Any] = get_type_hints(Settings)
# Free text, in which a comma is a character rather than a sweep.
TEXT_KEYS = ("dataset", "data_dir", "model", "output_dir", "cache_dir", "group_pattern")
PLACES = ("dataset", "data_dir", "output_dir", "cache_dir")
# These decide how a run goes, never what comes of it.
PACE = ("cache_dir", "cache_gb", "parallel_clients", "round_timeout", "join_timeout")
# What a run may change when it goes on. Fingerprints make sure that moved files are the same.
MAY_CHANGE = (
    *("comm", "quorum", "round_timeout", "join_timeout", *PLACES, "model", "cache_gb"),
    *("device", "precision", "compile", "cuda_graphs", "parallel_clients"),
    *("sites", "late_sites"),  # only to let new sites join
)
