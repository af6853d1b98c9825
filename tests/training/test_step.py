import dataclasses

import numpy as np
import pytest
import torch

from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models.adapted_vit import AdaptedViT
from scope_flwr.models.backbone import load_backbone
from scope_flwr.training import runtime as runtimes
from scope_flwr.training import step as steps
from scope_flwr.training.augment import Augmentation, augment
from scope_flwr.training.moments import Moments, drift_loss
from scope_flwr.training.optimizer import Optimizer, rate_factor
from scope_flwr.training.runtime import Runtime, place, should_compile
from scope_flwr.training.step import StepOptions, TrainStep
from tests.helpers import random_values
from tests.oracle import dense_loss

COUNTS = np.array([20, 5, 0])


def prepare(settings, device="cpu", dtype=torch.float32, compiled=False):
    """A step that is ready to run, its inputs and its DRIFT targets."""
    runtime = Runtime(torch.device(device), dtype)
    backbone = place(load_backbone(settings.model, settings.image_size), runtime)
    model = AdaptedViT(backbone, Layout.of(settings, backbone.width, backbone.depth, 3))
    model.load(random_values(model.layout))
    rng = np.random.default_rng(0)
    shapes = model.layout.moment_shapes()
    targets = {name: rng.uniform(0.5, 1, shapes[name]).astype(np.float32) for name in shapes}
    step = TrainStep(model, runtime, StepOptions.of(settings, compiled))
    step.begin(COUNTS, targets)
    size, side = settings.batch_size, settings.image_size
    raw = rng.integers(0, 256, (size, side, side, 3), dtype=np.uint8)
    inputs = raw, Augmentation.of(settings).draw(size, rng), rng.integers(0, 2, size)
    return step, [torch.tensor(array, device=device) for array in inputs], targets


def errors_against_the_oracle(settings, device="cpu", **options):
    """The relative errors of the loss and of the whole gradient."""
    step, inputs, targets = prepare(settings, device, **options)
    step(*inputs, True)  # any compiling and capturing happens here
    torch.manual_seed(0)
    result = step(*inputs, True)

    exact = prepare(settings, device)[0].model
    targets = {name: torch.tensor(value, device=device) for name, value in targets.items()}
    counts = torch.tensor(COUNTS, device=device)
    torch.manual_seed(0)
    pixels = augment(*inputs[:2])
    loss = dense_loss(exact.backbone, exact.tensors, pixels, inputs[2], settings, counts, targets)
    wanted = torch.autograd.grad(loss, list(exact.trainable.values()))
    found, wanted = (torch.cat([g.flatten() for g in own]) for own in (result.gradients, wanted))
    return abs(result.losses[0] / loss - 1).item(), ((found - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    "changes",
    [{}, {"drift_form": "raw", "train_rule": True, "where": "every", "drift_lambda_var": 2}],
)
def test_loss_and_gradients_match_the_dense_oracle(tiny, changes):
    assert max(errors_against_the_oracle(resolve(tiny | changes))) < 1e-4


def test_bfloat16_stays_close_to_the_float32_oracle(tiny):
    loss, gradient = errors_against_the_oracle(resolve(tiny), dtype=torch.bfloat16)
    assert loss < 0.01 and 1e-4 < gradient < 0.1


@pytest.mark.slow
def test_the_compiled_step_matches_the_oracle_and_compiles_once(tiny, caplog):
    settings = resolve(tiny | {"adapter_blocks": "1+3"})
    assert max(errors_against_the_oracle(settings, compiled=True)) < 1e-3
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs and "without torch.compile" not in caplog.text
    step, inputs, _ = prepare(settings, compiled=True)
    step(*inputs, True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gpu_path_matches_the_oracle(tiny, compiled, caplog):
    options = {"dtype": torch.bfloat16, "compiled": compiled}
    loss, gradient = errors_against_the_oracle(resolve(tiny), "cuda", **options)
    assert loss < 0.01 and gradient < 0.1
    assert "Training without" not in caplog.text


@pytest.mark.gpu
def test_a_gpu_step_never_waits(tiny):
    settings = resolve(tiny)
    step, inputs, _ = prepare(settings, "cuda", torch.bfloat16)
    optimizer = Optimizer.of(step.model, settings)
    optimizer.step(step(*inputs, True).gradients, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(*inputs, True)
        optimizer.step(result.gradients, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.losses.isfinite().all()


def test_a_step_reads_no_value_back_from_its_device(tiny):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    step, inputs, _ = prepare(resolve(tiny), "meta")
    result = step(*inputs, True)
    Moments().add(result.features)
    assert [g.shape for g in result.gradients] == [p.shape for p in step.model.trainable.values()]


def test_a_step_without_the_private_trunk_leaves_it_untouched(tiny):
    step, inputs, _ = prepare(resolve(tiny))
    gradients = dict(zip(step.model.trainable, step(*inputs, False).gradients, strict=True))
    unused = {name.partition(".")[0] for name, value in gradients.items() if value is None}
    assert unused == {"block1_qkv"}


def test_a_failed_capture_or_compile_falls_back_with_one_line_each(tiny, monkeypatch, caplog):
    def no_capture(*_):
        raise RuntimeError("capture refused\ndetails")

    def no_compile(*_):
        raise torch._dynamo.exc.TorchDynamoException("compiler refused")

    monkeypatch.setattr(steps, "Graphed", no_capture)
    monkeypatch.setattr(steps, "_compiled_block", lambda: no_compile)
    step, inputs, _ = prepare(resolve(tiny), compiled=True)
    step._capture = True
    assert all(step(*inputs, True).losses.isfinite().all() for _ in range(2))
    assert caplog.messages == [
        "Training without CUDA graphs: capture refused. If this fails too, set cuda_graphs=false.",
        "Training without torch.compile: compiler refused",
    ]


def test_compiling_needs_a_long_run_and_a_compiler(tiny, monkeypatch, caplog):
    backbone = load_backbone(tiny["model"], 16)
    cpu, gpu = (Runtime(torch.device(name), torch.float32) for name in ("cpu", "cuda"))
    monkeypatch.setattr(runtimes, "find_spec", lambda name: True)
    monkeypatch.setattr(runtimes.shutil, "which", lambda name: name)
    assert should_compile("auto", gpu, backbone, 10**9) and should_compile(
        "always", cpu, backbone, 1
    )
    assert not should_compile("auto", gpu, backbone, 1000)
    assert not should_compile("never", gpu, backbone, 10**9)
    monkeypatch.setattr(runtimes.shutil, "which", lambda name: None)
    assert not should_compile("always", cpu, backbone, 1)
    assert caplog.messages == ["No C++ compiler was found: training without torch.compile."]


def test_a_gpu_without_bfloat16_computes_in_float32(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    choose = runtimes.choose_runtime.__wrapped__
    for capability, dtype in [((9, 0), torch.bfloat16), ((7, 0), torch.float32)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda own=capability: own)
        assert dataclasses.astuple(choose()) == (torch.device("cuda"), dtype)
    assert caplog.messages == ["V100 has no bfloat16: computing in float32."]


def test_running_out_of_memory_names_the_setting():
    explained = runtimes.explain_out_of_memory("batch_size")
    with pytest.raises(ScopeError, match="Lower batch_size"), explained:
        torch.empty(2**60, dtype=torch.uint8)


def test_the_drift_loss_by_hand():
    features = torch.tensor([[[1.0], [5.0]]])  # mean 3, variance 8
    mean, var = torch.tensor([[1.0]]), torch.tensor([[2.0]])
    assert drift_loss(features, mean, var, 5, 2, False) == 5 * 4 + 2 * 36
    assert drift_loss(features, mean, var, 5, 2, True) == pytest.approx((5 * 4 + 2 * 2) / 2)
    assert drift_loss(features[:, 1:], mean, var, 5, 2, False) == 5 * 16


def test_moments_add_up_across_batches():
    features = 1000 + torch.randn(2, 9, 3, generator=torch.Generator().manual_seed(0))
    moments = Moments()
    for part in features.split(4, dim=1):
        moments.add(part)
    np.testing.assert_allclose(moments.arrays()["mean"], features.mean(1), rtol=1e-6)
    np.testing.assert_allclose(moments.arrays()["var"], features.var(1, correction=0), rtol=1e-4)


def test_rate_schedules():
    assert [rate_factor("step", done) for done in (0, 0.79, 0.8)] == [1, 1, 0.1]
    assert [rate_factor("cosine", done) for done in (0, 0.5)] == [1, 0.5]
