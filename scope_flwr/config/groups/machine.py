"""The devices that a run uses, and how it waits for its sites."""

import re
from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import Group, setting
from scope_flwr.config.groups.data import trains
from scope_flwr.config.groups.run import CLASSIFICATION

_NAME = r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}"
SITE_NAME = re.compile(_NAME)
SITE_NAMES = "distinct names of letters, digits, - and _, joined as in a+b+c"


def _has_class_sums(settings: Any) -> bool:
    """Whether sites with labels of their own add up their classes' frozen features."""
    has_sums = (settings.solves_head or settings.centres) and not settings.dp_epsilon
    is_labelled = settings.task == CLASSIFICATION and settings.protocol != "unlabelled"
    return bool(has_sums and is_labelled and settings.partition == "domain")


@dataclass(frozen=True)
class MachineSettings(Group):
    """All of these but `reply_groups` may change when a run is resumed."""

    title = "Machines"

    device: str = setting(
        "auto",
        "`auto` takes a GPU if there is one",
        choices=("auto", "cpu", "cuda"),
        may_change=True,
    )
    server_device: str | None = setting(
        None,
        "The server's device. `cpu` leaves the GPUs to the clients. Without it, the server "
        "follows `device`, but can do without a GPU",
        choices=("cpu", "cuda"),
        role="pace",
    )
    precision: str = setting(
        "auto",
        "[The precision](speed.md#the-fast-path) of the arithmetic. On a CPU that has bfloat16, "
        "`fast` uses it for answers too",
        choices=("auto", "fast", "float32", "bfloat16"),
        may_change=True,
    )
    compile: str = setting(
        "auto",
        "Whether training uses [`torch.compile`](speed.md#the-fast-path)",
        choices=("auto", "always", "never"),
        may_change=True,
        read_if=trains,
    )
    cuda_graphs: bool = setting(
        True,
        "Replay each training step as a CUDA graph",
        may_change=True,
        read_if=lambda s: s.comm and s.device != "cpu",
    )
    parallel_clients: int | None = setting(
        None,
        "The clients that train at once. Without it, as many as suit the machine",
        at_least=1,
        role="pace",
        read_if=lambda s: not s.sites,
    )
    cache_dir: str = setting(
        "auto", "The folder of the [image cache](data.md#the-cache)", free_text=True, role="place"
    )
    cache_gb: float = setting(
        50, "The most gigabytes that the cache may hold", above=0, role="pace"
    )
    sites: str | None = setting(
        None,
        "A [deployment](deployment.md)'s sites",
        pattern=(rf"{_NAME}(\+{_NAME})*", SITE_NAMES),
        may_change=True,  # only to let new sites join
        read_if=lambda s: s.sites,
    )
    quorum: float | None = setting(
        None,
        "The share of a round's sites that must give a usable reply. Without it, every client of "
        "a simulation, and more than half of a deployment's sites",
        above=0,
        at_most=1,
        may_change=True,
    )
    check_labels: bool = setting(
        True,
        "Stop if a site's classes seem to [carry each other's names](deployment.md#a-faulty-site)",
        role="pace",
        read_if=_has_class_sums,
    )
    reply_groups: int | None = setting(
        64,
        "With more sites than this, their replies are [added up](speed.md#many-clients) in this "
        "many groups as they arrive",
        at_least=1,
        read_if=lambda s: not s.secure_aggregation,
    )
    round_timeout: float = setting(21600, "Seconds to wait for a reply", above=0, role="pace")
    join_timeout: float = setting(
        600,
        "Seconds to wait for a deployed site to connect",
        above=0,
        role="pace",
        read_if=lambda s: s.sites,
    )

    @property
    def checks_labels(self) -> bool:
        """Whether the server looks for classes that carry each other's names."""
        return self.check_labels and _has_class_sums(self)

    @property
    def site_names(self) -> list[str]:
        """A deployment's sites in sorted order, or none for a simulation."""
        return sorted(self.sites.split("+")) if self.sites else []
