import shutil

import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from scope_flwr.cli.main import app as commands
from scope_flwr.serving.app import make_app
from tests.serving.helpers import write_images
from tests.tasks.conftest import findings, scenes  # noqa: F401


def adapted(run_folder, images, output):
    words = ["adapt", run_folder.path, images, "--output", output]
    result = CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return output


@pytest.fixture(scope="session")
def site_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("site_images"), 150)


@pytest.fixture(scope="session")
def untouched_site(finished, site_images, tmp_path_factory):
    return adapted(finished, site_images, tmp_path_factory.mktemp("served") / "site")


@pytest.fixture
def site(untouched_site, tmp_path):
    """A copy that a test may label and update."""
    return shutil.copytree(untouched_site, tmp_path / "site")


@pytest.fixture(scope="session")
def findings_site(run, findings, tmp_path_factory):  # noqa: F811
    trained = run(dataset=str(findings), task="multilabel", comm=1)
    return adapted(trained, findings / "grey", tmp_path_factory.mktemp("served") / "findings")


@pytest.fixture(scope="session")
def mask_site(run, scenes, tmp_path_factory):  # noqa: F811
    trained = run(dataset=str(scenes), task="segmentation", comm=1)
    return adapted(trained, scenes / "grey/images", tmp_path_factory.mktemp("served") / "masks")


@pytest.fixture(scope="session")
def connect(untouched_site):
    """Call an app in this process, with no socket."""

    def connect(folder=untouched_site, address="http://localhost", **options):
        return TestClient(make_app(folder, device="cpu", **options), base_url=address)

    return connect


@pytest.fixture(scope="session")
def client(connect):
    return connect()
