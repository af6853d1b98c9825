"""What can be checked of the GPU path without a GPU."""

import dataclasses
import json
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from timm.layers import AttentionPoolLatent
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks import gpu_check
from scope_flwr.config import resolve
from scope_flwr.errors import SharedError
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones.kinds import ViTBackbone
from scope_flwr.models.network import Network
from scope_flwr.simulation.resources import Machine, share
from scope_flwr.training import gpus, runtime
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.losses import TASK_LOSSES
from scope_flwr.training.moments import drift_loss
from tests.helpers import ROOT


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch with CUDA")
@pytest.mark.parametrize(
    "given",
    [
        {"where": "every"},
        {"adapter": "lora"},
        {"adapter": "norms"},
        {"task": "segmentation"},
    ],
    ids=str,
)
def test_every_tensor_of_a_forward_pass_is_on_the_gpu(tiny, given, monkeypatch):
    """Fake tensors have a device and a type, but no values. Mixing devices raises."""
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
    settings = resolve(tiny | given | {"image_size": 64})
    backbone = load_backbone(settings.model, 64)
    on_gpu = runtime.Runtime(torch.device("cuda"), torch.bfloat16)
    runtime.place(backbone, runtime.Runtime(torch.device("cpu"), torch.bfloat16))
    network = Network(settings, 3, backbone).train()
    augmentation = Augmentation.of(settings)
    augmentation = dataclasses.replace(augmentation, colour_freedom=1)  # It has every change.
    drawn = augmentation.draw(4, np.random.default_rng(0))
    with FakeTensorMode(), torch.no_grad():
        for module in network.modules():
            for held in (module._parameters, module._buffers):
                for name, own in held.items():
                    if own is not None and own.device.type == "cpu":
                        held[name] = torch.empty(own.shape, dtype=own.dtype, device="cuda")
        raw, draws = (
            torch.empty(4, 64, 64, 3, dtype=torch.uint8, device="cuda"),
            torch.empty(drawn.shape, device="cuda"),
        )
        labels = torch.empty(
            (4, 64, 64) if settings.is_dense else 4, dtype=torch.long, device="cuda"
        )
        pixels, labels = augmentation(raw, draws, labels)
        with on_gpu.autocast(), network.vit.thinned(1 if settings.is_dense else 0.5):
            encoding = network.encoder(pixels)
        (logits,) = network.logits(encoding.features, pixels, [network.head])
        losses = TASK_LOSSES[settings.task](logits, labels)
        targets = encoding.blocks.mean(dim=1)
        losses["drift"] = drift_loss(encoding.blocks, targets, targets, 1, 1, scale_free=True)
    assert {(loss.device.type, loss.dtype) for loss in losses.values()} == {("cuda", torch.float32)}


@pytest.fixture
def cuda(monkeypatch):
    def pretend(**answers):
        for name, answer in answers.items():
            monkeypatch.setattr(
                torch.cuda, name, answer if callable(answer) else lambda *_, a=answer: a
            )

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for function in (gpus.obstacle, gpus.usable_gpus, runtime.choose_runtime):
        function.cache_clear()
    yield pretend
    for function in (gpus.obstacle, gpus.usable_gpus, runtime.choose_runtime):
        function.cache_clear()


def test_a_gpu_that_torch_has_no_kernels_for_is_named(cuda, caplog):
    cuda(is_available=True, device_count=1, get_device_capability=(7, 0), get_device_name="V100")
    cuda(get_arch_list=["sm_75", "sm_90a", "sm_100", "compute_120"])
    assert runtime.choose_runtime().device.type == "cpu"
    assert "no kernels for V100 (sm_70; its oldest are for sm_75)" in caplog.text
    with pytest.raises(SharedError, match="no kernels for V100"):
        runtime.choose_runtime("cuda")


def test_a_gpu_answers_in_true_float32_unless_asked_to_be_fast(cuda):
    def dtype(given, **options):
        settings = runtime.for_answers(resolve(given), **options)
        return runtime.choose_runtime(settings.device, settings.precision).dtype

    cuda(is_available=True, device_count=1, get_device_capability=(9, 0), get_arch_list=["sm_90"])
    assert dtype({}, fast=True) == torch.bfloat16 and torch.backends.cudnn.allow_tf32
    assert dtype({}) == dtype({"precision": "bfloat16"}) == torch.float32
    assert not torch.backends.cudnn.allow_tf32
    assert runtime.for_answers(on_cpu := resolve({"device": "cpu"})) == on_cpu


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_attention_pool_is_fused_only_on_a_cpu(device):
    vit = torch.nn.ModuleDict({"pool": AttentionPoolLatent(8), "blocks": torch.nn.Sequential()})
    backbone = ViTBackbone(vit, (0, 0, 0), (1, 1, 1), "", 8)
    runtime.place(backbone, runtime.Runtime(torch.device(device), torch.float32))
    assert vit.pool.fused_attn == (device == "cpu")


def test_only_an_error_that_stays_counts_as_a_failed_gpu(cuda):
    def broken():
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nMore")

    cuda(is_initialized=False, synchronize=broken)
    assert runtime.gpu_failure() is None
    cuda(is_initialized=True)
    assert runtime.gpu_failure() == "CUDA error: an illegal memory access was encountered"
    cuda(synchronize=None)
    assert runtime.gpu_failure() is None


@pytest.mark.parametrize("first", ["passed", "failed"])
def test_the_gpu_check_tells_tests_that_did_not_fit_from_those_that_failed(capsys, first):
    plugin, items = gpu_check.Outcomes(), [SimpleNamespace(nodeid=name) for name in "abc"]
    plugin.pytest_collection_finish(SimpleNamespace(items=items))
    report = {"nodeid": "a", "when": "call", "outcome": first, "passed": first == "passed"}
    plugin.pytest_runtest_logreport(SimpleNamespace(**report))
    tests = json.loads(capsys.readouterr().out.splitlines()[-1])
    passed, lines = gpu_check.verdict({"tests": tests | {"passed": False, "ran_out_of_time": True}})
    assert passed == (first == "passed") and lines[0].startswith("2 of 3 tests did not fit")


def test_an_old_driver_is_named(cuda, caplog):
    cuda(is_available=lambda: warnings.warn("The driver is too old (Triggered at x)", stacklevel=1))
    assert runtime.choose_runtime().device.type == "cpu"
    assert caplog.messages == ["Warning: the GPU cannot be used. The driver is too old"]


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_each_way_of_running_out_of_memory_gets_advice(text):
    with (
        pytest.raises(SharedError, match="Lower batch_size"),
        runtime.explain_out_of_memory("batch_size"),
    ):
        raise RuntimeError(text)


def test_the_server_can_be_kept_off_the_gpu_and_ray_is_told_how_many_to_use():
    settings = resolve({"device": "cuda", "server_device": "cpu"})
    assert settings.on_server().device == "cpu"
    for workers, cards, devices in ((None, 8, 3), (3, 1, 1), (3, 2, 2)):
        shares = share(settings.replace(parallel_clients=workers), 3, [Machine(16, cards, 2**40)])
        assert shares.devices == devices


@pytest.mark.slow
def test_the_gpu_check_needs_no_network_flower_or_ray(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['flwr'] = sys.modules['ray'] = None"
    )
    words = [
        "device=cpu",
        "image_size=28",
        "batch_size=4",
        "precision=float32",
        "--paths=default+pretrained",
        f"--output={tmp_path}/out.json",
    ]
    bare = {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "benchmarks.gpu_check", *words]
    subprocess.run(command, cwd=ROOT, env=os.environ | bare, check=True)
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["default"]["agreement"]["relative_gradient_error"] < 1e-3
    assert found["default"]["training"]["training"]["images_per_second"]["product"] > 0
    assert found["default"]["weights"] == "random" and "fetch" in found["pretrained"]["skipped"]
    assert "flwr and ray" in found["tests"]["skipped"]
