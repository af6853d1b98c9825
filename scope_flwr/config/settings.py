"""All of a run's settings under their flat keys, and the rules that tie several together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scope_flwr.config import groups
from scope_flwr.config.groups import SHARED
from scope_flwr.config.groups.data import NO_DATASET
from scope_flwr.config.groups.machine import SITE_NAMES
from scope_flwr.config.groups.run import FROM_TIMM, VIT
from scope_flwr.config.method import Traits
from scope_flwr.config.steps import planned_images
from scope_flwr.errors import ScopeError

PLACES = tuple(key for key, declared in SHARED.items() if declared.role == "place")
PACE = (*(key for key, declared in SHARED.items() if declared.role == "pace"), "cache_dir")


@dataclass(frozen=True)
class Settings(
    groups.MachineSettings,
    groups.PrivacySettings,
    groups.ServerTrainingSettings,
    groups.AdaptationSettings,
    groups.ScopeSettings,
    groups.TrainingSettings,
    groups.BackboneSettings,
    groups.ModelSettings,
    groups.AugmentationSettings,
    groups.ScanSettings,
    groups.ReadingSettings,
    groups.DataSettings,
    groups.RunSettings,
):
    """The shared groups, and the settings that methods declare, each as an attribute."""

    of_methods: tuple[tuple[str, Any], ...] = field(kw_only=True)
    traits: Traits = field(kw_only=True)

    @classmethod
    def of(cls, values: dict[str, Any], traits: Traits) -> "Settings":
        """Build the settings from flat `values`, without checking them. `resolve` does that."""
        shared = {key: value for key, value in values.items() if key in SHARED}
        others = sorted(item for item in values.items() if item[0] not in SHARED)
        return cls(**shared, of_methods=tuple(others), traits=traits)

    def __getattr__(self, key: str) -> Any:
        try:
            return dict(self.__dict__["of_methods"])[key]
        except KeyError:
            raise AttributeError(
                f"There is no setting '{key}'. A method declares its own under `settings:`."
            ) from None

    def as_dict(self) -> dict[str, Any]:
        """Every setting by its flat key, as settings.yaml stores them."""
        return {key: getattr(self, key) for key in SHARED} | dict(self.of_methods)

    def replace(self, **changes: Any) -> "Settings":
        """A copy with `changes`, which are neither converted nor checked."""
        return Settings.of(self.as_dict() | changes, self.traits)

    @property
    def network_name(self) -> str:
        """The name by which messages call what is trained or adapted."""
        if self.backbone and self.network == VIT:
            return self.backbone
        return self.model if self.network in (VIT, *FROM_TIMM) else self.network

    @property
    def shares_moments(self) -> bool:
        """Whether the sites upload feature moments, which only DRIFT and L-TTA read."""
        return self.do_drift or self.blends

    @property
    def corrects(self) -> bool:
        """Whether a new site's unlabelled images correct the answers.

        A model that blends is meant for an unseen site under any protocol.
        """
        return self.tta_correction and (self.protocol == "unseen" or self.blends)

    @property
    def centres(self) -> bool:
        """Whether sites remove their style, which needs the closed-form head's class means."""
        fits = self.protocol == "unseen" and self.head_init == "ridge"
        return self.site_centring and fits and "site_centring" in self.traits.reads

    @property
    def assesses(self) -> bool:
        """Whether the sites measure the chosen global model at the close."""
        wanted = self.centres or self.calibrate or self.flag_unfamiliar or self.estimates
        return wanted and self.has_one_model and not self.dp_epsilon

    @property
    def has_one_model(self) -> bool:
        """Whether one global model serves every site, a new one too."""
        return self.protocol == "unseen" and self.traits.name != "local"

    @property
    def estimates(self) -> bool:
        """Whether each site is scored by a head solved without it, as a guide to a new site.

        That says nothing if other sites hold images of the same domain.
        """
        apart = self.partition == "domain" and self.clients_per_domain == 1
        return self.estimate_new_site and apart and self.solves_head and not self.is_protected

    @property
    def solves_head(self) -> bool:
        """Whether the run begins by solving the closed-form head."""
        return self.head_init == "ridge" and not self.init_from

    @property
    def fixes_length(self) -> bool:
        """Whether the features are scaled to one length before the head.

        A text head compares directions, and differential privacy needs a bound.
        """
        return self.head_init == "text" or self.dp_epsilon is not None

    @property
    def matches_at_sites(self) -> bool:
        """Whether the sites, and not the server, put their experts into ELMA's order."""
        return self.agg_strategy == "elma" and self.elma_at == "sites"

    @property
    def adapts(self) -> bool:
        """Whether the model changes in any way when it is given a whole new site's images."""
        has_users = bool(self.adaptation) and self.protocol == "unseen"
        return self.blends or self.corrects or self.centres or has_users

    def round_steps(self, images: int, classes: int) -> int:
        """The batches of a round, at a site with that many training images."""
        if self.plans_steps:
            return -(-planned_images(images, classes) // self.batch_size)
        return self.local_steps or (self.local_epochs or 1) * -(-images // self.batch_size)

    def with_fitted(self, fitted: Mapping[str, Any]) -> "Settings":
        """Take from `fitted` the settings that a run's data decides, where it has them."""
        return self.replace(**{key: fitted[key] for key in ("window", "views") if key in fitted})

    def on_server(self) -> "Settings":
        """The settings with the server's own device.

        `device=cuda` is for the clients, since a cluster's login node may have no GPU.
        """
        device = self.server_device or ("auto" if self.device == "cuda" else self.device)
        return self if device == self.device else self.replace(device=device)

    def without_adaptation(self) -> "Settings":
        """The settings under which each image is answered alone."""
        return self.replace(
            ttablend_target="none", tta_correction=False, site_centring=False, adaptation=None
        )

    def without_places(self) -> "Settings":
        """The settings as a site is sent them, without the coordinator's paths."""
        model = "a-local-file" if Path(self.model).is_absolute() else self.model
        places = dict.fromkeys(PLACES, "") | {"init_from": self.init_from and "an-earlier-run"}
        return self.replace(model=model, **places)

    def check_together(self) -> None:
        """Raise a ScopeError for the first pair of values that is not allowed."""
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
        if self.comm == 0 and (self.head_init == "random" or self.protocol == "unlabelled"):
            raise ScopeError(
                "comm=0 trains nothing, so it needs head_init=ridge or text, and labelled sites."
            )
        if self.head_init != "random" and self.network != VIT:
            raise ScopeError(
                f"head_init={self.head_init} needs the frozen features of network={VIT}."
            )
        if self.init_from and (not self.comm or self.protocol != "unseen"):
            raise ScopeError(
                "init_from needs rounds to train in, and the one global model of protocol=unseen."
            )
        if self.is_dense and (self.views or self.has_attention):
            raise ScopeError(f"task={self.task} learns the masks of single images, not of scans.")
        if self.has_attention and not self.comm:
            raise ScopeError(
                "view_pooling=attention is learnt in rounds. To leave the backbone frozen, give "
                "method=fedavg adapter_blocks=none."
            )
        if self.head_init == "text" and self.protocol == "unlabelled":
            raise ScopeError("head_init=text does not go with protocol=unlabelled.")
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
        if len({name.lower() for name in self.site_names}) < len(self.site_names):
            raise ScopeError(f"sites={self.sites} is not allowed: it must be {SITE_NAMES}.")
        if self.release_private_trunk:
            raise ScopeError(
                "In a deployment only a site can consent to release its private trunk, "
                "in its node config. Leave release_private_trunk out."
            )
        simulated: dict[str, Any] = {"clients_per_domain": 1, "partition": "domain"}
        simulated |= dict.fromkeys(("test_domain", "source_domains", "max_test_images"))
        if self.protocol != "unlabelled":  # whose server has images of its own
            simulated |= {"dataset": NO_DATASET, "data_dir": None, "layout": None}
            simulated |= {key: "auto" for key in SHARED if key.endswith("_column")}
            simulated |= {"mask_classes": None, "ignore_value": "auto"}
            simulated |= dict.fromkeys(("blank_means", "uncertain_means", "raters"), "auto")
            simulated |= dict.fromkeys(("mask_overlap", "mask_boxes"), "auto")
            simulated |= dict.fromkeys(("unlisted_images", "run_lengths"), "auto")
            simulated |= dict.fromkeys(("mask_source", "mask_values", "mask_orientation"), "auto")
        for key, unset in simulated.items():
            if getattr(self, key) != unset:
                raise ScopeError(
                    f"{key} has no place in a deployment, where each site's node config names "
                    "its own images, and says how to read them."
                )
