import os

import pytest
import torch
from threadpoolctl import threadpool_limits

from scope_flwr.config import resolve
from scope_flwr.flower.environment import switches
from scope_flwr.simulation.run import simulate
from tests.helpers import write_domains, write_tiny_vit


def pytest_configure():
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(switches())
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process compiles its imports
    # Tests run side by side. And equal bytes need equal thread counts, here and in Flower's apps.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)


def pytest_collection_modifyitems(items):
    """The long tests first, so that no process is left to end on one alone."""
    items.sort(key=lambda item: not item.get_closest_marker("flower"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["SCOPE_FLWR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, own_cache):
    """Settings for a run of about a second: a small random ViT, and four tinted domains."""
    root = tmp_path_factory.mktemp("tiny")
    return {
        "model": str(write_tiny_vit(root / "vit")),
        "dataset": str(write_domains(root / "data")),
        "test_domain": "grey",
        "image_size": 16,
        "private_blocks_count": 2,
        "adapter_blocks": "odd",
        "blend_margin": 0,
        "comm": 2,
        "local_epochs": 1,  # Planned steps would take three times as long.
        "batch_size": 8,
        "val_fraction": 0.2,
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def run(tiny, tmp_path_factory):
    """Simulate in this process, and return the run folder."""

    def run(**changes):
        folder = tmp_path_factory.mktemp("run")
        return simulate(resolve(tiny | {"output_dir": str(folder)} | changes))

    return run


@pytest.fixture(scope="session")
def finished(run):
    return run()
