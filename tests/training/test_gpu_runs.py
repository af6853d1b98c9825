"""Whole runs on a GPU. Without one they are skipped."""

import numpy as np
import pytest

import scope_flwr
from scope_flwr.config import resolve
from scope_flwr.config.library import names
from scope_flwr.simulation.run import simulate
from scope_flwr.training.runtime import say_once
from scope_flwr.training.step import GRAPH_REPAID_AT
from tests.helpers import tensors
from tests.methods.helpers import train
from tests.tasks.conftest import findings, scenes  # noqa: F401

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "local_steps": GRAPH_REPAID_AT}


@pytest.fixture(autouse=True)
def nothing_falls_back(caplog):
    say_once.cache_clear()
    yield
    assert not [line for line in caplog.get_records("call") if "Training without" in line.message]


@pytest.mark.parametrize("method", names("methods"))
def test_a_gpus_model_answers_alike_on_a_cpu(tiny, tmp_path, method):
    folder = train(tiny, tmp_path, method, **ON_GPU)
    site = next(iter(folder.result().get("test_accuracy_by_site", [None])))
    answers = {}
    for device in ("cuda", "cpu"):
        model = scope_flwr.load(tmp_path, device=device, site=site, adapt=False)
        found = model.predict(f"{tiny['dataset']}/grey/plain")
        answers[device] = [list(one.probabilities.values()) for one in found]
    np.testing.assert_allclose(answers["cuda"], answers["cpu"], atol=5e-3)


@pytest.mark.parametrize("method", ["scope", "lora", "fedprox", "fedpall", "transfed"])
def test_a_graph_trains_as_plain_steps_do(tiny, tmp_path, method):
    exact = ON_GPU | {"precision": "float32", "comm": 1, "select_start": False, "lr": 1e-3}
    plain, graphed = (
        tensors(train(tiny, tmp_path / str(choice), method, cuda_graphs=choice, **exact))
        for choice in (False, True)
    )
    for name, array in plain.items():
        np.testing.assert_allclose(graphed[name], array, atol=2e-3, rtol=0.01, err_msg=name)


@pytest.mark.parametrize(("task", "score"), [("segmentation", "dice"), ("multilabel", "auroc")])
def test_the_other_tasks_learn(tiny, scenes, findings, tmp_path, task, score):  # noqa: F811
    own = {"dataset": scenes if task == "segmentation" else findings, "output_dir": tmp_path}
    own |= {key: tiny[key] for key in ("model", "test_domain", "image_size", "batch_size")}
    result = simulate(resolve(own | ON_GPU | {"task": task, "comm": 2})).result()
    assert result[f"test_{score}"] > 0.7
