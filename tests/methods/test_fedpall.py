import json
import math

import numpy as np
import pytest
import torch

from scope_flwr.algorithms.prototypes import draw_mixing, global_prototypes, mixed_features
from scope_flwr.clients.fedpall import FedPallClient
from scope_flwr.models.network import Mlp
from scope_flwr.training.losses import contrastive_loss, uniformity_loss
from tests.helpers import same
from tests.methods.helpers import listen, of_kind, train


def test_the_uniformity_loss():
    assert uniformity_loss(torch.tensor([[0.8, 0.2]]).log()) == pytest.approx(math.log(1.25))
    assert uniformity_loss(torch.full((3, 4), 7.0)) == pytest.approx(0, abs=1e-6)
    generator = torch.Generator().manual_seed(0)
    assert all(uniformity_loss(torch.randn(1, 4, generator=generator)) > 0 for _ in range(20))


def test_the_contrastive_loss():
    z, labels = torch.randn(5, 4, generator=torch.Generator().manual_seed(0)), torch.arange(5) % 4
    assert contrastive_loss(z, labels, torch.ones(4, 4), 3) == pytest.approx(math.log(4))
    apart = contrastive_loss(torch.eye(4), torch.arange(4), torch.eye(4), 3)
    assert apart == pytest.approx(math.log(1 + 3 * math.exp(-1 / 3)))
    scaled = contrastive_loss(9 * z, labels, z[:4] * torch.arange(1, 5)[:, None], 3)
    assert scaled == pytest.approx(contrastive_loss(z, labels, z[:4], 3))
    lacking = torch.eye(4) * torch.tensor([1, 1, 0, 0])  # two classes have no prototype
    found = contrastive_loss(torch.eye(4), torch.arange(4), lacking, 3)
    assert found == pytest.approx(math.log(1 + math.exp(-1 / 3)) / 2)


def test_prototypes_and_mixing():
    means = [np.array([[3, 4], [9, 9]]), np.array([[0, 2], [1, 0]])]
    counts = [np.array([1, 0]), np.array([3, 5])]
    found = global_prototypes(means, counts)
    np.testing.assert_allclose(found, [[0.15, 0.95], [1, 0]])
    np.testing.assert_array_equal(found, global_prototypes(means[::-1], counts[::-1]))
    z, ones = np.float32([[5, 6], [7, 8]]), np.ones((2, 2))
    np.testing.assert_array_equal(mixed_features(z, found, ones, ones), z)
    np.testing.assert_array_equal(mixed_features(z, found, 0 * ones, ones), found)
    shares, mask = draw_mixing((50, 100), 0.8, 0.9, "image", np.random.default_rng(0))
    assert 0.8 <= shares.min() < shares.max() <= 1 and mask.mean() == pytest.approx(0.9, abs=0.02)
    assert draw_mixing((50, 100), 0.8, 0.9, "site", np.random.default_rng(0))[1].sum() == 90


def test_the_amplifiers_published_size():
    assert sum(own.numel() for own in Mlp(2048, 512, 4, bias=False).parameters()) == 1_314_816


def test_what_a_client_takes_keeps_and_sends(tiny, tmp_path, monkeypatch):
    heard, original, checked = listen(monkeypatch), FedPallClient.train, []

    def watch(self, step, request, reply):
        now = self.network.arrays()
        assert all((now[f"head.{k}"] == v).all() for k, v in request.sections["head"].items())
        if step.round == 2:
            kept = self.site.state.load(1)
            untouched = [
                name for name in now if name.removeprefix("head.") not in request.sections["head"]
            ]
            assert "head.layers.1.running_mean" in untouched
            assert all((now[name] == kept[name]).all() for name in untouched)
        original(self, step, request, reply)
        checked.append(same(self._amplifier.arrays(), request.sections["amplifier"]))

    monkeypatch.setattr(FedPallClient, "train", watch)
    train(tiny, tmp_path, "fedpall")
    assert checked == [True] * 8
    assert {name for *_, reply in heard for name in reply.sections} == {
        "prototypes",
        "counts",
        "mixed",
    }
    assert not any("model" in request.sections for _, request, _ in heard)
    assert "contrastive" in of_kind(heard, "train", 2)[0][2].fields["losses"]


def test_with_every_loss_off_no_feature_leaves_a_site(tiny, tmp_path, monkeypatch):
    heard = listen(monkeypatch)
    train(tiny, tmp_path, "fedpall", kl_weight=0, nce_weight=0, global_head=False)
    assert not of_kind(heard, "mix")
    assert of_kind(heard, "train", 2)[0][2].fields["losses"].keys() == {
        "loss",
        "cross_entropy",
        "balance",
    }


def test_a_sites_time_in_a_round_covers_both_exchanges(tiny, tmp_path, monkeypatch):
    heard = listen(monkeypatch)
    train(tiny, tmp_path, "fedpall", comm=1)
    events = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    (logged,) = (event["sites"] for event in events if event["event"] == "train")
    said = {
        kind: {site: reply.fields["seconds"] for site, _, reply in of_kind(heard, kind)}
        for kind in ("train", "mix")
    }
    assert len(logged) == 4
    for site, figures in logged.items():
        training, mixing = said["train"][site], said["mix"][site]
        total = training["total"] + mixing["total"]
        assert figures["seconds"] == pytest.approx(training | {"total": total})
