"""Whole runs, with the real strategy and clients taking turns in this process."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from flwr.common import parameters_to_ndarrays
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scope_flwr import wire
from scope_flwr.clients.scope import ScopeClient
from scope_flwr.errors import ScopeError
from scope_flwr.simulation import node
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.held_out_file import load_held_out
from scope_flwr.store.model_file import load_model
from tests.helpers import same, tensors, write_domains


def events(folder, kind):
    return [event for event in folder.events() if event["event"] == kind]


def test_the_run_folder(finished):
    result = finished.result()
    assert result["test_accuracy"] > 0.9 and result["selected_round"] in (1, 2)
    adapter = 4 * 8 * (128 + 384) + (128 * 16 + 16 + 16 * 4 + 1) + 384
    assert result["upload_values"] == 2 * adapter + 3 * 129 + 4 * 2 * 128
    assert result["setup_upload_values"] == 2 * (3 + 3 * 128) + 129 * 129 + 129 * 3
    assert {"flwr", "torch"} <= json.loads((finished.path / "versions.json").read_text()).keys()
    curves = EventAccumulator(str(finished.path / "tensorboard")).Reload()
    assert [point.step for point in curves.Tensors("validation/accuracy")] == [0, 1, 2]
    needed = {f"round-{number}.safetensors" for number in (result["selected_round"], 2)}
    assert {path.name for path in finished.path.glob("sites/*/*")} == {*needed, "model.safetensors"}
    assert {path.name for path in finished.checkpoints.iterdir()} == {*needed, "server.safetensors"}


def test_a_long_scoring_is_announced(run, finished, monkeypatch):
    monkeypatch.setattr("scope_flwr.simulation.run.LONG_TEST", 2)
    note, score = run(comm=1).events()[-2:]
    assert note["text"].endswith("held-out images") and score["event"] == "test"
    assert not events(finished, "note")


def test_the_seed_fixes_every_byte(run, finished):
    assert run().model.read_bytes() == finished.model.read_bytes()
    assert not same(tensors(run(seed=1)), tensors(finished))


def test_shuffled_held_out_labels_change_only_the_score(run, tiny, tmp_path):
    data = shutil.copytree(tiny["dataset"], tmp_path / "data")
    files = sorted(data.glob("grey/*/*.png"))
    for file, other in zip(files, np.random.default_rng(0).permutation(files), strict=True):
        file.rename(other.parent / file.name)
    options = {"max_test_images": 20, "test_batch_size": 4, "test_every_round": True}
    plain, shuffled = run(**options), run(dataset=str(data), **options)
    assert same(tensors(plain), tensors(shuffled))
    assert plain.result()["selected_round"] == shuffled.result()["selected_round"]
    answers = [load_held_out(folder.held_out).probabilities for folder in (plain, shuffled)]
    np.testing.assert_array_equal(*answers)
    assert shuffled.result()["test_accuracy"] < 0.7 < plain.result()["test_accuracy"]


def test_no_private_or_frozen_tensor_is_in_any_reply(run, tiny, monkeypatch):
    replies, answer = [], node.answer

    def listen(ins):
        result = answer(ins)
        replies.append(wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics))
        return result

    monkeypatch.setattr(node, "answer", listen)
    folder = run()
    sent = [item for reply in replies for item in wire.flatten(reply.sections).items()]
    owners = {name.partition(".")[0] for name, _ in sent if name.startswith("model/")}
    assert owners == {"model/block3_qkv", "model/block5_qkv", "model/head"}
    files = [*folder.path.glob("sites/*/round-2.*"), Path(tiny["model"], "model.safetensors")]
    secret = {value.tobytes() for f in files for value in load_file(f).values() if value.any()}
    assert len(files) == 4 and not secret & {value.tobytes() for _, value in sent}
    assert not any("block1" in name for name in tensors(folder))


def test_each_private_trunk_continues_from_its_own_last_value(run, monkeypatch):
    seen, train = {}, ScopeClient.train

    def watch(self, step, request, reply):
        before = self.network.arrays(["block1_qkv.a", "block1_qkv.b"])
        train(self, step, request, reply)
        seen[self.site.name, step.round] = before, self.network.arrays(before)

    monkeypatch.setattr(ScopeClient, "train", watch)
    run(comm=3, private_dropout=0)
    for site in ("blue", "green", "red"):
        assert all(same(seen[site, number][1], seen[site, number + 1][0]) for number in (1, 2))
    assert same(seen["blue", 1][0], seen["red", 1][0])
    assert not same(seen["blue", 1][1], seen["red", 1][1])


def test_drift_lowers_the_distance_between_the_clients_moments(run):
    options = {"comm": 4, "local_epochs": 2, "moments": "exact", "lr": 0.003}
    options |= {"drift_lambda_mean": 5, "drift_lambda_var": 5}
    # So that training sees the images and the model whose moments are measured.
    options |= {"color_jitter": 0, "greyscale_prob": 0, "crop_min_area": 1, "private_dropout": 0}
    with_drift, without = (
        [event["drift_distance"] for event in events(run(do_drift=on, **options), "train")]
        for on in (True, False)
    )
    assert with_drift[0] == without[0]  # there are no targets in round 1
    assert with_drift[-1] < 0.75 * without[-1]


def test_the_library_holds_each_sites_own_adapters(finished):
    trained, _ = load_model(finished.model)
    own = [source.adapters["block3_qkv.b"] for source in trained.library]
    assert not np.allclose(own[0], own[1]) and not np.allclose(own[1], own[2])
    mean = np.average(own, axis=0, weights=[source.count for source in trained.library])
    np.testing.assert_allclose(mean, trained.shared["block3_qkv.b"], atol=1e-7)


def test_a_class_of_three_in_a_hundred_is_learnt_even_if_plain_accuracy_chooses(run, tmp_path):
    data = write_domains(tmp_path, {"common": 97, "rare": 3})
    result = run(dataset=str(data), select_by="accuracy", batch_size=32).result()
    assert result["test_balanced_accuracy"] > 0.95


@pytest.mark.parametrize("changes", [{"max_per_class": 1}, {"batch_size": 1}, {"batch_size": 20}])
def test_tiny_clients_and_odd_batches_train(run, changes):
    folder = run(**changes, comm=1, select_by="last")
    assert all(np.isfinite(value).all() for value in tensors(folder).values())


def test_without_a_test_domain_every_domain_trains(run):
    result = run(test_domain="", clients_per_domain=2, comm=1).result()
    assert len(result["clients"]) == 8 and result["test_accuracy"] is None


def test_the_baselines_share_scopes_splits(run, finished):
    frozen, fedavg, pooled = (
        run(method=method, private_blocks_count=0, **own)
        for method, own in [
            ("frozen", {"comm": 0, "adapter_blocks": "none"}),
            ("fedavg", {"comm": 1}),
            ("centralized", {"comm": 1}),
        ]
    )
    for folder in (frozen, fedavg):
        assert same(load_file(folder.splits), load_file(finished.splits))
    assert frozen.result()["upload_values"] == 0
    assert "shared/block1_qkv.a" in tensors(fedavg) and not list(fedavg.path.glob("sites/*/round*"))
    images = sum(client["train"] for client in finished.result()["clients"].values())
    assert [client["train"] for client in pooled.result()["clients"].values()] == [images]


@pytest.mark.parametrize(
    "given",
    [
        {"ttablend_target": "both", "release_private_trunk": True},
        {"secure_aggregation": True},
        {"clients_per_domain": 2, "reply_groups": 2},
    ],
    ids=["at the server", "at the sites", "in groups"],
)
def test_elma_leaves_a_part_without_experts_as_it_is(run, given):
    given = given | {"adapter": "norms", "comm": 1, "select_by": "last", "head_init": "random"}
    given |= {"max_per_class": 4, "calibrate": False, "flag_unfamiliar": False, "test_domain": ""}
    assert same(tensors(run(**given)), tensors(run(**given, agg_strategy="fedavg")))


def test_scope_with_every_part_off_is_fedavg(run):
    off = {"do_drift": False, "agg_strategy": "fedavg", "ttablend_target": "none"}
    first, second = (run(method=m, private_blocks_count=0, **off) for m in ("scope", "fedavg"))
    assert same(tensors(first), tensors(second))


@pytest.mark.parametrize(("head", "first"), [("ridge", 0), ("random", 1)])
def test_the_held_out_curve_has_every_round_however_seldom_sites_validate(run, head, first):
    options = {"comm": 4, "test_every_round": True, "head_init": head}
    seldom, always = (run(validate_every=every, **options) for every in (3, 1))
    assert [event["round"] for event in events(seldom, "validation")] == [0, 3, 4][first:]
    curve = seldom.result()["test_accuracy_by_round"]
    assert list(map(int, curve)) == list(range(first, 5))
    assert curve == always.result()["test_accuracy_by_round"]


def test_a_loss_that_is_not_finite_stops_the_run_with_advice(run, tmp_path):
    with pytest.raises(ScopeError, match=r"(?s)Round 1 failed.*NaN or infinite\. Lower lr"):
        run(lr=1e30, output_dir=str(tmp_path))
    folder = RunFolder(tmp_path)
    assert (
        "Lower lr" in folder.error() and not folder.model.exists() and not events(folder, "train")
    )


def test_an_existing_run_is_never_touched(run, finished):
    def contents():
        return {path: path.read_bytes() for path in finished.path.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(ScopeError, match="already in use"):
        run(output_dir=str(finished.path))
    assert contents() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_domain": "gray"}, "Did you mean 'grey'"),
        ({"source_domains": "red+grey"}, "cannot be both"),
        ({"num_classes": 7}, "the data has 3 classes"),
        ({"adapter_blocks": "3+9"}, "has 6 blocks"),
        ({"private_blocks_count": 6}, "from 0 to 5"),
    ],
)
def test_settings_that_do_not_fit_the_data_or_the_backbone(run, changes, message):
    with pytest.raises(ScopeError, match=message):
        run(**changes)
