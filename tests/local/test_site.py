"""A laboratory receives a model: it adapts, teaches, checks and watches it."""

import csv
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.local.site import LocalSite
from scope_flwr.store.model_file import load_model
from tests.helpers import ROOT, same
from tests.inference.test_using import call
from tests.local.conftest import accuracy, labelled, rows_of, truth, write_table


def card(site):
    return (site / "model_card.md").read_text()


def weights(site):
    return load_model(site / "model.safetensors")[0].shared


def test_the_first_model_asks_for_labels_and_says_that_it_is_unchecked(first_site, finished):
    rows = rows_of(first_site)
    assert [row["purpose"] for row in rows] == ["teach"] * 20 + ["more"] * 80 + ["check"] * 80
    assert len({row["path"] for row in rows}) == 180 and not any(row["label"] for row in rows)
    assert all(Path(row["path"]).is_file() for row in rows)
    assert "unchecked here" in card(first_site).partition("##")[0]
    model = load_model(first_site / "model.safetensors")[0]
    assert load_model(finished.model)[0].library and not (model.library or model.centre)


def test_twenty_labels_teach_it_and_the_random_sample_checks_it(site, laboratory, tmp_path):
    assert accuracy(site, laboratory) < 0.5
    call("adapt", site, "--labels", write_table(tmp_path / "a.csv", labelled(site, "teach")))
    assert accuracy(site, laboratory) > 0.9 and "unchecked here" in card(site)
    taught = weights(site)

    sample = write_table(tmp_path / "b.csv", labelled(site, "check"))
    said = call("adapt", site, "--labels", sample, "--accuracy", "0.9").stdout
    check = LocalSite(site).check()
    assert same(taught, weights(site)), "the random sample must never teach"
    scores = scope_flwr.evaluate(site, sample)["by_image"]
    assert check["images"] == 80 and check["after"]["accuracy"] == scores["accuracy"]
    assert check["before"]["accuracy"]["value"] < 0.5 and 80 <= check["more_labels_to_halve"] <= 260
    assert "On 80 random images" in said and "On 80 random images" in card(site).partition("##")[0]
    assert "unchecked" not in card(site)

    call("predict", site, laboratory, "--output", tmp_path / "answers.csv")
    answers = list(csv.DictReader((tmp_path / "answers.csv").open()))
    sure = [row["label"] == truth(row["path"]) for row in answers if row["unsure"] == "false"]
    assert len(sure) > 120 and np.mean(sure) >= 0.9
    assert [(v.number, v.taught, v.checked) for v in LocalSite(site).versions()] == [
        (0, 0, 0),
        (1, 20, 0),
        (2, 20, 80),
    ]


def test_a_sample_that_cannot_show_the_accuracy_makes_every_answer_unsure(
    site, laboratory, tmp_path
):
    table = write_table(tmp_path / "a.csv", labelled(site, "teach") + labelled(site, "check")[:10])
    done = scope_flwr.adapt(site, labels=table, accuracy=0.95)
    assert "59 labels" in done.check()["sentences"][-1]
    assert all(one.unsure for one in done.model.predict(laboratory))


def test_going_back_restores_the_model_and_keeps_the_labels(site, first_site, tmp_path):
    scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", labelled(site, "teach")))
    taught = weights(site)
    assert "--go-back 1" in call("adapt", site, "--go-back", 0).stdout
    assert same(weights(site), weights(first_site)) and "version 0" in card(site)
    assert sum(bool(row["label"]) for row in rows_of(site)) == 20
    LocalSite(site).go_back(1)
    assert same(weights(site), taught)
    with pytest.raises(ScopeError, match="has 0 to 1"):
        LocalSite(site).go_back(7)


@pytest.mark.parametrize("way", ["excel", "names", "folders", "page"])
def test_labels_teach_the_same_however_they_come(site, laboratory, tmp_path, way):
    rows = labelled(site, "teach")
    usual = scope_flwr.adapt(
        site, output=tmp_path / "usual", labels=write_table(tmp_path / "a.csv", rows)
    )
    if way == "excel":
        edited = [
            row | {"label": truth(row["path"]).upper() * (n < 20), "note": "größer" * (n == 3)}
            for n, row in enumerate(rows_of(site))
        ]
        write_table(site / "to_label.csv", edited[::-1], "cp1252", delimiter=";")
        scope_flwr.adapt(site).set_label(LocalSite(site).entries()[50].id, "?")
        assert rows_of(site)[3]["note"] == "größer"
    elif way == "names":
        short = [{"File": Path(row["path"]).name, "Class": row["label"]} for row in rows]
        scope_flwr.adapt(site, labels=write_table(tmp_path / "b.csv", short))
    elif way == "folders":
        for n, row in enumerate(rows):
            (folder := tmp_path / "sorted" / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(row["path"], folder / f"copy{n}.png")
        scope_flwr.adapt(site, labels=tmp_path / "sorted")
    else:
        opened = LocalSite(site)
        for entry in opened.entries()[:20]:
            opened.set_label(entry.id, truth(entry.path))
        assert LocalSite(site).has_new_labels
        opened.update()
        assert not opened.has_new_labels and opened.guess(opened.entries()[-1].id) is None
    assert same(weights(site), weights(usual.folder))


def test_a_new_class_can_come_with_images_of_its_own(site, laboratory, tmp_path):
    (folder := tmp_path / "sorted" / "=dots <b>").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(8):
        pixels = rng.integers(30, 70, (16, 16, 3), np.uint8)
        pixels[::4, ::4] = 255
        Image.fromarray(pixels).save((folder if number < 5 else tmp_path) / f"{number}.png")
    table = write_table(tmp_path / "a.csv", labelled(site, "teach"))
    model = scope_flwr.adapt(site, labels=[table, tmp_path / "sorted"]).model
    assert {one.label for one in model.predict(sorted(tmp_path.glob("*.png")))} == {"=dots <b>"}
    assert accuracy(site, laboratory) > 0.9 and rows_of(site)[-1]["label"] == "'=dots <b>"
    assert r"=dots \<b\>" in card(site) and not LocalSite(site).has_new_labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"path": "0_across.png", "label": "acros"}], "Did you mean 'across'"),
        ([{"path": "0_across.png", "label": "2"}], "no class '2'"),
        ([{"path": "0_across.png", "label": "d"}], "Did you mean 'down'"),
        ([{"path": "0_across.png", "label": "N/A"}], "where you cannot tell"),
        ([{"path": "0_across.png", "label": "down\n1_down.png,down"}], "quotation mark"),
        ([{"path": "gone.png", "label": "down"}], "neither the site's nor files"),
        ([{"path": "1_down.png", "label": name} for name in ("down", "plain")], "two labels"),
        ([{"path": "0_across.png", "comment": "down"}], "needs the columns"),
        ([{"path": "0_across.png", "label": ""}], "holds no label"),
    ],
)
def test_bad_labels_are_refused_and_change_nothing(site, first_site, tmp_path, rows, message):
    with pytest.raises(ScopeError, match=message):
        scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", rows))
    for name in ("to_label.csv", "model.safetensors"):
        assert (site / name).read_bytes() == (first_site / name).read_bytes()


def test_a_folder_is_never_overwritten_nor_adapted_twice(
    site, finished, tiny, laboratory, tmp_path
):
    with pytest.raises(ScopeError, match="never overwrites"):
        scope_flwr.adapt(finished.path, laboratory, site)
    with pytest.raises(ScopeError, match="adapted to other images"):
        scope_flwr.adapt(site, tiny["dataset"], tmp_path / "again")
    with pytest.raises(ScopeError, match="Adapt the model that you received"):
        scope_flwr.export(site, tmp_path / "again", adapt=laboratory)
    assert not (tmp_path / "again").exists()


def test_unfamiliar_and_change_are_judged_against_the_site(first_site, laboratory, tmp_path):
    usual = call("predict", first_site, laboratory)
    assert usual.stdout.count(",true") <= 5 and "are like those" in usual.stderr
    for path in sorted(laboratory.iterdir())[:100]:
        ImageOps.colorize(Image.open(path).convert("L"), "navy", "white").save(tmp_path / path.name)
    assert "The images have changed" in call("predict", first_site, tmp_path).stderr
    lopsided = call("predict", first_site, *laboratory.glob("*plain.png")).stderr
    assert "mix of classes has changed" in lopsided and "Warning" not in lopsided


def test_every_way_of_asking_gives_the_same_answer_and_onnx_follows(site, laboratory, tmp_path):
    table = write_table(tmp_path / "a.csv", labelled(site, "teach"))
    (site / "model.onnx").write_bytes(b"of an earlier version")
    model = scope_flwr.adapt(site, labels=table).model
    noise = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
    pixels = np.concatenate(
        [[Image.open(path) for path in sorted(laboratory.iterdir())[:9]], noise]
    )
    together, alone = model.predict(pixels), [model.predict(image)[0] for image in pixels]
    served = model.answers([model.decode(image) for image in pixels]).predictions
    shares, flags = onnxruntime.InferenceSession(site / "model.onnx").run(None, {"images": pixels})
    for answers in (together, alone, served):
        assert [one.label for one in answers] == [model.classes[n] for n in shares.argmax(axis=1)]
        assert [one.unfamiliar for one in answers] == flags.tolist() == [False] * 9 + [True] * 3


@pytest.mark.parametrize(
    "protection", [{"secure_aggregation": True}, {"dp_epsilon": 50, "comm": 0}]
)
def test_secure_and_private_models_are_taught_too(run, laboratory, tmp_path, protection):
    site = scope_flwr.adapt(run(**{"comm": 1} | protection).path, laboratory, tmp_path / "site")
    scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", labelled(site, "teach", "more")))
    assert accuracy(site, laboratory) > 0.9


@pytest.mark.slow
def test_adapting_needs_neither_flower_nor_ray(site, tmp_path):
    table = write_table(tmp_path / "a.csv", labelled(site, "teach"))
    code = "import sys; sys.modules.update(flwr=None, ray=None); import scope_flwr; "
    code += "scope_flwr.adapt(sys.argv[1], labels=sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, site, table], check=True)
    assert len(LocalSite(site).versions()) == 2


def test_an_outside_adaptation_acts_and_runs_only_where_it_is_named(run, laboratory, tmp_path):
    file = ROOT / "examples/extensions/adaptation.py"
    folder = run(comm=0, adaptation=f"{file}:Prototypes", prototype_share=1.0)
    assert "Prototypes" in folder.result()["test_adaptation"]["parts"]
    assert str(file.parent).encode() not in folder.model.read_bytes()
    with pytest.raises(ScopeError, match=r"--code adaptation\.py"):
        scope_flwr.adapt(folder.path, laboratory, tmp_path / "site")
    site = scope_flwr.adapt(folder.path, laboratory, tmp_path / "site", code=file)
    turn = scope_flwr.load(site).model.head[0] - scope_flwr.load(folder.path).model.head[0]
    assert np.abs(turn).max() > 0.01
