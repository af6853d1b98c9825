"""What goes wrong in a laboratory: files move, rows get lost, and labels are not random."""

import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import scope_flwr
from scope_flwr.errors import ScopeError
from scope_flwr.local.learning import divided
from scope_flwr.local.pool import Pool, PoolImage, choose
from scope_flwr.local.site import LocalSite
from tests.data.helpers import write_dicom
from tests.inference.test_using import call
from tests.local.conftest import labelled, rows_of, truth, write_table


@pytest.fixture
def few(laboratory, tmp_path):
    (folder := tmp_path / "few").mkdir()
    for path in sorted(laboratory.iterdir())[:5]:
        shutil.copy(path, folder)
    return folder


def shown(site, number):
    return np.array(Image.open(io.BytesIO(site.picture(number))))


def test_a_stated_accuracy_outlasts_going_back_and_zero_ends_it(site, tmp_path, monkeypatch):
    table = write_table(tmp_path / "a.csv", labelled(site, "teach", "check"))
    scope_flwr.adapt(site, labels=table, accuracy=0.9).go_back(0)
    monkeypatch.setattr(LocalSite, "add_onnx", lambda _: None)
    assert scope_flwr.adapt(site, onnx=True).versions()[0].is_current
    assert scope_flwr.adapt(site).model.unsure_rule["accuracy"] == 0.9
    call("adapt", site, "--accuracy", 0)
    (opened := LocalSite(site)).update()
    assert opened.model.unsure_rule is None


def test_a_check_that_skips_rows_says_that_it_may_mislead(site, tmp_path):
    rows = labelled(site, "check")
    table = write_table(tmp_path / "a.csv", [rows[0], rows[3], rows[4] | {"label": "dots"}])
    said = call("adapt", site, "--labels", table).stdout
    assert "skip 2 rows" in (site / "model_card.md").read_text().partition("##")[0]
    assert "new to the model: dots" in said and "marked `teach` in" in said


def test_labels_that_a_spreadsheet_loses_or_keeps_elsewhere_are_pointed_out(site, tmp_path):
    blank = rows_of(site)
    scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", labelled(site, "teach")))
    os.utime(write_table(site / "to_label.csv", blank), (0, 0))
    (site / "to_label.xlsx").touch()
    warned = call("adapt", site).stderr
    assert "no longer has 20" in warned and "to_label.xlsx is not read" in warned
    assert scope_flwr.adapt(site, labels=site / "versions/1.csv").versions()[-1].taught == 20


def test_a_mistake_in_the_first_call_costs_no_adapting(finished, few, tmp_path):
    site, first = tmp_path / "site", next(few.iterdir())
    for mistake in ({"accuracy": 95}, {"labels": tmp_path / "gone.csv"}):
        with pytest.raises(ScopeError):
            scope_flwr.adapt(finished.path, few, site, **mistake)
        assert not site.exists()
    table = write_table(tmp_path / "a.csv", [{"path": first.name, "label": "acros"}])
    with pytest.raises(ScopeError, match="holds the site's model all the same"):
        scope_flwr.adapt(finished.path, few, site, labels=table)
    card = (site / "model_card.md").read_text()
    write_table(table, [{"path": path.name, "label": truth(path)} for path in few.iterdir()])
    call("adapt", finished.path, few, "--output", site, "--labels", table)
    assert LocalSite(site).versions()[-1].taught == 4
    assert "simpler model" in card and "simpler model" in (site / "model_card.md").read_text()


def test_images_are_shown_from_a_shard_and_after_they_have_moved(finished, few, tmp_path):
    pixels = np.stack([Image.open(path) for path in few.iterdir()])
    np.savez(tmp_path / "packed.npz", images=pixels)
    packed = scope_flwr.adapt(finished.path, tmp_path / "packed.npz", tmp_path / "packed")
    assert np.array_equal(shown(packed, 2), pixels[packed.pool.images[2].row])

    site = scope_flwr.adapt(finished.path, few, tmp_path / "site")
    site.set_label(2, "?")
    before, entries = shown(site, 2), site.entries()
    few.rename(tmp_path / "moved")
    with pytest.raises(ScopeError, match="If the images have moved"):
        site.picture(2)
    scope_flwr.adapt(site, tmp_path / "moved")
    assert np.array_equal(shown(site, 2), before) and site.entries() == entries


def test_no_patient_both_teaches_and_checks():
    images = [PoolImage("", f"{n // 4}/{n}", -1, "", f"p{n // 4}", str(n)) for n in range(120)]
    # Half of the patients' last images are copies, which are filed under two patients.
    images[63::4] = [one._replace(digest=str(4 * n)) for n, one in enumerate(images[63::4])]
    features = np.random.default_rng(0).normal(size=(120, 8)).astype("f4")
    for seed in range(5):
        teach, check = choose(images, features, np.full((120, 2), 0.5), seed)
        assert len(check) == 10 and not set(teach // 4) & set(check // 4)

    later = PoolImage("", f"{check[0] // 4}/later", -1, "", "", "later")
    pool = Pool(images, features, teach, check, features, {}).with_images([later], features[:1])
    taught = divided(pool, dict.fromkeys(range(121), "a"))[0].numbers
    assert 120 not in taught and not set(taught // 4) & set(check // 4)


def test_a_later_dicom_file_of_a_checked_patient_does_not_teach(finished, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 16, 16), np.uint16)
    for number, image in enumerate(pixels):
        (folder := tmp_path / ("first", "later")[number // 6]).mkdir(exist_ok=True)
        # The later files list the patients in another order.
        patient = (number + number // 6) % 6
        write_dicom(folder / f"{number:02}_{patient}.dcm", image, patient=f"P{patient}")
    site = scope_flwr.adapt(finished.path, sorted(tmp_path.glob("first/*")), tmp_path / "site")
    rows = [{"path": path, "label": "down"} for path in sorted(tmp_path.glob("*/*.dcm"))]
    site.add_labels(write_table(tmp_path / "a.csv", rows))
    teach, check = (
        [truth(site.pool.images[number].path) for number in part.numbers]
        for part in divided(site.pool, dict.fromkeys(range(12), "down"))
    )
    assert len(teach) == 8 and len(check) == 2 and not set(teach) & set(check)


def test_a_threshold_is_set_again_on_the_sample_and_the_check_says_so(
    run, tiny, laboratory, tmp_path
):
    data = shutil.copytree(tiny["dataset"], tmp_path / "two", ignore=shutil.ignore_patterns("down"))
    trained = run(dataset=data, comm=0, val_fraction=0.5).path
    scope_flwr.export(trained, tmp_path / "handover", sensitivity=0.6, positive="plain")
    images = [path for path in laboratory.iterdir() if truth(path) != "across"]
    site = scope_flwr.adapt(tmp_path / "handover", images, tmp_path / "site")
    rows = [
        row | {"label": row["label"].replace("down", "across")}
        for row in labelled(site, "teach", "check")
    ]
    with pytest.raises(ScopeError, match="Your labels are kept"):
        scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", rows[:20]))
    scope_flwr.adapt(site, labels=write_table(tmp_path / "a.csv", rows[20:]))
    assert site.versions()[-1].taught == 20 and "no test of it" in str(site.check()["sentences"])
    site.set_label(site.entries()[0].id, "dots")
    with pytest.raises(ScopeError, match="cannot learn 'dots'"):
        site.update()
