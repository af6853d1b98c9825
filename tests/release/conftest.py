import json
import shutil
import tarfile
from pathlib import Path

import pytest

ARCHIVE = Path(__file__).with_name("0.1.0.tar.xz")


def unpack(release, folder):
    with tarfile.open(ARCHIVE.with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def unpacked(request, tmp_path_factory):
    """What the release wrote that the test's module names as RELEASE."""
    return unpack(request.module.RELEASE, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture
def stored(unpacked, tmp_path, monkeypatch):
    """Work in a copy of what the release wrote. Its data and backbone have thus moved."""
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "stored", symlinks=True))
