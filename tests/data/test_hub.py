import huggingface_hub
import pytest
from huggingface_hub import constants

from scope_flwr.data.sources import open_catalog
from scope_flwr.errors import ScopeError
from tests.data.helpers import ITEMS, assert_clean, write, write_shard

COMMIT = "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """An offline hub cache, and the place in it for the files of lab/pets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    write(tmp_path / "hub/datasets--lab--pets/refs/main", COMMIT)
    return tmp_path / "hub/datasets--lab--pets/snapshots" / COMMIT


def test_offline_runs_use_the_hub_cache_or_name_what_is_missing(snapshot, cache):
    with pytest.raises(ScopeError, match="scope-flwr fetch dataset=lab/pets"):
        open_catalog("lab/pets", cache)
    write_shard(snapshot / "data/train-00000-of-00002.parquet", ITEMS[:5])
    with pytest.raises(ScopeError, match="lacks train-00001-of-00002"):
        open_catalog("lab/pets", cache)
    write_shard(snapshot / "data/train-00001-of-00002.parquet", ITEMS[5:])
    assert_clean("lab/pets", cache)


def test_only_parquet_files_are_downloaded(snapshot, cache, monkeypatch):
    def download(repo_id, *, repo_type, allow_patterns, local_files_only):
        assert (repo_id, repo_type, allow_patterns) == ("lab/pets", "dataset", "*.parquet")
        if local_files_only:
            raise FileNotFoundError
        return str(write_shard(snapshot / "train.parquet").parent)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_clean("lab/pets", cache)


@pytest.mark.parametrize("path", ["hub/pets", "./lab/pets", "lab/pets.zip", "pets", "a/b/c"])
def test_a_mistyped_path_is_no_hub_failure(snapshot, cache, path):
    with pytest.raises(ScopeError, match="no file or folder") as error:
        open_catalog(path, cache)
    assert "fetch" not in str(error.value)
