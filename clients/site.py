"""What a client is given of the site that it answers for."""

from dataclasses import dataclass

import numpy as np

from scope_flwr.privacy.ledger import Ledger
from scope_flwr.store.site_state import SiteState
from scope_flwr.training.batches import Images


@dataclass(frozen=True)
class Site:
    """One participant's images, stored state and rules.

    Attributes:
        name: The name by which the server knows it.
        classes: The run's classes, in the order of the head's rows.
        train: Its training images.
        val: Its validation images.
        state: The folder in which arrays last from one message to the next.
        process_images: The images that this process will train on in an epoch of every round.
        groups: A number for each training image's group, if any image has one.
        ledger: A real site's account of spent privacy, which outlasts the run.
        fewest_a_class: The fewest images of a class that it reports on.
        withholds: Whether it keeps the statistics of its small classes to itself.
    """

    name: str
    classes: list[str]
    train: Images
    val: Images
    state: SiteState
    process_images: int
    groups: np.ndarray | None = None
    ledger: Ledger | None = None
    fewest_a_class: int = 1
    withholds: bool = False
