import json
import shutil

import typer
from typer.testing import CliRunner

from scope_flwr.cli.cache import cache as cache_command
from scope_flwr.cli.data import data
from scope_flwr.data.dataset import load_dataset
from scope_flwr.data.sources import open_catalog
from tests.data.helpers import CLASSES, SIZE, write, write_tree


def run(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_data_reports_every_problem_as_json(tree, cache):
    result = run(data, tree, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["counts"]["art"] == dict.fromkeys(CLASSES, 3)
    for name in ("a.png", "b.png", "c.nii"):
        write(tree / "art/dog" / name, b"")
    shutil.copy(tree / "art/dog/0.png", tree / "real_world/dog/copy.png")
    result = run(data, tree, "--json")
    assert result.exit_code == 1
    kinds = sorted(problem["kind"] for problem in json.loads(result.stdout)["problems"])
    assert kinds == ["bad-image", "bad-image", "duplicate", "unread-format"]
    assert not cache.folder.exists()


def test_data_shows_names_as_they_are(tmp_path):
    items = [(f"[red]hospital number {n}", "[bold]", 0) for n in range(9)]
    result = run(data, write_tree(tmp_path / "set", items=items))
    assert all(domain in result.stdout for domain, _, _ in items)
    assert "[bold]" in result.stdout


def test_cache_shows_and_clears(tree, cache):
    load_dataset(open_catalog(str(tree), cache), SIZE, cache).close()
    assert str(cache.folder) in run(cache_command).stdout
    assert cache.size > 0
    assert run(cache_command, "--clear", f"cache_dir={cache.folder}").exit_code == 0
    assert cache.size == 0
