import errno
import os
import subprocess
import sys

import numpy as np
import pytest

from scope_flwr.data.cache import Cache
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.sources import open_catalog
from scope_flwr.errors import ScopeError
from scope_flwr.files import default_cache_dir
from tests.data.helpers import SIZE, assert_clean, encode, pixels, write

# Builds one entry, and waits for a line of input half way.
BUILDER = """
import sys
from scope_flwr.data.cache import Cache

def build(folder):
    (folder / "first").write_text("1")
    print("building", flush=True)
    input()
    (folder / "second").write_text("2")

print("started", flush=True)
hold = Cache(sys.argv[1], 1).get("key", build, lambda: 2)
print(sorted(path.name for path in hold.path.iterdir()))
"""


def load(tree, cache):
    return load_dataset(open_catalog(str(tree), cache), SIZE, cache)


def put(cache, key, size=400):
    return cache.get(key, lambda folder: write(folder / "x", bytes(size)), lambda: size)


def start_builder(cache):
    command = [sys.executable, "-c", BUILDER, str(cache.folder)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "started\n"
    return process


def test_images_are_decoded_once_until_files_change(tree, cache):
    first = load(tree, cache)
    written = first.images_path.stat().st_mtime_ns
    assert load(tree, cache).images_path.stat().st_mtime_ns == written

    path = tree / "art/café/0.png"
    before = path.stat()
    path.write_bytes(encode(pixels("other")))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = load(tree, cache)
    np.testing.assert_array_equal(np.load(changed.images_path)[changed.rows[0]], pixels("other"))
    write(tree / "art/dog/new.png", encode(pixels("new")))
    assert len(np.load(load(tree, cache).images_path)) == 19
    path.unlink()
    assert len(np.load(load(tree, cache).images_path)) == 18


def test_a_damaged_entry_is_not_trusted(tree, cache):
    os.truncate(load(tree, cache).images_path, 200)
    assert_clean(tree, cache)


def test_the_cache_is_private_and_leaves_its_folder_alone(tree, cache):
    mine = write(cache.folder / "entries/thesis.txt", "keep")
    cache.folder.chmod(0o755)
    with load(tree, cache):
        assert not any(path.stat().st_mode & 0o077 for path in [cache.root, *cache.root.rglob("*")])
        assert cache.clear() == 0
    assert cache.clear() > 0
    assert cache.size == 0
    assert mine.exists()
    assert cache.folder.stat().st_mode & 0o777 == 0o755


def test_the_least_recently_used_entry_goes_unless_it_is_held(tmp_path):
    cache = Cache(tmp_path, 1000e-9)
    old, new = put(cache, "old"), put(cache, "new")
    with pytest.raises(ScopeError, match=r"cache_gb.*in use"):
        put(cache, "third")
    for age, hold in enumerate((old, new)):
        hold.close()
        os.utime(hold.path, (age, age))
    put(cache, "old").close()
    put(cache, "third").close()
    assert old.path.exists()
    assert not new.path.exists()
    with pytest.raises(ScopeError, match="cache_gb"):
        put(cache, "large", 2000)
    assert old.path.exists()


def test_a_full_disk_names_the_settings(cache):
    def build(folder):
        write(folder / "x", "half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(ScopeError, match=r"No space.*cache_dir.*cache_gb"):
        cache.get("key", build, lambda: 8)
    assert cache.size == 0


def test_two_processes_share_one_build(cache):
    with start_builder(cache) as first:
        assert first.stdout.readline() == "building\n"
        with start_builder(cache) as second:
            assert cache.clear() == 0
            outputs = [process.communicate("\n", timeout=60)[0] for process in (first, second)]
    assert outputs == ["['bytes', 'first', 'second']\n"] * 2


def test_a_killed_build_leaves_nothing_that_is_trusted(cache):
    with start_builder(cache) as process:
        assert process.stdout.readline() == "building\n"
        process.kill()
    hold = put(cache, "key")
    assert sorted(path.name for path in hold.path.iterdir()) == ["bytes", "x"]
    hold.close()
    cache.clear()
    assert cache.size == 0


def test_the_default_place_follows_the_environment(tmp_path, monkeypatch):
    assert default_cache_dir() == tmp_path / "cache"
    monkeypatch.delenv("SCOPE_FLWR_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert default_cache_dir() == tmp_path / "scope-flwr"
