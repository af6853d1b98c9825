import math
import shutil

import numpy as np
import pytest
import torch
from sklearn.mixture import GaussianMixture

from scope_flwr.algorithms import mixtures
from scope_flwr.clients.dualadapt import DualAdaptClient
from scope_flwr.clients.fed_mcd import FedMcdClient
from scope_flwr.config import resolve
from scope_flwr.experiments.traffic import count_uploads
from scope_flwr.store.folder import RunFolder
from scope_flwr.strategies.dualadapt import DualAdaptStrategy
from scope_flwr.training.batches import to_pixels
from scope_flwr.training.losses import discrepancy, local_head_loss
from scope_flwr.training.step import Batch
from tests.helpers import same, tensors
from tests.methods.helpers import train


def test_a_client_changes_only_its_local_head(tiny, tmp_path, monkeypatch):
    work, changed = DualAdaptClient.work, set()

    def watch(self, step, request, reply):
        assert (self.site.train.labels == -1).all()
        work(self, step, request, reply)
        now, sent = self.network.arrays(), request.sections["model"]
        changed.update(name.partition(".")[0] for name in now if (now[name] != sent[name]).any())

    monkeypatch.setattr(DualAdaptClient, "work", watch)
    train(tiny, tmp_path, "dualadapt")
    assert changed == {"local_head"}


def test_the_sites_labels_change_only_the_score(tiny, tmp_path):
    data = shutil.copytree(tiny["dataset"], tmp_path / "data")
    files = sorted(data.glob("red/*/*.png"))
    for file, other in zip(files, np.random.default_rng(0).permutation(files), strict=True):
        file.rename(other.parent / file.name)
    plain = train(tiny, tmp_path / "plain", "dualadapt", max_per_class=5)
    scrambled = train(tiny, tmp_path / "scrambled", "dualadapt", max_per_class=5, dataset=data)
    for part in ("", "sites/2-red"):
        assert same(*(tensors(RunFolder(own.path / part)) for own in (plain, scrambled)))


def test_a_site_may_be_a_plain_folder(tiny, tmp_path):
    data = shutil.copytree(tiny["dataset"], tmp_path / "data")
    for file in list(data.glob("[rb]*/*/*.png")):
        file.rename(file.parents[1] / file.name)
    result = train(tiny, tmp_path / "out", "dualadapt", dataset=data).result()
    assert [own["train"] for own in result["clients"].values()] == [26, 21, 26]
    assert list(result["test_accuracy_by_domain"]) == ["green"]


def test_groups_stay_apart_without_losing_the_site(tiny, tmp_path):
    result = train(tiny, tmp_path, "source_only", group_pattern=r"(\d)\.png", comm=1).result()
    assert all(own["train"] >= 18 for own in result["clients"].values())


def test_the_discrepancy():
    first, second = 5 * torch.randn(2, 100, 4, generator=torch.Generator().manual_seed(0))
    found = discrepancy(first, second)
    assert found.min() >= 0 and found.max() <= 2 / 4 and (found == discrepancy(second, first)).all()
    assert not discrepancy(first, first).any()


@pytest.mark.parametrize("weight", [0.4, 1.0])
def test_the_clients_loss_and_its_minimum(weight):
    def loss(u):
        local = torch.tensor([[u, *[(1 - u) / 9] * 9]]).log()
        return local_head_loss(1e3 * torch.eye(10)[:1], local, torch.tensor([weight]), 0.1).item()

    assert loss(0.3) == pytest.approx(-2 * 0.7 / 10 - 0.1 * weight * math.log(0.3), abs=1e-6)
    assert min(np.arange(1, 100) / 100, key=loss) == pytest.approx(0.1 * weight * 10 / 2)


def test_weights_from_densities():
    densities = np.array([-900.0, -100, -500])
    for shift in (0, 77):
        np.testing.assert_allclose(mixtures.batch_weights(densities + shift), [0, 1, 0.5])
    assert (mixtures.batch_weights(np.zeros(3)) == 1).all()


@pytest.mark.parametrize("covariance", ["diag", "full"])
def test_the_density_is_scikit_learns(covariance):
    points = np.random.default_rng(0).normal(size=(200, 3)) @ np.triu(np.ones((3, 3))) / 3
    own = mixtures.fit_mixture(points, 2, covariance, seed=1)
    theirs = GaussianMixture(2, covariance_type=covariance, reg_covar=1e-4, random_state=1)
    expected = theirs.fit(points).score_samples(points)
    np.testing.assert_allclose(mixtures.log_density(points, own), expected, atol=1e-4)
    assert mixtures.is_density(own) and not mixtures.is_density(own | {"weights": -own["weights"]})


def test_the_published_upload():
    uploads = count_uploads(resolve({"method": "dualadapt", "recipe": "paper"}), 10)
    assert uploads.each_round == {"local head": 17_098, "mixture": 660} and not uploads.each_image


def test_alignment_moves_the_model_away_from_source_only(tiny, tmp_path):
    def encoder(method, comm):
        found = tensors(train(tiny, tmp_path / f"{method}{comm}", method, comm=comm))
        return {name: own for name, own in found.items() if "encoder" in name}

    assert same(encoder("dualadapt", 1), encoder("source_only", 1))
    assert not same(encoder("dualadapt", 2), encoder("source_only", 2))


def test_alignment_moves_nothing_that_the_source_cannot_see(tiny, tmp_path, monkeypatch):
    """Batch normalisation hides a convolution's bias from the source's loss."""
    align, ratios = DualAdaptStrategy.alignment, []

    def watch(self, batch):
        before, first = self.network.arrays(), self.network.encoder.body[0]
        scored = align(self, batch)
        assert same(before, self.network.arrays())  # nor are the mixed images' statistics kept
        loss, layer = scored.losses["alignment"], (first.bias, first.weight)
        bias, weight = torch.autograd.grad(loss, layer, retain_graph=True)
        ratios.append(bias.norm() / weight.norm())
        return scored

    monkeypatch.setattr(DualAdaptStrategy, "alignment", watch)
    train(tiny, tmp_path, "dualadapt")
    assert ratios and max(ratios) < 1e-3


def test_fed_mcds_sites_lower_the_discrepancy_with_the_extractor_alone(tiny, tmp_path, monkeypatch):
    learn, seen = FedMcdClient.train, []

    def watch(self, step, request, reply):
        batch = Batch(to_pixels(torch.tensor(self.site.train.read(np.arange(16)))), None)
        before, gap = (
            self.network.arrays(),
            lambda: self.objective(batch).losses["alignment"].item(),
        )
        self.network.train()
        first = gap()
        learn(self, step, request, reply)
        self.network.train()
        moved = {
            k.partition(".")[0] for k, v in self.network.arrays().items() if (v != before[k]).any()
        }
        seen.append((moved, gap() / first))
        self.network.eval()

    monkeypatch.setattr(FedMcdClient, "train", watch)
    train(tiny, tmp_path, "fed_mcd", local_epochs=4, client_lr=0.5, color_jitter=0, crop_min_area=1)
    assert all(moved == {"encoder"} for moved, _ in seen)
    assert np.mean([ratio for _, ratio in seen]) < 1


@pytest.mark.parametrize("method", ["fed_mcd", "dualadapt_oracle"])
def test_a_baseline_parts_from_dualadapt_in_round_2(tiny, tmp_path, method):
    def model(method, comm):
        return tensors(train(tiny, tmp_path / f"{method}{comm}", method, comm=comm))

    assert same(model(method, 1), model("dualadapt", 1))
    assert not same(model(method, 2), model("dualadapt", 2))
