import re
import shutil

import pytest

from scope_flwr.report import read_study, write_report
from scope_flwr.report.write import build_page
from tests.report.helpers import make_run, make_study


@pytest.fixture(autouse=True)
def empty_pdfs(monkeypatch):
    """They take half of a report's time, and the tests of a run write real ones."""
    monkeypatch.setattr("scope_flwr.report.write.as_pdf", lambda figure: b"")


def test_a_study_with_a_failed_run(tmp_path):
    make_study(tmp_path, ["frozen", "fedavg", "scope"], failed=[("fedavg", "east", 0)])
    text = write_report(tmp_path)[0].read_text(encoding="utf-8")
    assert "<td>68.0\n(1 of 2 runs)</td><td>78.0 ± 1.2</td><td>73.0\n(incomplete)</td>" in text
    assert "<td>failed</td><td>Out of memory in …/x.py</td>" in text
    # Two domains of ten images each: the second seed must not count them again.
    assert "<td>SCOPE</td><td>70.0%</td><td>48.1–85.5%</td><td>20</td>" in text
    assert "run of seed 1, with east held out." in text
    assert text.count('<details class="row">') == 3 and "method=" not in text
    # A figure must not take its clipping from one that is folded away.
    clips = re.findall(r'<clipPath id="(.+?)"', text)
    assert len(clips) == len(set(clips))
    assert (tmp_path / "figures" / "accuracy-by-domain.pdf").is_file()
    assert (tmp_path / "figures" / "confusion-row-2.pdf").is_file()


def test_runs_are_side_by_side_only_on_one_fold_and_seed(tmp_path):
    failed = [("fedavg", "east", 0), ("scope", "west", 0)]
    study = read_study(make_study(tmp_path, ["fedavg", "scope"], seeds=[0], failed=failed))
    assert [run.method for run in study.side_by_side()] == ["fedavg"]
    sections = dict(build_page(tmp_path).sections)
    assert "These rows did not finish that run: SCOPE." in sections["Features"][0].words
    assert "lack a domain" in sections["Pooled predictions"][0].note


def titles(page):
    return {
        chart.name: [chart.figure.get_suptitle(), *(own.get_title() for own in chart.figure.axes)]
        for chart in page.charts
    }


@pytest.fixture(scope="module")
def three_rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return build_page(make_study(folder, ["fedavg", "scope", "centralized"], seeds=[0]))


def test_every_row_gets_what_the_others_get(three_rows):
    names, found = ["FedAvg", "SCOPE", "Centralized"], titles(three_rows)
    assert [own[:2] for own in three_rows.headlines] == [
        ("FedAvg", "75.0%"),
        ("SCOPE", "73.0%"),
        ("Centralized", "71.0%"),
    ]
    assert found["tsne"][1:] == names
    for number, name in enumerate(names, 1):
        for kind in ("roc", "class-accuracy", "confusion", "calibration", "expert-use", "traffic"):
            assert found[f"{kind}-row-{number}"][0].partition("\n")[0] == name


def test_a_title_says_which_images_a_panel_shows(three_rows, tmp_path):
    found = titles(three_rows)
    assert found["confusion-row-3"][0] == "Centralized\nAll 2 held-out domains, pooled"
    assert found["tsne"][0] == "Source images, and the held-out domain east"
    assert found["accuracy-by-round"][2] == "Source validation images,\nand the held-out west"
    history = make_run(tmp_path / "run") / "metrics.jsonl"
    history.write_text(history.read_text().replace("test_curve", "other"))
    found = titles(build_page(history.parent))
    assert found["accuracy-by-round"][1] == "Source validation images, while east is held out"
    for name in ("roc", "class-accuracy", "confusion", "calibration", "ltta-weights"):
        assert found[name][0] == "Held-out domain: east"
    assert "training images" in found["expert-use"][0]


def test_the_oracle_is_named_wherever_it_chose(tmp_path):
    page = build_page(make_study(tmp_path, ["fedavg"], ["east"], [0], selection="oracle"))
    assert all("oracle" in headline.label for headline in page.headlines)
    rounds = next(chart.figure for chart in page.charts if chart.name == "accuracy-by-round")
    keys = " ".join(text.get_text() for text in rounds.legends[0].get_texts())
    assert "oracle" in keys and "not used for selection" not in keys


def test_a_study_with_no_readable_run_keeps_its_table(tmp_path):
    make_study(tmp_path, ["scope"], seeds=[0], failed=[("scope", "east", 0)])
    shutil.rmtree(tmp_path / "runs")
    text = write_report(tmp_path)[0].read_text(encoding="utf-8")
    assert "<td>–\n(0 of 1 run)</td><td>80.0</td>" in text
    assert "<td>unreadable</td>" in text
    assert str(tmp_path) not in text
