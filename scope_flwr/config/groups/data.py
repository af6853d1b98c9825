"""Which images each client gets, and how they are varied in training."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import BY_RECIPE, Group, setting

NO_DATASET = "sites"  # a deployment's `dataset`
PIXEL_RULE = 3  # raise it, and keep the earlier rule, when the same file would give other pixels


def has_data(s: Any) -> bool:
    """Say whether a run reads a data set itself. In a deployment, only the sites may do so."""
    return bool(s.dataset != NO_DATASET)


@dataclass(frozen=True)
class DataSettings(Group):
    """[Data](data.md) has the layouts and the rules for splitting."""

    title = "Data"

    dataset: str = setting(
        "demo",
        "A path, a hub id, `pacs`, `officehome`, `vlcs` or `demo`",
        free_text=True,
        role="place",
        read_if=has_data,
    )
    data_dir: str | None = setting(
        None,
        "Your copy of a named set, or where a list's images are",
        free_text=True,
        role="place",
        read_if=has_data,
    )
    test_domain: str | None = setting(
        None,
        "The held-out domain. Without it, every domain trains",
        names_domain=True,
        read_if=lambda s: s.protocol == "unseen" and not s.sites,
    )
    source_domains: str | None = setting(
        None,
        "The domains that clients hold, as in `photo+sketch`. Without it, all the others",
        names_domain=True,
        read_if=lambda s: not s.sites,
    )
    source_domain: str | None = setting(
        None,
        "With `protocol=unlabelled`, the labelled domain that the server holds",
        names_domain=True,
        read_if=lambda s: s.protocol == "unlabelled",
    )
    num_classes: int | None = setting(
        None,
        "The number of classes, which only `cost` needs. A run checks it against the data",
        at_least=2,
    )
    clients_per_domain: int = setting(
        1,
        "The number of clients that share each domain evenly",
        at_least=1,
        read_if=lambda s: s.partition == "domain" and not s.sites,
    )
    partition: str = setting(
        "domain",
        "How the images are [dealt to the clients](data.md#partitions-by-label)",
        choices=("domain", "dirichlet", "pathological"),
        read_if=lambda s: not s.sites,
    )
    num_clients: int = setting(
        100,
        "The number of clients, unless `partition=domain`",
        at_least=1,
        read_if=lambda s: s.partition != "domain",
    )
    dirichlet_beta: float = setting(
        0.3,
        "Lower makes the clients' mixes of classes differ more",
        above=0,
        read_if=lambda s: s.partition == "dirichlet",
    )
    classes_per_client: int = setting(
        2,
        "Each client's number of classes, with `partition=pathological`",
        at_least=1,
        read_if=lambda s: s.partition == "pathological",
    )
    val_fraction: float = setting(
        0.1,
        "Each client's validation share, where the data gives none",
        above=0,
        at_most=0.5,
        read_if=lambda s: not s.dp_epsilon,
    )
    test_fraction: float = setting(
        0.2,
        "Each client's test share, where no domain is held out and the data gives none",
        above=0,
        at_most=0.5,
        read_if=lambda s: s.protocol != "unseen" and not s.sites,
    )
    max_per_class: int | None = setting(
        None, "A cap on the images of each class in each training domain", at_least=1
    )
    max_train_images: int | None = setting(
        None, "A cap on the images of each training domain, validation included", at_least=1
    )
    max_test_images: int | None = setting(
        None,
        "A cap on the scored images of each domain, which are drawn without their labels",
        at_least=1,
        read_if=lambda s: not s.sites and (s.partition == "domain" or s.protocol != "per_site"),
    )
    group_pattern: str | None = setting(
        None, "A regular expression that finds a patient or object in a file name", free_text=True
    )
    skip_bad_images: bool = setting(False, "Leave unreadable images out")
    image_size: int = setting(
        224,
        "The images' side in pixels. A ViT needs a multiple of its patch size",
        at_least=8,
        at_most=2048,
    )
    channels: str = setting(
        "auto",
        "The [channels or pages](data.md#channels-and-pages) that the model sees, as in `1+2+4`",
        choices=("auto", "all"),
        pattern=(r"[1-9]\d{0,2}(\+[1-9]\d{0,2})*", "numbers from 1, joined by +"),
    )
    check_contrast: bool = setting(
        True,
        "Refuse a domain whose images are [nearly blank](data.md#the-check-on-contrast)",
        may_change=True,
    )
    pixel_rule: int = setting(
        PIXEL_RULE,
        "The version of the rules that turn files into pixels. A stored run or model keeps its own",
        at_least=2,
        at_most=PIXEL_RULE,
    )


def trains(s: Any) -> bool:
    """Say whether a run has any round of training."""
    return bool(s.comm)


@dataclass(frozen=True)
class AugmentationSettings(Group):
    """Augmentation makes random changes to the training images."""

    title = "Augmentation"

    augment: str = setting(
        BY_RECIPE,
        "[A policy](training.md#augmentation), `none`, or your own function. Every policy but "
        "`basic` has its own defaults for the next four settings",
        read_if=trains,
    )
    crop_min_area: float = setting(
        0.7,
        "The smallest random crop. 1 turns cropping off, and a policy's small turns with it",
        above=0,
        at_most=1,
        read_if=trains,
    )
    flip_prob: float = setting(
        BY_RECIPE,
        "The chance of a horizontal flip, which changes what digits and text mean",
        at_least=0,
        at_most=1,
        read_if=trains,
    )
    color_jitter: float = setting(
        0.4,
        "How far brightness, contrast, saturation and hue vary. 0 also turns off a policy's other "
        "changes of colour and light",
        at_least=0,
        at_most=0.5,
        read_if=trains,
    )
    greyscale_prob: float = setting(
        0.1, "The chance that an image is turned grey", at_least=0, at_most=1, read_if=trains
    )
