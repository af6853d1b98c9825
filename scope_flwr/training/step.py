"""One training step's loss and gradients. Nothing in it waits for the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn import functional as F

from scope_flwr.algorithms import Arrays
from scope_flwr.config import Settings
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.adapter import balance_loss
from scope_flwr.models.block import run_block
from scope_flwr.training.augment import augment
from scope_flwr.training.graphs import Graphed
from scope_flwr.training.moments import drift_loss
from scope_flwr.training.runtime import Runtime, say_once

LOSS_NAMES = ("loss", "cross_entropy", "balance", "drift")


@dataclass(frozen=True)
class StepOptions:
    aux_loss_weight: float
    drift_lambda_mean: float
    drift_lambda_var: float
    scale_free: bool
    batch_size: int
    compiled: bool
    graphs: bool

    @classmethod
    def of(cls, settings: Settings, compiled: bool) -> "StepOptions":
        return cls(
            settings.aux_loss_weight,
            settings.drift_lambda_mean,
            settings.drift_lambda_var,
            settings.drift_form == "scale_free",
            settings.batch_size,
            compiled,
            settings.cuda_graphs,
        )


class StepResult(NamedTuple):
    losses: Tensor  # in the order of LOSS_NAMES
    gradients: tuple[Tensor | None, ...]  # in the order of model.trainable; None if unused
    features: Tensor  # shared blocks × batch × width
    served: Tensor  # shared adapters × experts: the tokens that each expert took


class TrainStep:
    """CE + λ_aux L_aux + L_DRIFT. Clients take turns with one step, each calling `begin` first."""

    def __init__(self, model: AdaptedViT, runtime: Runtime, options: StepOptions) -> None:
        self.model, self.runtime, self.options = model, runtime, options
        # A CUDA graph keeps reading the tensors it was captured with, so these change in place.
        self._log_prior = torch.zeros(model.layout.classes, device=model.device)
        self._targets = {
            name: torch.ones(shape, device=model.device)
            for name, shape in model.layout.moment_shapes().items()
        }
        self._drift_on = torch.zeros((), device=model.device)
        self._compiled = options.compiled
        self._capture = options.graphs and model.device.type == "cuda"
        self._graphs: dict[bool, Graphed[StepResult]] = {}

    def begin(self, class_counts: np.ndarray | None, targets: Arrays | None) -> None:
        """Set a client's class counts, for the balanced loss, and the round's DRIFT targets."""
        self._log_prior.zero_()
        if class_counts is not None:
            self._log_prior.copy_(torch.tensor(np.log1p(class_counts)))
        self._drift_on.fill_(1 if targets else 0)
        for name, target in self._targets.items():
            target.copy_(torch.tensor(targets[name] if targets else 1.0))

    def __call__(self, raw: Tensor, draws: Tensor, labels: Tensor, private: bool) -> StepResult:
        """`private=False` runs the private trunk's blocks bare, as an unseen site does."""
        inputs = (raw, draws, labels)
        if len(raw) != self.options.batch_size:  # a tiny client is not worth its own graph
            return self._compute(run_block, private, *inputs)
        if private in self._graphs:
            return self._graphs[private](*inputs)
        compute = functools.partial(self._compute_fast, private)
        if self._capture:
            try:
                self._graphs[private] = Graphed(compute, inputs)
                return self._graphs[private](*inputs)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                advice = "If this fails too, set cuda_graphs=false."
                say_once(f"Training without CUDA graphs: {_first_line(error)}. {advice}")
                self._capture = False
        return compute(*inputs)

    def _compute_fast(self, private: bool, *inputs: Tensor) -> StepResult:
        if self._compiled:
            try:
                # Torch keeps these per thread. The backward pass runs outside autocast.
                with (
                    torch._dynamo.config.patch(recompile_limit=64),
                    functorch_config.patch(backward_pass_autocast="off"),
                ):
                    return self._compute(_compiled_block(), private, *inputs)
            except torch._dynamo.exc.TorchDynamoException as error:
                say_once(f"Training without torch.compile: {_first_line(error)}")
                self._compiled = False
        return self._compute(run_block, private, *inputs)

    def _compute(
        self,
        block_fn: Callable[..., Any],
        private: bool,
        raw: Tensor,
        draws: Tensor,
        labels: Tensor,
    ) -> StepResult:
        model, layout, options = self.model, self.model.layout, self.options
        pixels = augment(raw, draws)
        adapters = model.adapters(layout.slots if private else layout.shared_slots)
        with self.runtime.autocast():
            out = model.run(model.embed(pixels), adapters, noisy=True, block_fn=block_fn)
            logits = model.logits(model.pooled(out.tokens))
        features = torch.stack(out.features).float()
        loads = torch.stack(out.loads) if out.loads else logits.new_zeros(0, 2, layout.experts)
        cross_entropy = F.cross_entropy(logits + self._log_prior, labels)
        balance = balance_loss(loads) if out.loads else logits.new_zeros(())
        drift = self._drift_on * drift_loss(
            features,
            self._targets["mean"],
            self._targets["var"],
            options.drift_lambda_mean,
            options.drift_lambda_var,
            options.scale_free,
        )
        loss = cross_entropy + options.aux_loss_weight * balance + drift
        gradients = torch.autograd.grad(loss, list(model.trainable.values()), allow_unused=True)
        return StepResult(
            torch.stack([loss, cross_entropy, balance, drift]).detach(),
            # A fused optimiser needs each gradient laid out like its parameter.
            tuple(None if gradient is None else gradient.contiguous() for gradient in gradients),
            features.detach(),
            loads[len(loads) - len(layout.shared_slots) :, 1].detach(),
        )


@functools.lru_cache(maxsize=1)
def cached_step(model: AdaptedViT, runtime: Runtime, options: StepOptions) -> TrainStep:
    return TrainStep(model, runtime, options)


@functools.cache
def _compiled_block() -> Callable[..., Any]:
    """All blocks share one compiled function: its variants are few, with or without adapters."""
    return torch.compile(run_block, dynamic=False)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
