"""With no settings and no policy, the coordinator reads only sums, and none of a small class."""

import json
import shutil

import numpy as np
import pytest

import scope_flwr
from scope_flwr.clients import floor
from scope_flwr.config import resolve
from scope_flwr.deploy.audit_summary import what_left
from scope_flwr.errors import ScopeError
from scope_flwr.privacy import summands
from scope_flwr.store.evaluation_file import NEW, VALIDATION
from scope_flwr.store.folder import RunFolder
from scope_flwr.training.batches import Images
from tests.data.helpers import encode, write
from tests.deploy.helpers import PUBLIC, audit_of, deployed, packet_of, simulated, step_of
from tests.deploy.test_methods import deploy
from tests.helpers import picture, same, tensors

CLEAR = {"require_secure_aggregation": False}


@pytest.fixture
def opened(monkeypatch):
    """Every sum that the coordinator opens, by the names of its parts."""
    sums, decode = {}, summands.decode

    def spy(vector, shapes):
        for name, array in (found := decode(vector, shapes)).items():
            sums.setdefault(name, []).append(array)
        return found

    monkeypatch.setattr(summands, "decode", spy)
    return sums


def allow(sites, **policy):
    for config in sites.configs.values():
        config |= policy


def add_rare(sites, **counts):
    for site, count in counts.items():
        for number in range(count):
            pixels = np.random.default_rng([ord(site), number]).integers(150, 256, (16, 16, 3))
            write(sites.images / site / "rare" / f"{number}.png", encode(pixels.astype(np.uint8)))


def test_nothing_of_one_sites_own_reaches_the_coordinator(silent, tmp_path):
    result = silent.train().result()
    found = silent.evaluate()
    assert found.site_names == ["a", "b", "c"] and list(found.sites) == ["a+b+c"]
    for _, _, reply in silent.heard:
        packet = packet_of(reply)
        assert packet.sections.keys() <= {"masked"} and packet.fields.keys() <= PUBLIC
    assert result["privacy"]["secure_aggregation"]
    same_run = deployed(silent.tiny, secure_aggregation=True)
    assert same(tensors(silent.folder), tensors(simulated(same_run, silent.images, tmp_path / "s")))

    in_clear, masked = what_left(audit_of(tmp_path / "state/a"))
    assert in_clear == "In the clear: its name, its class names and its numbers of images."
    assert "the weights that it trained" in masked and "right and wrong answers" in masked
    (own,) = tmp_path.glob("state/a/evaluations/*")
    assert json.loads((own / "evaluation.json").read_text())["by_image"]["count"] == 5
    assert scope_flwr.report(own).is_file()


def test_a_simulation_keeps_elma_on_the_server_and_the_library(tiny):
    settings = resolve(tiny)
    assert not settings.secure_aggregation and settings.blends and not settings.matches_at_sites


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"sites": "a+b"}, "a secure sum needs 3 sites"),
        ({"secure_aggregation": False}, "this run has secure_aggregation=false"),
        ({"method": "fedga", "private_blocks_count": 0}, "method=fedga needs each site's upload"),
    ],
)
def test_a_run_in_the_clear_needs_every_sites_consent(silent, given, why):
    silent.configs[1] |= CLEAR  # a's
    with pytest.raises(ScopeError, match=f"cannot start without b.*\n.*{why}") as error:
        silent.train(comm=1, **given)
    assert "the weights that it trained" in str(error.value)
    assert "add the line `require_secure_aggregation = false`" in str(error.value)
    assert not any(
        packet_of(reply).sections for *_, reply in silent.heard if reply.parameters.tensors
    )
    allow(silent, **CLEAR)
    assert silent.resume().result()["lineage"][0]["summed"] is False


def test_one_refusal_names_every_line_that_a_method_needs(silent):
    with pytest.raises(ScopeError, match="label of every training image") as error:
        deploy(silent, "fedpall")
    assert "= false` and the line `report_small_classes = true`" in str(error.value)


def test_a_setting_that_needs_each_upload_says_how_to_get_it(silent):
    with pytest.raises(ScopeError, match="Or give secure_aggregation=false"):
        silent.train(elma_at="server")


@pytest.mark.parametrize("secure", [True, False])
def test_a_class_of_two_images_trains_and_is_in_no_statistic(silent, opened, tmp_path, secure):
    add_rare(silent, a=2)
    allow(silent, require_secure_aggregation=secure)
    given = {"secure_aggregation": secure, "select_by": "last", "comm": 1}
    result = silent.train(**given).result()
    rare = result["classes"].index("rare")
    sent = opened
    if not secure:
        for packet in (packet_of(reply) for site, _, reply in silent.heard if site == "a"):
            for section, arrays in packet.sections.items():
                for name, array in arrays.items():
                    sent.setdefault(f"{section}/{name}", []).append(array)
    by_class = ["counts/classes", "features/sums", "directions/sums", "centred/sums"]
    assert not any(sent[name][0][rare].any() for name in by_class)
    (gram,), (cross,) = sent["head/gram"], sent["head/cross"]
    assert not cross[:, rare].any() and not (secure and sent["census/images"][0][0, rare])
    # Otherwise the rare images would be what the classes' sums leave of the sum of all.
    np.testing.assert_allclose(gram[-1], cross.sum(axis=1), atol=1e-2)
    assert "too few images of rare" in " ".join(result["warnings"])
    assert "fewer than 5 training images of rare" in (tmp_path / "state/a/site.log").read_text()
    assert result["clients"]["a"]["train"] + result["clients"]["a"]["val"] == 28
    first = silent.folder
    # The head starts with no row for it, and with its images no longer rare it trains otherwise.
    for path in (silent.images / "a/rare").iterdir():
        write(path, encode(picture("red", 2, np.random.default_rng(int(path.stem)))))
    silent.folder = RunFolder(tmp_path / "other")
    assert not same(tensors(first), tensors(silent.train(**given)))


def test_a_class_that_is_small_everywhere_counts_in_a_secure_sum(silent, opened):
    add_rare(silent, a=3, b=3, c=3)
    result = silent.train(comm=0).result()
    assert opened["counts/classes"][0][result["classes"].index("rare")] >= 5
    assert not result["warnings"]
    found = scope_flwr.load(silent.folder.path).predict(silent.images / "a/rare")
    assert {one.label for one in found} == {"rare"}


def test_sites_with_no_large_class_still_train_together(silent):
    assert silent.train(max_per_class=3, select_by="last", comm=1).result()["selected_round"] == 1
    assert len(scope_flwr.load(silent.folder.path, adapt=True).predict(silent.images / "a")) == 26


def test_a_run_with_nothing_to_report_says_so(silent):
    allow(silent, **CLEAR)
    with pytest.raises(ScopeError, match="No class has the 5 training images"):
        silent.train(max_per_class=3, secure_aggregation=False)


def test_small_classes_share_one_column_of_a_tally():
    tally = np.array([[7, 2, 1, 0], [9, 3, 2, 0]])
    assert floor.class_tally(tally).tolist() == [[7, 0, 0, 0, 3], [9, 0, 0, 0, 5]]
    assert floor.class_tally(tally[:, :2]).tolist() == [[7, 0], [9, 0]]


def test_a_small_finding_is_unknown_and_a_small_mask_class_is_ignored():
    rows, findings = np.arange(10), np.array([[1, 1]] * 2 + [[0, 1]] * 3 + [[0, 0]] * 5)
    images = Images(None, rows, findings)
    assert floor.counted(images, 2).tolist() == [[8, 5], [2, 5]]
    assert set(floor.without(images, np.array([True, False])).labels[:, 0]) == {-1}
    masks = np.zeros((10, 4, 4), np.uint8)
    masks[:2, :2], masks[:6, 3], masks[9] = 1, 2, 255
    images = Images(None, rows, np.zeros(10, int), masks=masks)
    assert floor.counted(images, 3).tolist() == [[9, 2, 6]]
    left = floor.without(images, np.array([False, True, False])).targets()
    assert np.array_equal(left, np.where(masks == 1, 255, masks))


def test_validation_images_get_the_score_that_the_run_gave_them(silent):
    rng = np.random.default_rng(0)
    for path in sorted(silent.images.rglob("*.png"))[::3]:  # so that some answers are wrong
        write(path, encode(rng.integers(0, 200, (16, 16, 3), np.uint8)))
    result = silent.train(val_fraction=0.35, select_by="last", comm=1).result()
    found = silent.evaluate().as_json()
    assert found["sites"]["a+b+c"]["scored_on"] == VALIDATION
    assert found["by_image"]["count"] == sum(own["val"] for own in result["clients"].values())
    assert found["by_image"]["accuracy"]["value"] == result["validation"]["accuracy"] < 1
    assert found["unadapted"] and "from its labels" in found["adaptation"]["reason"]


def test_an_evaluation_leaves_out_a_class_that_is_small_in_the_sum(silent):
    silent.train(comm=0)
    found = silent.evaluate()
    assert found.overall.by_image.confusion.sum(axis=1).tolist() == [6, 6, 0]
    assert "a+b+c left out 3 images" in found.warnings[0]


def test_a_lone_new_site_keeps_its_scores_until_it_consents(silent, tmp_path):
    silent.train(comm=0)
    silent.add("d")
    silent.heard.clear()
    found = silent.evaluate()
    assert list(found.sites) == ["a+b+c"] and "`share_scores = true`" in found.warnings[0]
    assert not any(reply.parameters.tensors for site, _, reply in silent.heard if site == "d")
    assert list(tmp_path.glob("state/d/evaluations/*/evaluation.json"))
    silent.configs[3]["share_scores"] = True
    assert silent.evaluate().sites["d"].on == NEW


def test_two_evaluations_cannot_be_subtracted(silent):
    silent.add("d")
    silent.train(comm=0)
    assert list(silent.evaluate().sites) == ["a+b+c+d"]
    del silent.configs[3]
    with pytest.raises(ScopeError, match="d"):
        silent.evaluate()


def test_a_model_names_the_sites_of_earlier_runs_and_those_that_missed_rounds(silent, tmp_path):
    silent.add("d")
    silent.tamper = lambda n, ins: None if (n, step_of(ins)) == (3, ("train", 2)) else ins
    first = silent.train()
    handed = scope_flwr.export(first.path, tmp_path / "handed")
    shutil.rmtree(first.path)
    del silent.configs[3]
    silent.folder = RunFolder(tmp_path / "second")
    earlier, later = silent.train(sites="a+b+c", init_from=handed, comm=1).result()["lineage"]
    assert earlier["sites"]["d"]["missed"] == [2] and list(later["sites"]) == ["a", "b", "c"]
    page = scope_flwr.report(silent.folder.path).read_text()
    assert "round 2" in page and "only their sums over three sites or more" in page
    again = scope_flwr.export(silent.folder.path, tmp_path / "again")
    for source, adapt in [(again, silent.images / "d"), (tmp_path / "state/a/latest", None)]:
        target = scope_flwr.export(source, tmp_path / f"card-{source.name}", adapt=adapt)
        card = (target / "model_card.md").read_text()
        assert "| d | 21 | 5 | round 2 |" in card and "the weights that it trained" in card
        assert ("26 unlabelled images from d" in card) == bool(adapt)
