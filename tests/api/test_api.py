"""What the commands do, from Python."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import scope_flwr
from scope_flwr.cli.main import app
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.experiments.test_study import planned
from tests.helpers import ROOT, same, tensors
from tests.report.helpers import undrawn  # noqa: F401


@pytest.mark.flower
def test_a_run_of_an_outside_method_on_flower_then_export_and_report(tiny, run, tmp_path, capsys):
    file = tmp_path / "mine.yaml"
    file.write_text("compact_weight: 2\ncomm: 9")
    given = tiny | {"method": ROOT / "examples/new-method/compact.yaml", "lr": np.float64(0.02)}
    done = scope_flwr.run(file, **given, output_dir=tmp_path / "out", quiet=True)
    assert not capsys.readouterr().out
    assert done.folder == tmp_path / "out" and done.result == RunFolder(done.folder).result()
    assert same(tensors(RunFolder(done.folder)), tensors(run(**given, compact_weight=2)))

    assert scope_flwr.resume(done) == done and "This run is finished" in capsys.readouterr().out
    export = scope_flwr.export(done, tmp_path / "export", adapt=tiny["dataset"])
    assert scope_flwr.load(export).classes == scope_flwr.load(done).classes
    assert any(name.startswith("correction/") for name in tensors(RunFolder(export)))
    assert scope_flwr.report(done) == done.folder / "report.html"


def test_a_study_gives_rows_and_shows_as_a_table(tiny, tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text("variants:\n  <b>: {}")
    settings = tiny | {"output_dir": tmp_path / "out"}
    for job in planned(settings, str(file), "comm=0,1", "seeds=0,1")[1]:
        simulate(job.settings)
    table = scope_flwr.study(file, **settings | {"comm": (0, 1)}, seeds=range(2), quiet=True)
    assert [row["settings"]["comm"] for row in table] == [0, 1] and table.failed == 0
    runs = [RunFolder(table.folder / one["folder"]).result() for one in table[1]["runs"]]
    assert table[1]["mean_accuracy"] == pytest.approx(np.mean([r["test_accuracy"] for r in runs]))
    assert "<td>&lt;b&gt;, comm=1</td>" in table._repr_html_()
    assert repr(table) == (table.folder / "table.md").read_text()
    assert scope_flwr.report(table, tmp_path / "page.html").is_file()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scope_flwr.run(lrr=1), "Did you mean 'lr'"),
        (lambda: scope_flwr.run(lr=[1, 2]), "means a sweep"),
        (lambda: scope_flwr.run(comm=True), "whole number"),
        (lambda: scope_flwr.run("gone.yaml"), "Cannot read"),
        (lambda: scope_flwr.study("ablaton"), "Did you mean 'ablation'"),
        (lambda: scope_flwr.study(lr=[]), "one value"),
        (lambda: scope_flwr.resume("nowhere"), "not a run folder"),
        (lambda: scope_flwr.export("nowhere", "out"), "not the folder of a finished run"),
        (lambda: scope_flwr.report("nowhere"), "does not exist"),
    ],
)
def test_a_mistake_raises_a_scope_error_and_writes_nothing(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(scope_flwr.ScopeError, match=message):
        call()
    assert not list(tmp_path.iterdir())


def test_without_ray_a_simulation_is_refused_with_the_way_to_install_it(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", None)
    for start in (scope_flwr.run, scope_flwr.study):
        with pytest.raises(scope_flwr.ScopeError, match=r"needs Ray.*flwr\[simulation\]"):
            start(**tiny, output_dir=tmp_path / start.__name__)
    assert not (tmp_path / "run").exists()


def test_the_names_cost_no_import_until_they_are_used():
    code = """import sys, scope_flwr
assert not {"numpy", "flwr"} & set(sys.modules)
import scope_flwr.report.figures
assert all(callable(getattr(scope_flwr, name)) for name in scope_flwr.__all__ if name[0] != "_")
assert not {"torch", "ray"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(ROOT))


@pytest.mark.parametrize("command", ["predict", "resume", "deploy init"])
def test_help_marks_what_is_required_in_plain_brackets(command):
    text = CliRunner().invoke(app, [*command.split(), "--help"]).stdout
    assert "[required]" in text and "\\[" not in text
