"""What a study must know of a backbone, found by its runner so that only that imports torch."""

import logging
import multiprocessing
import sys
from collections.abc import Hashable, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

from scope_flwr.config import VIT, Settings
from scope_flwr.files import write_json


class BackboneFacts(NamedTuple):
    """What checks a run's settings against its backbone, and names its folder.

    Attributes:
        sizes: The width, the depth and the text tower, if the backbone is frozen.
        weights: The fingerprint, and the mean and deviation that normalise the pixels.
    """

    sizes: Sequence[Any] | None
    weights: list[Any]


class Backbones:
    """Opens each of a study's backbones once, in this process."""

    def __init__(self) -> None:
        self._known: dict[Hashable, BackboneFacts] = {}

    def facts(self, settings: Settings) -> BackboneFacts:
        """Return the facts of the run's backbone, or raise a ScopeError if it cannot be used."""
        from scope_flwr.models.opening import backbone_key, open_backbone  # It imports torch.

        if (key := backbone_key(settings)) not in self._known:
            opened = open_backbone(settings)
            sizes = (opened.width, opened.depth, opened.text) if settings.network == VIT else None
            self._known[key] = BackboneFacts(sizes, [opened.fingerprint, opened.mean, opened.std])
        return self._known[key]


def write_facts(rows: Sequence[Settings], path: Path) -> None:
    """Write each row's facts, or an empty list if the launcher must open the backbones itself.

    A child does the work, since the threads that it starts would spoil this process for forking.
    """
    child = multiprocessing.get_context("fork").Process(target=_write, args=(rows, path))
    child.start()
    child.join()
    if not path.exists():
        write_json(path, [])


def _write(rows: Sequence[Settings], path: Path) -> None:
    logging.getLogger("scope_flwr").addHandler(heard := BufferingHandler(sys.maxsize))
    try:
        facts = list(map(Backbones().facts, rows))
    except Exception:  # The launcher will meet the same, and say why.
        return
    # Only the launcher can show a warning, or check a text tower.
    if not (heard.buffer or any(one.sizes and one.sizes[2] for one in facts)):
        write_json(path, facts)
