"""How the sites' models combine into the next global one, as `aggregator=` chooses.

To add a built-in one, write its class here, put it into `_BUILT_IN`, and add its name to
`AGGREGATORS` in scope_flwr/config/extensions.py.
"""

import inspect
import math
from typing import Any, ClassVar

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.config.extensions import AGGREGATORS
from scope_flwr.errors import ScopeError, explain
from scope_flwr.strategies.aggregation import Round


class Aggregator:
    """Turns a `Round` into the next global model. This base class takes the weighted mean.

    A user's aggregator is any function or class that can be called with a `Round`. It may have
    `needs_each_upload` and `tamed` too.
    """

    # Whether it reads `round.models`. If it does, the sites' uploads cannot be summed first.
    needs_each_upload: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __call__(self, round: Round) -> Arrays:
        """Return the next global model, with the names and shapes of a site's."""
        return round.mean()

    def tamed(self, uploads: list[Arrays]) -> list[Arrays] | None:
        """Return each site's arrays without the values that this aggregator would not trust.

        SCOPE builds DRIFT's targets and L-TTA's library from these. With None, the library has
        the global model for every site.
        """
        return uploads


class TrimmedMean(Aggregator):
    """For each value, drop the lowest and highest sites' and average the rest (Yin et al., 2018).

    Every site counts once, or one could outvote the others by claiming many images.
    """

    needs_each_upload = True

    def dropped(self, sites: int) -> int:
        """The number of sites to drop at each end: `trim_share` of them, rounded up."""
        return min(math.ceil(round(self.settings.trim_share * sites, 6)), (sites - 1) // 2)

    def __call__(self, round: Round) -> Arrays:
        models = round.models
        return {name: self._kept(models, name).mean(axis=0, dtype=np.float64) for name in models[0]}

    def tamed(self, uploads: list[Arrays]) -> list[Arrays]:
        """Move each dropped value to the nearest one that is kept."""
        ends = {name: self._kept(uploads, name)[[0, -1]] for name in uploads[0]}
        return [{name: np.clip(one[name], *ends[name]) for name in one} for one in uploads]

    def _kept(self, uploads: list[Arrays], name: str) -> np.ndarray:
        dropped = self.dropped(len(uploads))
        return np.sort([one[name] for one in uploads], axis=0)[dropped : len(uploads) - dropped]


class Median(TrimmedMean):
    """The median of each value over the sites, which is the most that can be trimmed."""

    def dropped(self, sites: int) -> int:
        return (sites - 1) // 2


class _UsersAggregator(Aggregator):
    """Stands for the function or object that `aggregator=` names."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._rule, self._has_read_models = AGGREGATORS.built(settings), False
        try:
            inspect.signature(self._rule).bind("round")
        except (TypeError, ValueError):
            raise ScopeError(
                f"aggregator={settings.aggregator} must be callable with one argument, the round. "
                "The sites' arrays are `round.models`, and their images `round.counts`."
            ) from None

    def __call__(self, round: Round) -> Arrays:
        reads_before = round.reads_of_models
        try:
            model: Arrays = self._rule(round)
        except ScopeError:
            raise
        except Exception as error:  # A user's code can raise anything.
            cause = explain(error)
            raise ScopeError(f"aggregator={self.settings.aggregator} failed. {cause}") from error
        self._has_read_models = round.reads_of_models > reads_before
        return model

    def tamed(self, uploads: list[Arrays]) -> list[Arrays] | None:
        """A rule that looked at each site may have left one out, and only it knows which."""
        if hasattr(self._rule, "tamed"):
            return list(self._rule.tamed(uploads))
        return None if self._has_read_models else uploads


_BUILT_IN: dict[str, type[Aggregator]] = {
    "mean": Aggregator,
    "median": Median,
    "trimmed_mean": TrimmedMean,
}


def aggregator_of(settings: Settings) -> Aggregator:
    """Build the aggregator that the settings name."""
    return _BUILT_IN.get(settings.aggregator, _UsersAggregator)(settings)


def needs_each_upload(name: str) -> bool:
    """Whether the aggregator that `aggregator=name` means says that it reads each site's model."""
    aggregator: Any = _BUILT_IN.get(name) or AGGREGATORS.imported(name)
    return bool(getattr(aggregator, "needs_each_upload", False))
