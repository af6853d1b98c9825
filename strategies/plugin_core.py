"""ELMA and DRIFT for any model. Both of Flower's APIs run this, and it knows neither."""

from collections.abc import Mapping, Sequence

import numpy as np
from safetensors import numpy as safetensors

from scope_flwr.algorithms import Arrays, drift, elma
from scope_flwr.algorithms.averaging import weighted_mean
from scope_flwr.errors import ScopeError
from scope_flwr.seeding import derive_rng
from scope_flwr.strategies.plugin_experts import Experts, layer_list
from scope_flwr.strategies.plugin_replies import (
    ACCURACY,
    MOMENTS,
    Refused,
    Reply,
    check_arrays,
    is_number,
    read,
)
from scope_flwr.strategies.plugin_roster import TRAIN, Roster
from scope_flwr.wire import TARGETS


class Core:
    """`begin` takes the model that a round sends out, and `finish` returns the next one."""

    def __init__(
        self,
        roster: Roster,
        expert_layers: Sequence[elma.ExpertLayer],
        drift_features: Mapping[str, int] | None,
        elma_temp: float,
        seed: int,
    ) -> None:
        widths = drift_features or {}
        if not isinstance(widths, Mapping) or not all(
            isinstance(name, str) and isinstance(width, int) and width > 0
            for name, width in widths.items()
        ):
            raise ScopeError(f"drift_features must map names to widths, not {widths!r}.")
        if not (is_number(elma_temp) and elma_temp > 0):
            raise ScopeError(f"elma_temp must be above 0, not {elma_temp!r}.")
        if not isinstance(seed, int):
            raise ScopeError(f"seed must be an int, not {seed!r}.")
        self.roster = roster
        self.expert_layers, self.drift_features = layer_list(expert_layers), dict(widths)
        self._temperature, self._seed = elma_temp, seed
        self._moments = {
            f"{name}/{part}": np.zeros(width, np.float32)
            for name, width in widths.items()
            for part in ("mean", "var")
        }
        self._sent: Arrays = {}
        self._experts = Experts([], {})
        self._targets: dict[str, bytes] = {}

    def begin(self, number: int, model: Arrays) -> dict[str, bytes]:
        """Return what to add to the round's config."""
        if not model:
            raise ScopeError("The starting model has no arrays.")
        for name, array in model.items():
            if array.dtype.kind not in "fiub":
                raise ScopeError(f"'{name}' has type {array.dtype}, which cannot be averaged.")
            if np.isnan(array).any():
                raise ScopeError(f"'{name}' of the server's model holds NaN.")
        self._sent, self._experts = model, Experts(self.expert_layers, model)
        if number == 1:  # the same strategy may be started again
            self._targets = {}
        return self._targets

    def finish(self, number: int, replies: Sequence[Reply]) -> tuple[Arrays, list[Reply]]:
        """Return the new model, and the replies that went into it."""
        if not self._sent:
            raise ScopeError("A round must be configured before it is aggregated.")
        usable = self.roster.settle(number, TRAIN, replies, self._check)
        counts = [reply.count for reply in usable]
        if self._moments:
            targets = drift.targets([reply.moments for reply in usable], counts)
            self._targets = {TARGETS: safetensors.save(targets)}
        models = [self._experts.stack(reply.arrays) for reply in usable]
        if not self._experts.layers:
            return self._experts.unstack(weighted_mean(models, counts)), usable
        accuracies = [reply.fields[ACCURACY] for reply in usable]
        rng = derive_rng(self._seed, "anchor", number)
        anchor = elma.draw_anchor(accuracies, self._temperature, rng)
        previous = self._experts.stack(self._sent)
        merged = elma.merge(models, counts, self._experts.layers, anchor, previous)
        report = self.roster.reports[-1]
        report.anchor = usable[anchor].site
        for reply, orders in zip(usable, merged.orders, strict=True):
            report.orders[reply.site] = {name: order.tolist() for name, order in orders.items()}
        return self._experts.unstack(merged.model), usable

    def _check(self, reply: Reply) -> None:
        check_arrays("array", reply.arrays, self._sent)
        if self._experts.layers:
            accuracy = reply.require(ACCURACY)
            if not (is_number(accuracy) and 0 <= accuracy <= 1):
                raise Refused(f"'{ACCURACY}' must be from 0 to 1, not {accuracy!r}")
        if self._moments:
            packed = reply.require(MOMENTS)
            reply.moments = read(f"'{MOMENTS}'", lambda: safetensors.load(packed))
            check_arrays("moment", reply.moments, self._moments)
            for name in self.drift_features:
                if (reply.moments[f"{name}/var"] < 0).any():
                    raise Refused(f"'{name}' has a negative variance")
