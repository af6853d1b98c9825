"""One whole run trained on the fast path, and again with the dense oracle's loss in its place."""

import tempfile
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from scope_flwr.clients import scope
from scope_flwr.config import Settings, resolve
from scope_flwr.federation.simulation import simulate
from scope_flwr.training.augment import augment
from scope_flwr.training.step import StepResult, TrainStep
from tests.oracle import dense_forward, dense_objective


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    def run(**changes: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = resolve({**given, **changes, "output_dir": folder})
            return (simulate(settings).result() or {})["test_accuracy"]

    plain = {"precision": "float32", "compile": "never", "cuda_graphs": False}
    with mock.patch.object(scope, "cached_step", _oracle_step(resolve(given))):
        oracle = run(**plain)
    return {"settings": dict(given), "fast_path": run(), "oracle": oracle}


def _oracle_step(settings: Settings) -> Callable[..., TrainStep]:
    class OracleStep(TrainStep):
        def __call__(self, raw: Tensor, draws: Tensor, labels: Tensor, private: bool) -> StepResult:
            model, layout = self.model, self.model.layout
            hidden = {} if private else layout.adapter_shapes(layout.private_slots)
            values = {name: value for name, value in model.tensors.items() if name not in hidden}
            pixels = augment(raw, draws)
            out = dense_forward(
                model.backbone, values, pixels, layout.private_blocks, layout.avg_tokens, True
            )
            targets = self._targets if self._drift_on else None
            loss = dense_objective(*out, labels, settings, self._log_prior, targets)
            gradients = torch.autograd.grad(loss, list(model.trainable.values()), allow_unused=True)
            return StepResult(
                loss.detach().expand(4),
                tuple(None if own is None else own.contiguous() for own in gradients),
                torch.stack(out[1]).detach(),
                loss.new_ones(len(layout.shared_slots), layout.experts),
            )

    return OracleStep
