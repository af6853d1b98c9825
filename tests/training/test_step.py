import weakref
from unittest import mock

import numpy as np
import pytest
import torch

from scope_flwr.clients.scope import ScopeClient
from scope_flwr.clients.site import Site
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.models import adapted_vit
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.network import Network
from scope_flwr.training import learner as learners
from scope_flwr.training import runtime as runtimes
from scope_flwr.training import step as steps
from scope_flwr.training.augment import Augmentation
from scope_flwr.training.batches import Images
from scope_flwr.training.moments import Moments, drift_loss
from scope_flwr.training.optimizer import Optimizer, rate_factor
from scope_flwr.training.runtime import Runtime, place, should_compile
from scope_flwr.training.step import FastPath, TrainStep
from tests.helpers import named_tensors, random_values, same, tensors
from tests.methods.helpers import train
from tests.oracle import dense_loss

COUNTS = np.array([20, 5, 0])


def prepare(settings, device="cpu", dtype=torch.float32, compiled=False, graphs=False):
    """SCOPE's client in the middle of a round, its step, and a batch."""
    runtime, rng = Runtime(torch.device(device), dtype), np.random.default_rng(0)
    backbone = place(load_backbone(settings.model, settings.image_size), runtime)
    images = Images(None, np.arange(COUNTS.sum()), np.repeat(range(3), COUNTS))
    with mock.patch.object(learners, "choose_runtime", lambda *_: runtime):
        client = ScopeClient(settings, Site("a", list("xyz"), images, images, None, 0), backbone)
    layout = client.network.train().vit.layout
    client.network.load(random_values(layout))
    client.targets = {
        name: torch.tensor(rng.uniform(0.5, 1, shape), dtype=torch.float32, device=device)
        for name, shape in layout.moment_shapes().items()
    }
    step = TrainStep(client.learner, client.objective, FastPath(compiled, graphs))
    size, side = settings.batch_size, settings.image_size
    raw = rng.integers(0, 256, (size, side, side, 3), dtype=np.uint8)
    inputs = raw, Augmentation.of(settings).draw(size, rng), rng.integers(0, 2, size)
    return client, step, [torch.tensor(array, device=device) for array in inputs]


def errors_against_the_oracle(settings, device="cpu", **options):
    """The relative errors of the loss and of the whole gradient."""
    _, step, inputs = prepare(settings, device, **options)
    step(*inputs, private=True)  # any compiling and capturing happens here
    torch.manual_seed(0)
    result = step(*inputs, private=True)

    exact, counts = prepare(settings, device)[0], torch.tensor(COUNTS, device=device)
    values, pixels = named_tensors(exact.network), Augmentation.of(settings)(*inputs)[0]
    torch.manual_seed(0)
    loss = dense_loss(exact.backbone, values, pixels, inputs[2], settings, counts, exact.targets)
    wanted = torch.autograd.grad(loss, list(exact.network.parameters()))
    found, wanted = (torch.cat([g.flatten() for g in one]) for one in (result.gradients, wanted))
    gradient_error = (found - wanted).norm() / wanted.norm()
    return abs(result.losses["loss"] / loss - 1).item(), gradient_error.item()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"expert_form": "kronecker"},
        {"drift_form": "raw", "train_rule": True, "where": "every", "drift_lambda_var": 2},
    ],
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
    _, step, inputs = prepare(settings, compiled=True)
    step(*inputs, private=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
def test_a_method_on_a_whole_network_can_be_compiled_too(tiny, tmp_path, caplog):
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled, plain = (
        tensors(train(tiny, tmp_path / choice, "fedprox", compile=choice, network_depth=1, comm=1))
        for choice in ("always", "never")
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert not [line for line in caplog.records if line.name.startswith("scope_flwr")]
    torch.testing.assert_close(compiled, plain, atol=1e-4, rtol=1e-3)


def test_a_graphs_warm_up_leaves_no_trace_in_batch_normalisation(tiny, tmp_path, monkeypatch):
    captures = []

    def replayed(function, inputs):
        """As `Graphed` warms up, with a plain call in the place of each replay."""
        captures.append(function(*inputs))
        return function

    plain = train(tiny, tmp_path / "plain", "fedpall", local_steps=16)
    monkeypatch.setattr(steps, "Graphed", replayed)
    monkeypatch.setattr(FastPath, "of", lambda *_: FastPath(graphs=True))
    folder = train(tiny, tmp_path / "graphs", "fedpall", local_steps=16)
    assert len(captures) == 4 * 2
    assert same(tensors(folder.site("red")), tensors(plain.site("red")))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_gpu_path_matches_the_oracle(tiny, compiled, caplog):
    options = {"dtype": torch.bfloat16, "compiled": compiled, "graphs": True}
    loss, gradient = errors_against_the_oracle(resolve(tiny), "cuda", **options)
    assert loss < 0.01 and gradient < 0.1
    assert "Training without" not in caplog.text


@pytest.mark.gpu
def test_a_gpu_step_never_waits(tiny):
    settings = resolve(tiny)
    client, step, inputs = prepare(settings, "cuda", torch.bfloat16, graphs=True)
    optimizer = Optimizer.of(client.network, settings)
    optimizer.step(step(*inputs, private=True).gradients, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(*inputs, private=True)
        optimizer.step(result.gradients, 0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.losses["loss"].isfinite()


def test_a_step_reads_no_value_back_from_its_device(tiny, monkeypatch):
    """Meta tensors have no values, so anything that would wait for a GPU raises."""
    monkeypatch.setattr(Network, "arrays", lambda self, names=None: {})  # for its start alone
    client, step, inputs = prepare(resolve(tiny), "meta")
    result = step(*inputs, private=True)
    Moments().add(result.blocks)
    assert [g.shape for g in result.gradients] == [p.shape for p in client.network.parameters()]


def test_a_step_without_the_private_trunk_leaves_it_untouched(tiny):
    client, step, inputs = prepare(resolve(tiny))
    gradients = dict(
        zip(
            dict(client.network.named_parameters()),
            step(*inputs, private=False).gradients,
            strict=True,
        )
    )
    unused = {name.partition(".")[0] for name, value in gradients.items() if value is None}
    assert unused == {"block1_qkv"}


def test_a_failed_capture_or_compile_falls_back_with_one_line_each(tiny, monkeypatch, caplog):
    def no_capture(*_):
        raise RuntimeError("capture refused\ndetails")

    def no_compile(*_):
        raise torch._dynamo.exc.TorchDynamoException("compiler refused")

    monkeypatch.setattr(steps, "Graphed", no_capture)
    monkeypatch.setattr(adapted_vit, "compiled", lambda function: no_compile)
    _, step, inputs = prepare(resolve(tiny), compiled=True, graphs=True)
    assert all(step(*inputs, private=True).losses["loss"].isfinite() for _ in range(2))
    assert caplog.messages == [
        "Training without CUDA graphs: capture refused. If this fails too, set cuda_graphs=false.",
        "Training without torch.compile: compiler refused",
    ]


@pytest.mark.parametrize("wrapped", [False, True])
def test_graphs_that_do_not_fit_are_all_dropped_and_the_step_goes_on(
    tiny, monkeypatch, caplog, wrapped
):
    class OneFits:
        pool = None

        def __init__(self, function, inputs, *pools):
            if pools:
                error = torch.OutOfMemoryError("CUDA out of memory")
                ending = RuntimeError("the capture was invalidated")
                ending.__context__ = error
                raise ending if wrapped else error
            self.function = function
            alive.add(self)

        def __call__(self, *inputs):
            return self.function(*inputs)

    alive = weakref.WeakSet()
    runtimes.say_once.cache_clear()
    monkeypatch.setattr(steps, "Graphed", OneFits)
    _, step, inputs = prepare(resolve(tiny), graphs=True)
    for private, graphs in [(True, 1), (False, 0), (True, 0)]:
        assert step(*inputs, private=private).losses["loss"].isfinite() and len(alive) == graphs
    assert caplog.messages == ["Training without CUDA graphs: they do not fit in the GPU's memory."]


def test_compiling_needs_a_long_run_and_a_compiler(monkeypatch, caplog):
    cpu, gpu = (Runtime(torch.device(name), torch.float32) for name in ("cpu", "cuda"))
    monkeypatch.setattr(runtimes, "find_spec", lambda name: True)
    monkeypatch.setattr(runtimes.shutil, "which", lambda name: name)
    assert should_compile("auto", gpu, 10**12) and should_compile("always", cpu, 1)
    assert not should_compile("auto", gpu, 10**9)
    assert not should_compile("never", gpu, 10**12)
    monkeypatch.setattr(runtimes.shutil, "which", lambda name: None)
    assert not should_compile("always", cpu, 1)
    assert caplog.messages == ["No C++ compiler was found: training without torch.compile."]


def test_a_gpu_without_bfloat16_computes_in_float32(monkeypatch, caplog):
    monkeypatch.setattr(runtimes, "usable_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "V100")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    choose = runtimes.choose_runtime.__wrapped__
    for capability, dtype in [((9, 0), torch.bfloat16), ((7, 0), torch.float32)]:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda own=capability: own)
        assert choose() == runtimes.Runtime(torch.device("cuda"), dtype)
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
