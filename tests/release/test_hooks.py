"""A method that was written on the hooks of release 0.1.0 still works."""

from pathlib import Path

import numpy as np

from tests.helpers import same, tensors
from tests.methods.helpers import train

HERE = Path(__file__).parent


def test_a_method_that_was_written_on_the_releases_hooks(tiny, tmp_path):
    method = str(HERE / "hooks/every_hook.yaml")
    folder = train(tiny, tmp_path, method, comm=3)
    rounds = [event for event in folder.events() if event["event"] == "train"]
    assert [list(event["sites"]) for event in rounds] == [["blue", "green"]] * 3
    assert [(e["prepared"], e["visits"]) for e in rounds] == [(2, 2), (4, 4), (6, 6)]
    assert all(event["shrink"] > 0 for event in rounds)
    refused = [event["causes"] for event in folder.events() if event["event"] == "left_out"]
    assert refused == [{"red": "Its reply was refused: it is red."}] * 6
    first, second = (tensors(folder.site(name)) for name in ("blue", "green"))
    gap = second.pop("shared/head.2.bias") - first.pop("shared/head.2.bias")
    np.testing.assert_allclose(gap, 1, atol=1e-6)
    assert same(first, second)
