"""One faulty site of four is left out or stops the run, and learns why. Honest ones are let be."""

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters

from scope_flwr import wire
from scope_flwr.algorithms import centring, label_check
from scope_flwr.deploy import node, notices
from scope_flwr.errors import ScopeError
from scope_flwr.federation import upload_check as own_check
from tests.deploy.helpers import packet_of
from tests.helpers import same, tensors


@pytest.fixture
def four(sites):
    sites.add("d")
    return sites


def spoil(monkeypatch, *parts, checks_itself=True):
    """Make these sections or arrays of d's replies 10,000 times too large."""
    fit, checked = node.fit, own_check.checked

    def faulty(settings, site, ins):
        result = fit(settings, site, ins)
        if site.name == "d":
            arrays = wire.flatten(packet_of(result).sections).items()
            wrong = [own * np.float32(1e4 if name.startswith(parts) else 1) for name, own in arrays]
            result.parameters = ndarrays_to_parameters(wrong)
        return result

    monkeypatch.setattr(node, "fit", faulty)
    if not checks_itself:
        monkeypatch.setattr(
            own_check, "checked", lambda *a: a[-1] if a[1].name == "d" else checked(*a)
        )


def log_of(sites, name):
    return (sites.root / "state" / name / "site.log").read_text()


def blamed(folder):
    return {site for e in folder.events() if e["event"] == "left_out" for site in e["causes"]}


@pytest.mark.parametrize(
    ("part", "checks_itself"),
    # The site and the server apply the same checks, so each part needs only one of them.
    [
        *((part, True) for part in ("features", "head/cross", "centred/sums")),
        *((part, False) for part in ("head", "head/gram", "moments", "model/head.w")),
    ],
)
def test_sums_that_are_too_large_are_left_out(four, monkeypatch, part, checks_itself):
    spoil(monkeypatch, part, checks_itself=checks_itself)
    folder = four.train(comm=1, select_by="last")
    assert blamed(folder) == {"d"}
    assert " larg" in log_of(four, "d") and " larg" not in log_of(four, "a")


def test_a_site_with_impossible_set_up_sums_is_as_if_it_had_taken_no_part(four, monkeypatch):
    without = four.train(sites="a+b+c", output_dir=four.root / "without", comm=1)
    spoil(monkeypatch, "features")
    assert same(tensors(four.train(comm=1)), tensors(without))


@pytest.mark.parametrize("secure", [True, False])
def test_a_site_whose_weights_explode_is_as_if_it_had_not_trained(four, monkeypatch, secure):
    given = {"secure_aggregation": secure, "head_init": "random", "select_by": "last"}
    given |= {"calibrate": False, "flag_unfamiliar": False, "comm": 1}
    without = four.train(sites="a+b+c", output_dir=four.root / "without", **given)
    spoil(monkeypatch, "model")
    assert blamed(folder := four.train(**given)) == {"d"}
    assert same(tensors(folder), tensors(without))
    assert "far larger than a round of training" in log_of(four, "d")


@pytest.mark.parametrize("given", [{}, {"dp_epsilon": 3}])
def test_under_secure_sums_a_site_withholds_its_faulty_sums(four, monkeypatch, given):
    spoil(monkeypatch, "head")
    try:
        said = " ".join(four.train(secure_aggregation=True, comm=0, **given).result()["warnings"])
    except ScopeError as error:  # The set-up's earlier sums have it, so it cannot be left out.
        said = str(error)
    assert "It withheld its reply: its sums for the head are too large" in said
    assert "d was left out" in said if given else "At d:" in said


@pytest.mark.parametrize("part", ["head", "model"])
def test_an_impossible_secure_sum_stops_the_run(four, monkeypatch, part):
    spoil(monkeypatch, part, checks_itself=False)
    with pytest.raises(ScopeError, match="The secure sum over a, b, c, d cannot be right"):
        four.train(secure_aggregation=True)
    assert "of its sum with the other sites'" in log_of(four, "d")
    assert not four.folder.model.exists()


@pytest.mark.parametrize("secure", [True, False])
def test_a_site_whose_folders_carry_each_others_names_stops_the_run(four, secure):
    folder = four.images / "d"
    for old, new in [("across", "_"), ("down", "across"), ("plain", "down"), ("_", "plain")]:
        (folder / old).rename(folder / new)
    with pytest.raises(ScopeError, match="At d: Its classes seem to carry each other's") as error:
        four.train(secure_aggregation=secure, comm=1)
    assert "its 'across' looks like their 'down'" in str(error.value)
    assert "looks like" in log_of(four, "d") and "At a" not in str(error.value)
    assert four.resume(check_labels=False).result()


def test_a_site_that_shares_no_class_name_is_told(four):
    for path in list((four.images / "d").iterdir()):
        path.rename(path.with_name(f"class {path.name}"))
    with pytest.raises(ScopeError, match="share no class name"):
        four.train()
    assert "share no class name" in log_of(four, "d")


def test_a_notice_is_one_plain_line():
    assert notices.as_shown("a\x1b[2J\nb").endswith(": a [2J b")


def accused(sites, classes):
    parts = [label_check.directions(centring.class_sums(*own, classes)) for own in sites]
    others = [{k: sum(p[k] for p in parts) - own[k] for k in own} for own in parts]
    found = map(label_check.likelier_names, parts, others, *zip(*sites, strict=True))
    return [number for number, names in enumerate(found) if names]


@pytest.mark.parametrize("classes", [2, 4, 10])
def test_sites_with_nothing_in_common_are_not_accused(classes):
    """As under a backbone that does not suit the images: its features vary in few directions."""
    rng, labels = np.random.default_rng(classes), np.repeat(np.arange(classes), 100)
    for _ in range(20):
        axes = rng.normal(size=(4, 64))
        points = [rng.normal(size=(classes, 4))[labels] for _ in range(3)]
        sites = [((own + rng.normal(size=own.shape)) @ axes, labels) for own in points]
        assert accused(sites, classes) == []


def test_a_style_that_reverses_every_direction_is_no_renaming():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(3), 50)
    means = rng.normal(size=(3, 64))[labels]
    sites = [(sign * means + rng.normal(size=means.shape), labels) for sign in (1, 1, 1, -1)]
    assert accused(sites, 3) == []


@pytest.mark.parametrize("classes", [2, 4, 10])
def test_styles_and_class_mixes_are_not_taken_for_wrong_names(classes):
    rng = np.random.default_rng(classes)
    for _ in range(40 // classes):  # Chance misleads most easily with few classes.
        common, sites = rng.normal(size=(classes, 64)), []
        for size in (6, 20, 20, 400):
            labels = np.repeat(np.arange(classes), rng.integers(size, 3 * size, classes))
            # The site's style shifts and stretches its features, and bends each class too.
            means = common + rng.normal(size=common.shape)
            features = means[labels] + 2 * rng.normal(size=(len(labels), 64))
            sites.append((rng.uniform(0.3, 3) * features + 20 * rng.normal(size=64), labels))
        assert accused(sites, classes) == []
        # The faulty site has most of the images, and still does not outvote the others.
        sites[3] = (sites[3][0], (sites[3][1] + 1) % classes)
        assert accused(sites, classes) == [3]
