import csv
import json
import shutil
from contextlib import ExitStack

import pytest
from PIL import Image
from typer.testing import CliRunner

from scope_flwr.cli.main import app
from scope_flwr.config.library import CONF
from scope_flwr.errors import ScopeError
from scope_flwr.experiments import identity
from scope_flwr.experiments.jobs import JobMaker, shard_of
from scope_flwr.experiments.results import accuracy
from scope_flwr.experiments.runner import hold_shard
from scope_flwr.experiments.summary import summarise
from scope_flwr.experiments.tables import cells, write_tables
from scope_flwr.federation.plan import catalog_of
from scope_flwr.store.folder import RunFolder
from tests.helpers import arguments, command, load_study, write_tiny_vit
from tests.report.helpers import undrawn  # noqa: F401

RULES = """
import json

class Writer:
    def __call__(self, event):
        with open("heard.jsonl", "a") as file:
            print(json.dumps(event), file=file)

def broken(round):
    raise ValueError("no luck")
"""


def planned(settings, *words):
    study = load_study([*arguments(settings), *words])
    catalog = catalog_of(study.rows[0].settings.replace(test_domain=None))
    with ExitStack() as held:
        return study, JobMaker(study, catalog, held).of_the_table()


def test_commas_sweep_and_a_baseline_keeps_what_it_fixes():
    study = load_study(["method=scope,frozen", "comm=2,3", "adapter_blocks=1+5", "seeds=4,5"])
    labels = ["method=scope, comm=2", "method=scope, comm=3", "method=frozen"]
    assert [row.label for row in study.rows] == labels and study.seeds == [4, 5]
    assert study.rows[1].varied == {"method": "scope", "comm": 3}
    assert study.rows[2].varied == {"method": "frozen", "comm": 0}


@pytest.mark.parametrize("file", sorted((CONF / "studies").glob("*.yaml")), ids=lambda f: f.stem)
def test_every_shipped_study_loads_by_name(file):
    study = load_study([file.stem, "seeds=7"])
    assert study.rows == load_study([str(file)]).rows and study.seeds == [7]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("selecton=last", "Did you mean 'selection'"),
        ("seeds=1,x", "whole number"),
        ("selection=best", "validation, last, oracle"),
        ("device=cpu,cuda", "one value"),
        ("lr=0.1,-1", "above 0"),
        ("ablaton", "Did you mean 'ablation'"),
        ("variants=a", "YAML file"),
    ],
)
def test_a_mistake_stops_the_study_before_it_starts(words, message):
    with pytest.raises(ScopeError, match=message):
        load_study([words])


def test_a_run_is_reused_only_if_settings_version_data_and_weights_match(
    tiny, tmp_path, monkeypatch
):
    def name(**changes):
        return planned(tiny | changes)[1][0].folder.path.name

    data = shutil.copytree(tiny["dataset"], tmp_path / "data")
    first = name()
    assert name(dataset=data, parallel_clients=2) == first
    Image.new("RGB", (16, 16)).save(data / "red/down/down0.png")
    others = [name(lr=0.5), name(dataset=data), name(model=write_tiny_vit(tmp_path / "vit", 1))]
    monkeypatch.setattr(identity, "RESULTS_VERSION", identity.RESULTS_VERSION + 1)
    assert len({first, name(), *others}) == 5


@pytest.mark.parametrize("numbers", ["012", "123"])
def test_shards_cover_every_run_once_and_cannot_be_started_twice(tiny, tmp_path, numbers):
    _, jobs = planned(tiny, "test_domain=", "seeds=0,1", "method=scope,frozen")
    shards = [shard_of(jobs, f"{number}/3") for number in numbers]
    assert sorted(job.folder.path for own in shards for job in own) == sorted(
        job.folder.path for job in jobs
    )
    with ExitStack() as held:
        hold_shard(tmp_path, shards[0], held)
        hold_shard(tmp_path, shards[1], held)
        with pytest.raises(ScopeError, match="Another process"):
            hold_shard(tmp_path, shards[0], held)
    with ExitStack() as held:
        hold_shard(tmp_path, jobs, held)


def test_the_table_by_hand(tiny, tmp_path):
    words = "test_domain=red,blue", "seeds=0,1", "comm=1,2", f"output_dir={tmp_path}"
    study, jobs = planned(tiny, *words)
    scores = {(0, "blue"): (0.8, 0.9), (0, "red"): (0.5, 0.7), (1, "blue"): (0.4,), (1, "red"): ()}
    for job in jobs:
        for score in scores[job.row, job.settings.test_domain][job.settings.seed :][:1]:
            job.folder.path.mkdir(parents=True)
            job.folder.finish({"test_accuracy": score})
    summary = summarise(study, jobs)
    assert cells(summary) == [
        ["", "blue", "red", "Mean", "Worst"],
        ["comm=1", "85.0 ± 5.0", "60.0 ± 10.0", "72.5 ± 7.5", "60.0"],
        ["comm=2", "40.0 (1/2 runs)", "– (0/2 runs)", "– (1/4 runs)", "– (1/4 runs)"],
    ]
    summary["rows"][0]["label"] = "=a_b|50%"
    write_tables(tmp_path, summary)
    assert r"=a\_b\textbar{}50\% & 85.0 $\pm$ 5.0" in (tmp_path / "table.tex").read_text()
    assert r"| =a_b\|50% | 85.0 ± 5.0 |" in (tmp_path / "table.md").read_text()
    row = next(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert row["row"] == "'=a_b|50%" and float(row["mean_accuracy"]) == pytest.approx(0.725)


def test_balanced_accuracy_and_the_paired_difference_by_hand(tiny, tmp_path):
    words = "seeds=0,1,2", "comm=1,2", "score=balanced_accuracy", f"output_dir={tmp_path}"
    study, jobs = planned(tiny, *words)
    scores = [(0.3, 0.5, 0.7), (0.31, 0.52, 0.73)]
    for job in jobs:
        job.folder.path.mkdir(parents=True)
        score = scores[job.row][job.settings.seed]
        job.folder.finish({"test_accuracy": 0.99, "test_balanced_accuracy": score})
    summary = summarise(study, jobs)
    assert summary["caption"].startswith("Held-out balanced accuracy")
    # The gaps 1, 2 and 3 have the standard error 0.577, and Student's t is 4.303.
    assert [row[1:] for row in cells(summary)[1:]] == [
        ["50.0 ± 11.5", "–"],
        ["52.0 ± 12.1", "+2.0 (-0.5 to +4.5)"],
    ]
    with pytest.raises(ScopeError, match="selection=validation"):
        planned(tiny, *words, "selection=last")


def test_a_table_of_one_column_has_no_mean_or_worst(tiny, tmp_path):
    study, (job,) = planned(tiny, f"output_dir={tmp_path}")
    job.folder.path.mkdir(parents=True)
    job.folder.finish({"test_accuracy": 0.5})
    summary = summarise(study, [job])
    assert [row[1:] for row in cells(summary)] == [[tiny["test_domain"]], ["50.0"]]
    write_tables(tmp_path, summary)
    assert r"\begin{tabular}{lr}" in (tmp_path / "table.tex").read_text()


def test_selection_rules_and_the_oracles_label(tiny):
    curve = {"0": 0.99, "1": 0.6, "2": 0.8, "10": 0.7}
    result = {"test_accuracy": 0.6, "test_accuracy_by_round": curve}
    assert [accuracy(result, rule) for rule in ("validation", "last", "oracle")] == [0.6, 0.7, 0.8]
    assert "Oracle" in summarise(*planned(tiny, "selection=oracle"))["caption"]


def assert_each_event_was_heard_once(root, rows):
    first, *heard, last = map(json.loads, (root / "heard.jsonl").read_text().splitlines())
    assert (first["event"], last["status"]) == ("study_start", "failed")
    assert last["summary"]["rows"] == rows
    for row in rows:
        folder = RunFolder(root / "out" / row["runs"][0]["folder"])
        start, *between, end = (event for event in heard if event["folder"] == str(folder.path))
        assert (start["study"], start["row"]) == (first["folder"], row["label"])
        assert between == [event | {"folder": str(folder.path)} for event in folder.events()]
        assert (end["status"], end["result"]) == (row["runs"][0]["status"], folder.result())
        heard = [event for event in heard if event["folder"] != str(folder.path)]
    assert not heard


@pytest.mark.flower
def test_a_study_on_flower_goes_past_a_failure_resumes_and_reports(tiny, tmp_path, monkeypatch):
    (tmp_path / "rules.py").write_text(RULES)
    (tmp_path / "study.yaml").write_text(
        """variants:
  median: {aggregator: median}
  broken: {aggregator: "rules.py:broken"}
  baselines: {method: [frozen, fedavg, centralized]}
"""
    )
    words = ["benchmark", "study.yaml", *arguments(tiny), "output_dir=out"]
    done = command(*words, "--callback", "rules.py:Writer", cwd=tmp_path)
    assert done.returncode == 1 and "1 of 5 runs failed" in done.stderr, done.stderr
    assert "no luck" in done.stdout and "left)" in done.stdout
    rows = json.loads((tmp_path / "out/summary.json").read_text())["rows"]
    assert [row["complete"] for row in rows] == [True, False, True, True, True]
    assert rows[2]["settings"]["method"] == "frozen" and rows[0]["mean_accuracy"] > 0.9
    assert_each_event_was_heard_once(tmp_path, rows)
    assert "(0/1 runs)" in (tmp_path / "out/table.md").read_text()
    assert CliRunner().invoke(app, ["report", str(tmp_path / "out")]).exit_code == 0
    assert "no luck" in (tmp_path / "out/report.html").read_text()

    (tmp_path / "study.yaml").write_text("method: [frozen, fedavg, centralized]")
    monkeypatch.chdir(tmp_path)
    again = CliRunner().invoke(app, words)
    assert again.exit_code == 0 and "3 runs, 3 of them done" in again.stdout
