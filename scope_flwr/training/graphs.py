"""Replay a function of tensors as one CUDA graph, in place of hundreds of kernel launches."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")

WARM_UP_CALLS = 2  # the first calls compile and allocate, which a capture must not do


class Graphed(Generic[Result]):
    """Captures one call of `function`, and replays it on new inputs of the same shapes.

    `function` must not change its arguments, nor wait for the GPU. A warm-up calls it too. Each
    call overwrites the tensors that the last call returned. So may a call of another graph with
    the same `pool`.
    """

    def __init__(
        self, function: Callable[..., Result], inputs: Sequence[Tensor], pool: Any = None
    ) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        # Whether this client or an earlier one paid for the warm-up must not change its noise.
        with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(WARM_UP_CALLS):
                    function(*self._inputs)
            torch.cuda.current_stream().wait_stream(side)
        # "thread_local" lets the prefetching thread pin memory during the capture.
        # The outer block restores the stream, which a capture that fails would leave switched.
        capture = torch.cuda.graph(self._graph, pool, side, capture_error_mode="thread_local")
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        before = generator.clone_state()
        try:
            with torch.cuda.stream(side), capture:
                self._result = function(*self._inputs)
        except RuntimeError:
            generator.graphsafe_set_state(before)  # torch 2.11 leaves it in capture mode
            raise

    @property
    def pool(self) -> Any:
        """Its memory, which another graph can share."""
        return self._graph.pool()

    def __call__(self, *inputs: Tensor) -> Result:
        for static, tensor in zip(self._inputs, inputs, strict=True):
            static.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._result
