import shutil

import pytest

from scope_flwr.report import read_study, write_report
from scope_flwr.report.write import build_page
from tests.report.helpers import make_study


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
    assert "<td>method=scope</td><td>70.0%</td><td>48.1–85.5%</td><td>20</td>" in text
    assert "One run of method=scope: east held out, seed 1. FedAvg is on the same" in text
    assert text.index(">FedAvg</text>") < text.index(">SCOPE</text>")
    assert (tmp_path / "figures" / "accuracy-by-domain.pdf").is_file()


def test_runs_are_side_by_side_only_on_one_fold_and_seed(tmp_path):
    failed = [("fedavg", "east", 0), ("scope", "west", 0)]
    study = read_study(make_study(tmp_path, ["fedavg", "scope"], seeds=[0], failed=failed))
    assert [run.method for run in study.side_by_side()] == ["scope"]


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
