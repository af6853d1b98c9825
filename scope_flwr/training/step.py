"""One step's losses and gradients, with the fast path around them. Nothing waits for the device."""

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch._functorch import config as functorch_config

from scope_flwr.config import method_of
from scope_flwr.errors import SharedError
from scope_flwr.models.encoding import Encoding
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.graphs import Graphed
from scope_flwr.training.learner import Learner, Losses
from scope_flwr.training.runtime import first_line, is_out_of_memory, say_once, should_compile

# A capture costs about four ordinary steps, and lasts for one client's round.
GRAPH_REPAID_AT = 16


class Batch(NamedTuple):
    """One step's augmented images.

    Attributes:
        pixels: Floats in [0, 1], as batch × 3 × size × size.
        labels: Each image's class, its findings or its mask.
    """

    pixels: Tensor
    labels: Tensor


class BatchLosses(NamedTuple):
    """What an objective gives. The step lowers the sum of `losses`."""

    losses: Losses
    encoding: Encoding | None = None  # if its moments and its experts' use are to be recorded


Objective = Callable[[Batch], BatchLosses]


class StepResult(NamedTuple):
    """What one step gives.

    Attributes:
        losses: Each term, and their sum as "loss".
        gradients: In the order of the network's parameters.
        blocks: A ViT's summaries, as shared blocks × batch × width.
        served: The tokens that each expert took, as shared adapters × experts.
    """

    losses: Losses
    gradients: tuple[Tensor | None, ...]
    blocks: Tensor | None
    served: Tensor | None


@dataclass(frozen=True)
class FastPath:
    """Whether steps run through torch.compile, and whether they are replayed as CUDA graphs."""

    compiles: bool = False
    graphs: bool = False

    @classmethod
    def of(cls, learner: Learner, images: int) -> "FastPath":
        """Choose for a process that will train on `images` images in all."""
        settings, work = learner.settings, images * learner.network.encoder.work
        on_gpu = learner.device.type == "cuda"
        return cls(
            should_compile(settings.compile, learner.runtime, work),
            on_gpu and settings.cuda_graphs and method_of(settings).graphs,
        )

    def over(self, steps: int) -> "FastPath":
        """Leave the graphs out if a round of that many steps would not repay their capture."""
        return replace(self, graphs=self.graphs and steps >= GRAPH_REPAID_AT)


class TrainStep:
    """Computes a batch's losses and gradients, by the fast path where that works.

    It serves one round of one client, since a graph keeps the tensors that it was captured with.
    """

    def __init__(
        self,
        learner: Learner,
        objective: Objective,
        fast: FastPath,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._learner, self._objective = learner, objective
        self._augmentation = augmentation or Augmentation.of(learner.settings)
        self._parameters = list(learner.network.parameters())
        # A graph would replay whatever a user's augmentation drew on the host the first time.
        self._compiles, self._captures = (
            fast.compiles,
            fast.graphs and not self._augmentation.custom,
        )
        self._graphs: dict[bool, Graphed[StepResult]] = {}

    def __call__(self, *inputs: Tensor, private: bool) -> StepResult:
        """Take the images' bytes, the augmentation's draws and the labels, and give the gradients.

        `private=False` skips the private adapters, as a site that took no part does.
        """
        if len(inputs[0]) != self._learner.settings.batch_size:  # not worth its own compiling
            return self._compute(private, *inputs)
        private = private or not self._learner.network.trunk
        compute = functools.partial(self._compute_fast, private)
        if self._captures and private not in self._graphs and not self._fits(private, inputs):
            # Each graph holds its own activations, so plain steps may fit where the graphs do not.
            # Sharing one stream would save that, but one graph's end can then free another's
            # cuBLAS workspace.
            say_once("Training without CUDA graphs: they do not fit in the GPU's memory.")
            self._captures = False
            self._graphs.clear()
            gc.collect()
            torch.cuda.empty_cache()
        return self._graphs.get(private, compute)(*inputs)

    def _fits(self, private: bool, inputs: tuple[Tensor, ...]) -> bool:
        """Capture a graph, and tell whether the memory was enough for that."""
        compute = functools.partial(self._compute_fast, private)
        try:
            with self._learner.network.restoring_statistics():
                pools = [graph.pool for graph in self._graphs.values()]
                self._graphs[private] = Graphed(compute, inputs, *pools)
        except RuntimeError as error:
            # Ending a capture that has failed can raise an error of its own.
            if any(map(is_out_of_memory, filter(None, [error, error.__context__]))):
                return False
            advice = "If this fails too, set cuda_graphs=false."
            say_once(f"Training without CUDA graphs: {first_line(error)}. {advice}")
            self._captures = False
        return True

    def _compute_fast(self, private: bool, *inputs: Tensor) -> StepResult:
        if self._compiles:
            try:
                with self._compiling():
                    return self._compute(private, *inputs)
            except torch._dynamo.exc.TorchDynamoException as error:
                say_once(f"Training without torch.compile: {first_line(error)}")
                self._compiles = False
        return self._compute(private, *inputs)

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        encoder = self._learner.network.encoder
        encoder.compiles = True
        try:
            # Torch keeps these per thread. The backward pass runs outside autocast.
            with (
                torch._dynamo.config.patch(recompile_limit=64),
                functorch_config.patch(backward_pass_autocast="off"),
            ):
                yield
        finally:
            encoder.compiles = False

    def _compute(self, private: bool, *inputs: Tensor) -> StepResult:
        network, batch = self._learner.network, Batch(*self._augmentation(*inputs))
        with network.with_trunk(private):
            losses, encoding = self._objective(batch)
        _check_terms(losses)
        loss = torch.stack(list(losses.values())).sum()
        gradients = torch.autograd.grad(loss, self._parameters, allow_unused=True)
        blocks, loads = (encoding.blocks, encoding.loads) if encoding else (None, None)
        return StepResult(
            {name: term.detach() for name, term in (losses | {"loss": loss}).items()},
            # A fused optimiser needs each gradient laid out like its parameter.
            tuple(None if gradient is None else gradient.contiguous() for gradient in gradients),
            None if blocks is None else blocks.detach(),
            None if loads is None else loads[len(loads) - len(network.shared_slots) :, 1].detach(),
        )


def _check_terms(losses: Losses) -> None:
    for name, term in losses.items():
        if not isinstance(term, Tensor) or term.ndim:
            given = tuple(term.shape) if isinstance(term, Tensor) else type(term).__name__
            raise SharedError(f"The loss '{name}' must be a tensor of one number, not {given}.")
