import pytest

from scope_flwr.data.cache import Cache
from tests.data.helpers import write_tree


@pytest.fixture(autouse=True)
def private_cache_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPE_FLWR_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


@pytest.fixture
def tree(tmp_path):
    return write_tree(tmp_path / "set" / "pictures")
