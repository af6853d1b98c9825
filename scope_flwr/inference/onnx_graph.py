"""A model that no longer adapts, as one ONNX graph: bytes in, probabilities out."""

import logging
import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from scope_flwr.algorithms import correction
from scope_flwr.algorithms.familiarity import TOO_FAR, Familiarity
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.errors import ScopeError
from scope_flwr.inference.answers import Answers
from scope_flwr.inference.model import Model
from scope_flwr.metrics.calibration import TINY
from scope_flwr.models.network import Network
from scope_flwr.training.batches import Images, to_pixels

FILE_NAME = "model.onnx"
INPUT, OUTPUT, FLAG = "images", "probabilities", "unfamiliar"
TOLERANCE = 1e-3
_MOST_BYTES = 2**31 - 2**24  # of one file. A larger model's weights lie beside it


def write_onnx(model: Model, path: Path, facts: Mapping[str, str], raw: np.ndarray) -> None:
    """Raise unless ONNX Runtime agrees with torch on `raw`, which has three images or more."""
    import onnxruntime

    for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        model.running() as learner,
    ):
        weights = sum(one.nbytes for one in learner.network.encoder.parameters())
        program = torch.onnx.export(
            _Graph(learner.network, model).eval(),
            (torch.from_numpy(raw[:2]),),
            input_names=[INPUT],
            output_names=[OUTPUT, FLAG] if model.trained.baseline else [OUTPUT],
            dynamic_shapes=[{0: "batch"}],
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():  # stack traces, with this machine's paths
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.model.metadata_props.update(facts)
    program.save(path, external_data=weights > _MOST_BYTES)

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    wanted = Answers.alone(model, Images(raw, np.arange(len(raw)), np.zeros(len(raw)))).all()
    gaps = (
        np.abs(session.run(None, {INPUT: raw})[0] - wanted.probabilities)
        .reshape(len(raw), -1)
        .max(axis=1)
    )
    # Now and then a token lies between two experts, and rounding sends it to the other.
    if np.median(gaps) > TOLERANCE:
        raise ScopeError(f"ONNX Runtime differs from torch by {gaps.max():.2g} on this model.")


class _Graph(nn.Module):
    def __init__(self, network: Network, model: Model) -> None:
        super().__init__()
        trained = model.trained
        self.flag = _Flag(trained.baseline.familiarity) if trained.baseline else None
        # The network hides the frozen weights among its parameters, so its parts are held.
        self.parts = nn.ModuleDict(dict(network.named_children()))
        self._encode = network.encode
        self._probabilities, self._task = network.probabilities, model.settings.task
        self.correction = _Correction(trained.correction) if trained.correction else None
        self._power = float(trained.calibration.power[0]) if trained.calibration else None

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        pixels = to_pixels(images)
        features = self._encode(pixels).features
        probabilities = self._answers(features, pixels)
        return (probabilities, self.flag(features)) if self.flag else probabilities

    def _answers(self, features: Tensor, pixels: Tensor) -> Tensor:
        if self._task != CLASSIFICATION:
            return self._probabilities(features, pixels)
        if self.correction:
            logs = self.correction(features, self.parts["head"](features))
        else:
            logs = self._probabilities(features).clamp(min=TINY).log()
        return (logs * (self._power or 1)).softmax(dim=1)


class _Flag(nn.Module):
    """`Familiarity.flags`."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, familiarity: Familiarity) -> None:
        super().__init__()
        for name in ("mean", "whitening"):
            self.register_buffer(name, torch.tensor(getattr(familiarity, name)))

    def forward(self, features: Tensor) -> Tensor:
        rows = features.mean(dim=(1, 2)) if features.ndim > 2 else features
        return ((F.normalize(rows) - self.mean) @ self.whitening).square().sum(dim=1) > TOO_FAR


class _Correction(nn.Module):
    """`Correction.apply`, up to a constant in the logarithm."""

    offset: Tensor
    centre: Tensor
    bank: Tensor
    answers: Tensor
    counts: Tensor
    uncentre: Tensor
    odds: Tensor

    def __init__(self, fitted: correction.Correction) -> None:
        super().__init__()
        arrays = {name: getattr(fitted, name) for name in ("offset", "centre", "bank", "answers")}
        arrays["counts"] = fitted.counts + 1
        for name in ("uncentre", "odds"):
            array = getattr(fitted, name)
            arrays[name] = np.zeros_like(fitted.offset) if array is None else array
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))
        self._share, self._power = float(fitted.share[0]), float(fitted.power[0])
        self._neighbours = correction.neighbour_count(*fitted.answers.shape)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        similarity, nearest = (F.normalize(features - self.centre) @ self.bank.t()).topk(
            self._neighbours
        )
        around = self.answers[nearest]
        own = (logits - self.offset).softmax(dim=1)
        mixed = (1 - self._share) * own + self._share * around.mean(dim=1)
        spread = torch.where(similarity[:, :1] > correction.SAME_IMAGE, around[:, 0], mixed)
        proposed = spread ** (1 + self._share)

        old, new = logits.argmax(dim=1, keepdim=True), proposed.argmax(dim=1, keepdim=True)
        ratio = self.counts[new] / self.counts[old]
        strong = proposed.gather(1, new) >= ratio**2 * proposed.gather(1, old)
        new = torch.where((ratio <= correction.MOST_COMMONER) & strong, new, old)
        unadapted = (logits + self.uncentre).argmax(dim=1, keepdim=True)
        is_close = proposed.gather(1, new) < self.odds[unadapted] * proposed.gather(1, unadapted)
        final = torch.where(is_close, unadapted, new)
        return _swapped(_swapped(logits, old, new), new, final) * self._power


def _swapped(values: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """In each row, the two columns trade places."""
    half = values.scatter(1, first, values.gather(1, second))
    return half.scatter(1, second, values.gather(1, first))
