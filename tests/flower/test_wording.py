"""The phrases that we read are still in Flower's and Ray's source, and we read them right."""

import inspect
from pathlib import Path

import flwr
import pytest
import ray.exceptions

from scope_flwr.flower import wording

SOURCE = Path(inspect.getfile(flwr)).parent


@pytest.mark.parametrize(
    ("folder", "phrase"),
    [
        ("cli", "Successfully started run {"),
        ("clientapp", "Message: "),
        ("common", '"finished"'),
    ],
)
def test_flower_still_says_it(folder, phrase):
    assert any(phrase in path.read_text() for path in (SOURCE / folder).rglob("*.py"))


def test_what_we_read():
    assert wording.started_run("🎊 Successfully started run 1234\n") == "1234"
    assert wording.started_run("Loading project") is None
    assert wording.is_finished("finished:failed") and not wording.is_finished("running")
    wrapped = "<class 'ClientAppException'>:<'Exception ValueError occurred. Message: no luck'>"
    assert wording.client_error(wrapped) == "no luck"
    for name in ("ActorDiedError", "ActorUnavailableError", "OutOfMemoryError"):
        assert wording.worker_died(str(getattr(ray.exceptions, name)))
    assert not wording.worker_died(wrapped)
