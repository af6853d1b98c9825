import json
import shutil
import tarfile
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch):
    """Work in a copy of what the release wrote. Its data and backbone have thus moved."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored", symlinks=True))
