"""A table says where its rows were not on equal terms, and shows scores without adapting."""

import csv
import io
import json
import re

import pytest
from rich.console import Console

from scope_flwr.api.studies import StudyTable
from scope_flwr.api.study_output import print_tables
from scope_flwr.experiments.extras import lacking
from scope_flwr.experiments.marks import lack_in_words, notes
from scope_flwr.experiments.study import expand_study
from scope_flwr.experiments.summary import paired_difference, summarise
from scope_flwr.experiments.tables import cells, parts, write_tables
from scope_flwr.report import read_study
from scope_flwr.report.study_page import _table_section
from scope_flwr.store.held_out_file import SCORING_VERSION
from tests.experiments.test_study import planned
from tests.helpers import ROOT

HEAD, CENTRING, START = "the closed-form head", "site centring", "round 0 as a candidate"


def lacks(**given):
    rows = expand_study(given).rows
    found = lacking([row.settings for row in rows])
    return [{lack["extra"]: lack["turned_off_by"] for lack in own} for own in found]


@pytest.mark.parametrize("recipe", ["tuned", "paper"])
def test_by_default_no_method_that_can_have_an_extra_lacks_it(recipe, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("extends: fedavg\non_vit: null")
    methods = ["scope", "fedavg", "lora", "fedprox", "fedga", "centralized", "arith", "fish"]
    methods += [mine, ROOT / "examples/new-method/compact.yaml"] + ["frozen"] * (recipe == "tuned")
    assert lacks(method=methods, recipe=recipe) == [{}] * len(methods)


def test_a_row_that_cannot_have_an_extra_is_told_from_one_that_was_told_not_to():
    variants = {
        "all": {},
        "names": {"method": "zero_shot"},
        "off": {"method": "fedprox", "site_centring": False, "tta_correction": False},
        "random": {"head_init": "random"},
        "last": {"select_by": "last"},
        "private": {"dp_epsilon": 1},
        "whole": {"method": "fedavg", "network": "cnn"},
    }
    random = ["head_init=random"]
    assert lacks(variants=variants) == [
        {},
        {HEAD: [], CENTRING: []},
        {CENTRING: ["site_centring=false"], "the correction": ["tta_correction=false"]},
        {HEAD: random, CENTRING: random, START: random},
        {START: ["select_by=last"]},
        {CENTRING: [], START: []},
        {HEAD: [], CENTRING: [], START: [], "the balanced loss": ["balanced_loss=false"]},
    ]


def test_nothing_is_marked_that_no_row_has_and_a_lone_site_has_a_head_of_its_own():
    assert lacks(method=["scope", "fedavg"], site_centring=False) == [{}, {}]
    found = lacks(method=["scope", "fedprox", "local", "fedpall"], protocol="per_site")
    assert found == [{}, {}, {START: []}, {HEAD: [], START: []}]


def summary_of(tiny, folder, result_of, *words):
    study, jobs = planned(tiny, f"output_dir={folder}", *words)
    for job in jobs:
        job.folder.begin(job.settings)
        usual = {"rounds": job.settings.comm, "scoring_version": SCORING_VERSION}
        job.folder.finish(usual | result_of(job))
    write_tables(folder, summary := summarise(study, jobs))
    return summary


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    """Row 1 lacks centring. It kept round 0 in both runs at blue, and in one at red."""

    def result(job):
        seed, is_blue = job.settings.seed, job.settings.test_domain == "blue"
        score = 0.8 - 0.2 * job.row + 0.1 * seed * (1 + job.row) - 0.1 * is_blue
        kept = 0 if job.row and (is_blue or seed) else 2
        return {
            "test_accuracy": score,
            "test_accuracy_unadapted": score / 2,
            "selected_round": kept,
        }

    folder = tmp_path_factory.mktemp("study")
    words = "test_domain=red,blue", "seeds=0,1", "site_centring=true,false"
    return folder, summary_of(tiny, folder, result, *words)


def test_the_marks_and_the_scores_without_adapting_by_hand(marked):
    adapted, alone = (cells(part)[1:] for part in parts(marked[1]))
    assert [row[:5] for row in adapted] == [
        ["site_centring=true", "75.0 ± 5.0", "85.0 ± 5.0", "80.0 ± 5.0", "75.0"],
        ["site_centring=false (a)", "60.0 ± 10.0†", "70.0 ± 10.0‡", "65.0 ± 10.0‡", "60.0†"],
    ]
    assert alone[0][1:5] == ["37.5 ± 2.5", "42.5 ± 2.5", "40.0 ± 2.5", "37.5"]
    assert alone[1][5].startswith("-7.5 (")


def test_every_kind_of_table_has_them(marked):
    folder, summary = marked
    out = Console(file=io.StringIO(), width=200)
    print_tables(out, summary)
    texts = [(folder / "table.md").read_text(), out.file.getvalue()]
    texts += [
        StudyTable(folder, summary, 0, 8)._repr_html_(),
        str(_table_section(read_study(folder))),
    ]
    latex = (folder / "table.tex").read_text().replace(r"\_", "_").replace(r"$\pm$", "±")
    texts += [latex.replace(r"$^\dagger$", "†").replace(r"$^\ddagger$", "‡")]
    why = "site centring, which was turned off by site_centring=false"
    for text in texts:
        assert "site_centring=false (a)" in text or "site centring off (a)" in text
        for words in (f"(a) Lacks {why}.", "10.0†", "† Round 0", "‡ Round 0", "42.5"):
            assert words in text
    first, second = csv.DictReader((folder / "table.csv").read_text().splitlines())
    assert (first["lacks"], second["lacks"]) == ("", why)
    assert (second["blue round_0_kept"], second["red round_0_kept"]) == ("2", "1")
    assert float(first["mean_accuracy_unadapted"]) == pytest.approx(0.4)
    stored = json.loads((folder / "summary.json").read_text())["rows"][1]
    assert [lack_in_words(lack) for lack in stored["lacks"]] == [why]


def test_the_report_of_an_earlier_releases_summary_is_marked_from_its_runs(marked):
    folder, summary = marked
    added = ("lacks", "round_0_kept", "unadapted")
    rows = [{key: row[key] for key in row if key not in added} for row in summary["rows"]]
    (folder / "summary.json").write_text(json.dumps(summary | {"rows": rows}))
    found = read_study(folder).summary["rows"]
    write_tables(folder, summary)
    for key in added[:2]:
        assert [row[key] for row in found] == [row[key] for row in summary["rows"]]


def test_an_untrained_row_and_the_oracle_are_not_marked_and_old_results_give_one_table(
    tiny, tmp_path
):
    curve = {"test_accuracy_by_round": {"0": 0.9, "1": 0.6, "2": 0.5}}
    result = {"test_accuracy": 0.9, "selected_round": 0}
    frozen = summary_of(tiny, tmp_path / "a", lambda job: result, "method=frozen,scope")
    assert [row[1] for row in cells(frozen)[1:]] == ["90.0", "90.0†"] and len(parts(frozen)) == 1
    curve["test_accuracy_unadapted_by_round"] = {"0": 0.1, "1": 0.2, "2": 0.3}
    oracle = summary_of(tiny, tmp_path / "b", lambda job: result | curve, "selection=oracle")
    assert [cells(part)[1][1] for part in parts(oracle)] == ["60.0", "20.0"]


@pytest.mark.parametrize("width", [80, 50])
def test_no_number_breaks_across_lines(marked, width):
    summary = json.loads(json.dumps(marked[1]))
    summary["domains"] += ["a_laboratory_with_a_long_name", "cellavision_blog", "x"]
    for row in summary["rows"]:
        row["label"] += ", method=fedprox, drift_lambda_mean=0.00125"
        for known in (row["cells"], row["unadapted"]["cells"], row["round_0_kept"]):
            known |= dict.fromkeys(summary["domains"][2:], known["red"])
    out = Console(file=io.StringIO(), width=width, soft_wrap=True, markup=False)
    print_tables(out, summary)
    text = out.file.getvalue()
    prose = [*(part["caption"] for part in parts(summary)), *notes(summary)]
    assert max(len(line) for line in text.splitlines() if line not in prose) <= width
    shown = [part.strip() for part in re.split(r"\s{2,}|\n", text)]
    wanted = [cell for part in parts(summary) for row in cells(part)[1:] for cell in row[1:]]
    assert all(shown.count(cell) == wanted.count(cell) for cell in wanted)
    assert width < 80 or "=0.00125" in text


def test_seeds_that_tie_give_no_interval():
    assert paired_difference([0.3 - 0.1, 0.4 - 0.2, 0.2]) is None
