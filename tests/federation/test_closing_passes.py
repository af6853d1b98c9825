"""As a run closes, a site passes over its sample once, and those features serve three purposes."""

import numpy as np
import pytest

from scope_flwr.algorithms.layout import HEAD_BIAS
from scope_flwr.clients import assessing
from scope_flwr.config import resolve
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.inference.model import Model
from scope_flwr.store.held_out_file import load_held_out
from scope_flwr.store.model_file import load_model
from scope_flwr.store.site_state import SAMPLE_FILE, SiteState
from scope_flwr.training.learner import Learner
from scope_flwr.training.runtime import backbone_of
from tests.helpers import same, tensors, write_domains

TRAINED = 48  # at each of three sites


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    counts = {"across": 20, "down": 20, "plain": 20}
    return {"dataset": str(write_domains(tmp_path_factory.mktemp("larger"), counts))}


@pytest.fixture
def passes(monkeypatch):
    sizes, encode = [], Learner.pooled_features

    def counted(learner, images):
        sizes.append(len(images))
        return encode(learner, images)

    monkeypatch.setattr(Learner, "pooled_features", counted)
    return sizes


def test_a_sites_own_model_is_measured_nearly_as_by_a_second_pass(run, larger, passes):
    short = run(**larger)
    assert passes == [TRAINED] * 3 + [assessing.PAIRED_IMAGES] * 3
    assert not list(short.path.rglob(SAMPLE_FILE))

    passes.clear()
    full = run(**larger, reuse_features=False)
    assert passes == [TRAINED] * 6
    assert same(tensors(short), tensors(full))

    exact, near = (load_model(one.site("red").model)[0] for one in (full, short))
    assert np.abs(near.shared[HEAD_BIAS] - exact.shared[HEAD_BIAS]).max() < 0.02
    assert np.abs(near.familiar_with.mean - exact.familiar_with.mean).max() < 0.002


def test_a_trunk_that_changes_features_unevenly_gets_a_whole_pass(run, larger, passes, monkeypatch):
    monkeypatch.setattr(assessing, "MOST_UNEVEN", 0)
    run(**larger)
    assert passes == [TRAINED] * 3 + [assessing.PAIRED_IMAGES, TRAINED] * 3


def test_own_models_that_are_scored_get_a_whole_pass(run, larger, passes):
    run(**larger, protocol="per_site", test_domain=None)
    assert passes and min(passes) > 2 * assessing.PAIRED_IMAGES


def test_the_drawn_features_are_the_finished_models(run, tiny, larger):
    folder, settings = run(**larger), resolve(tiny | larger)
    drawn = load_held_out(folder.held_out)
    with make_plan(settings, catalog_of(settings)) as plan:
        trained = load_model(folder.model)[0]
        model = Model(trained, plan.split.classes, settings, backbone_of(settings))
        for number, client in enumerate(plan.split.clients):
            features = model.features(images := plan.images(client.train))
            chosen = drawn.feature_domains == number
            gaps = np.abs(drawn.features[chosen][:, None] - features).max(axis=2)
            assert sorted(gaps.argmin(axis=1)) == list(range(TRAINED))
            assert gaps.min(axis=1).max() < 0.02
            assert (images.labels[gaps.argmin(axis=1)] == drawn.feature_labels[chosen]).all()


def test_a_sample_of_another_run_or_length_or_a_damaged_one_is_not_used(tmp_path):
    state = SiteState(tmp_path, "first", "a")
    state.save_sample(6, np.array([7, 3]), np.eye(2, dtype=np.float32))
    assert {row: one.tolist() for row, one in state.sample(6).items()} == {7: [1, 0], 3: [0, 1]}
    assert not state.sample(10) and not SiteState(tmp_path, "second", "a").sample(6)
    (tmp_path / SAMPLE_FILE).write_bytes((tmp_path / SAMPLE_FILE).read_bytes()[:-1])
    assert not state.sample(6)
