import dataclasses

import numpy as np
import pytest
import torch

from scope_flwr.config import resolve
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.training.frozen import FrozenFeatures
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import backbone_of
from tests.helpers import random_values, same, tensors, write_tiny_vit


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that went through the bare backbone."""
    sizes, encode = [], FrozenFeatures._encode
    monkeypatch.setattr(
        FrozenFeatures, "_encode", lambda self, x: sizes.append(len(x)) or encode(self, x)
    )
    return sizes


@pytest.fixture
def opened(tiny, tmp_path):
    settings = resolve(tiny | {"cache_dir": str(tmp_path / "cache")})
    with make_plan(settings, catalog_of(settings)) as plan:
        yield settings, plan.images(np.arange(len(plan.dataset.labels)))


def features(settings, images):
    return Learner(settings, 3, backbone_of(settings)).features(images)


def test_they_are_the_networks_own(opened, computed):
    settings, images = opened
    found = features(settings, images)
    assert sum(computed) == len(images)
    direct = features(settings, dataclasses.replace(images, file=None))
    torch.testing.assert_close(found, direct, atol=1e-5, rtol=0)


def test_other_folds_seeds_and_heads_compute_nothing(run, tmp_path, computed):
    shared = {"method": "frozen", "adapter_blocks": "none", "private_blocks_count": 0, "comm": 0}
    shared["cache_dir"] = str(tmp_path)
    first = run(**shared)
    computed.clear()
    run(**shared, test_domain="red", seed=1)
    run(cache_dir=str(tmp_path), comm=0, test_domain="blue")
    assert same(tensors(run(**shared)), tensors(first))
    assert not computed


def test_an_images_bytes_do_not_depend_on_what_was_asked_for_before(opened, tmp_path):
    settings, images = opened
    whole = features(settings, images)
    other = settings.replace(cache_dir=str(tmp_path / "other"))
    torch.set_num_threads(2)
    try:
        for part in (slice(5, 6), slice(90, 3, -7), slice(0, 2)):
            features(other, images.some(part))
        assert torch.equal(features(other, images), whole) and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_a_damaged_record_is_computed_again(opened, tmp_path, computed):
    settings, images = opened
    whole = features(settings, images)
    (file,) = (tmp_path / "cache").rglob("features.bin")
    stored = bytearray(file.read_bytes())
    stored[10] ^= 1
    file.write_bytes(stored[:-5])
    computed.clear()
    assert torch.equal(features(settings, images), whole) and computed == [16]


def test_other_weights_pixels_or_adapters_get_their_own(opened, tmp_path):
    settings, images = opened
    whole = features(settings, images)
    other = str(write_tiny_vit(tmp_path / "vit", seed=1))
    for changes in ({"model": other}, {"backbone_normalisation": "imagenet"}):
        assert not torch.allclose(features(settings.replace(**changes), images), whole, atol=1e-3)
    learner = Learner(settings, 3, backbone_of(settings))
    learner.network.load(random_values(learner.network.vit.layout))
    assert not torch.allclose(learner.features(images), whole, atol=1e-3)


def test_a_full_cache_costs_only_time(opened, caplog):
    settings, images = opened
    found = features(settings.replace(cache_gb=1e-5), images)
    assert "not cached" in caplog.text and torch.equal(found, features(settings, images))
