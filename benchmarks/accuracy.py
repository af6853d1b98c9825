"""One whole run trained on the fast path, and again with the dense oracle's loss in its place."""

import tempfile
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch

from scope_flwr.clients.scope import ScopeClient
from scope_flwr.config import resolve
from scope_flwr.models.encoding import Encoding
from scope_flwr.simulation.run import simulate
from scope_flwr.training.step import Batch, BatchLosses
from tests.oracle import dense_forward, dense_objective


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    def run(**changes: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = resolve({**given, **changes, "output_dir": folder})
            return (simulate(settings).result() or {})["test_accuracy"]

    plain = {"precision": "float32", "compile": "never", "cuda_graphs": False}
    with mock.patch.object(ScopeClient, "objective", _dense_objective):
        oracle = run(**plain)
    return {"settings": dict(given), "fast_path": run(), "oracle": oracle}


def _dense_objective(client: ScopeClient, batch: Batch) -> BatchLosses:
    network, layout = client.network, client.network.vit.layout
    skipped = layout.adapter_shapes(s for s in layout.slots if network.vit.adapter(s).skipped)
    tensors = network.vit.tensors() | dict(network.named_parameters())
    values = {name: tensor for name, tensor in tensors.items() if name not in skipped}
    out = dense_forward(
        client.backbone, values, batch.pixels, layout.private_blocks, layout.avg_tokens, True
    )
    loss = dense_objective(*out, batch.labels, client.settings, client.log_prior, client.targets)
    return BatchLosses({"dense": loss}, Encoding(out[0], torch.stack(out[1])))
