import huggingface_hub
import pytest
from huggingface_hub import constants

from scope_flwr.data.options import ReadingOptions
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


@pytest.fixture
def hub(snapshot, monkeypatch):
    """The files of each revision of a hub that is online, and those that were downloaded."""
    revisions, downloaded = {}, []

    def listed(repo_id, *, repo_type, revision):
        assert (repo_id, repo_type) == ("lab/pets", "dataset")
        return list(revisions.get(revision, {}))

    def download(repo_id, *, repo_type, revision, allow_patterns, local_files_only):
        if local_files_only:
            raise FileNotFoundError
        for name in allow_patterns:
            downloaded.append(write_shard(snapshot / name, revisions[revision][name]).name)
        return str(snapshot)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", listed)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return revisions, downloaded


def test_only_parquet_files_are_downloaded_if_need_be_from_the_hubs_own_copy(hub, cache):
    hub[0][None] = {"images.zip": None}
    hub[0]["refs/convert/parquet"] = {"default/train/0000.parquet": ITEMS, "README.md": None}
    assert_clean("lab/pets", cache)
    assert hub[1] == ["0000.parquet"]


def test_a_config_and_a_revision_can_be_chosen(hub, cache):
    hub[0]["v2"] = {"small/a.parquet": ITEMS, "large/b.parquet": ITEMS[:3]}
    with pytest.raises(ScopeError, match=r"configs: large, small.*dataset_config=large"):
        open_catalog("lab/pets", cache, ReadingOptions(dataset_revision="v2"))
    with pytest.raises(ScopeError, match="Did you mean 'small'"):
        open_catalog(
            "lab/pets", cache, ReadingOptions(dataset_revision="v2", dataset_config="smal")
        )
    assert_clean("lab/pets", cache, dataset_revision="v2", dataset_config="small")
    assert hub[1] == ["a.parquet"]


@pytest.mark.parametrize("path", ["hub/pets", "./lab/pets", "lab/pets.zip", "pets", "a/b/c"])
def test_a_mistyped_path_is_no_hub_failure(snapshot, cache, path):
    with pytest.raises(ScopeError, match="no file or folder") as error:
        open_catalog(path, cache)
    assert "fetch" not in str(error.value)
