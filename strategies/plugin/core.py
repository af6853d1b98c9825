"""ELMA and DRIFT for any model. Both of Flower's APIs run this, and it knows neither."""

from collections.abc import Mapping, Sequence

import numpy as np
from safetensors import numpy as safetensors

from scope_flwr.algorithms import Arrays, elma
from scope_flwr.algorithms.aggregation import Upload, aggregate
from scope_flwr.errors import ScopeError
from scope_flwr.protocol.checks import Refused, check_arrays, decoded
from scope_flwr.protocol.plugin import ACCURACY, MOMENTS, TARGETS
from scope_flwr.strategies.plugin.attendance import TRAIN, Attendance
from scope_flwr.strategies.plugin.experts import Experts, layer_list
from scope_flwr.strategies.plugin.replies import NodeReply, is_number


class Core:
    """`begin` takes the model that a round sends out, and `finish` returns the next one."""

    def __init__(
        self,
        attendance: Attendance,
        expert_layers: Sequence[elma.ExpertAxes],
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
        self.attendance = attendance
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

    def finish(self, number: int, replies: Sequence[NodeReply]) -> tuple[Arrays, list[NodeReply]]:
        """Return the new model, and the replies that went into it."""
        if not self._sent:
            raise ScopeError("A round must be configured before it is aggregated.")
        usable = self.attendance.settle(number, TRAIN, replies, self._check)
        experts = self._experts
        merged = aggregate(
            [
                Upload(
                    experts.stack(one.arrays), one.count, one.fields.get(ACCURACY, 0), one.moments
                )
                for one in usable
            ],
            experts.layers or None,
            experts.stack(self._sent),
            temperature=self._temperature,
            seed=self._seed,
            round=number,
        )
        if merged.targets:
            self._targets = {TARGETS: safetensors.save(merged.targets)}
        if merged.anchor is not None:
            report = self.attendance.reports[-1]
            report.anchor = usable[merged.anchor].site
            for reply, orders in zip(usable, merged.orders, strict=True):
                report.orders[reply.site] = {name: order.tolist() for name, order in orders.items()}
        return experts.unstack(merged.model), usable

    def _check(self, reply: NodeReply) -> None:
        check_arrays("array", reply.arrays, self._sent)
        if self._experts.layers:
            accuracy = reply.require(ACCURACY)
            if not (is_number(accuracy) and 0 <= accuracy <= 1):
                raise Refused(f"'{ACCURACY}' must be from 0 to 1, not {accuracy!r}")
        if self._moments:
            packed = reply.require(MOMENTS)
            reply.moments = decoded(f"'{MOMENTS}'", lambda: safetensors.load(packed))
            check_arrays("moment", reply.moments, self._moments)
