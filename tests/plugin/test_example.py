"""The example app, under real `flwr run`."""

import functools
import re
import shutil
import tempfile
from pathlib import Path

import pytest

from scope_flwr.flower.processes import free_port
from tests.helpers import ROOT
from tests.processes import kept

pytestmark = pytest.mark.flower


@functools.cache
def accuracy(module):
    """Run a copy of the app, away from the checkout, as its README says."""
    ports = {
        f"FLWR_LOCAL_{name}_API_PORT": str(free_port()) for name in ("SUPERLINK_HTTP", "CONTROL")
    }
    with tempfile.TemporaryDirectory() as folder:
        app = shutil.copytree(ROOT / "examples" / "moe-app", Path(folder, "app"))
        project = app / "pyproject.toml"
        project.write_text(project.read_text().replace("message_api", module))
        nodes = "num-supernodes=3 client-resources-num-cpus=1"
        with kept(f'flwr run "{app}" --stream --federation-config "{nodes}"', **ports) as output:
            found = re.findall(r"Validation accuracy: (\S+)", output)
    assert found and "[ROUND 3" in output and "left out" not in output, output
    return float(found[-1])


def test_the_example_learns():
    assert accuracy("message_api") > 0.8  # chance is a third


@pytest.mark.slow
def test_the_legacy_api_gives_the_same_result():
    assert accuracy("legacy_api") == accuracy("message_api")
