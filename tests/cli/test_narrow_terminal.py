"""No word or figure breaks across lines."""

import io
import re
import shlex
import sys
from pathlib import Path

import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from scope_flwr.api.output import console
from scope_flwr.api.progress import show_result
from scope_flwr.api.terminal_table import print_table
from scope_flwr.cli.main import app
from scope_flwr.deploy import node
from scope_flwr.deploy.bundles import write_bundles
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.status import Activity, SiteStatus
from scope_flwr.store.folder import RunFolder
from scope_flwr.wrapping import say, wrap
from tests.data.helpers import write_tree

FIGURES = ["85.0 ± 1.2†", "0.125 GB", "ε = 1.50", "+2.0 (-0.5 to +4.5)", "3 of 1,200 images"]
FIGURES += ["70.0% (95% interval 39.7% to 89.2%)", "`scope-flwr adapt my-site`", "/a/well-known/b"]
LONG = "university_hospital_of_the_northern_region"


@pytest.fixture(autouse=True)
def eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")


def printed(monkeypatch, show, is_terminal=True):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen)
        show(console())
    return re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue())


def widest(text):
    return max(map(cell_len, text.splitlines()))


@pytest.mark.parametrize("figure", FIGURES)
def test_a_figure_stays_whole_wherever_the_line_ends(figure):
    for start in range(40, 80):
        lines = wrap(text := f"{'x' * start} is {figure}, and so on for some more words.", 80)
        assert " ".join(lines) == text and max(map(len, lines)) <= 80
        assert any(figure in line for line in lines)


def test_a_terminal_gets_wrapped_text_and_a_file_whole_lines(monkeypatch):
    path = "/" + "folder/" * 15
    text = f"  {'word ' * 14}猫猫猫猫猫 is in {path} now"
    assert printed(monkeypatch, lambda out: out.print(text), is_terminal=False) == f"{text}\n"
    assert printed(monkeypatch, lambda out: out.print(text)).splitlines() == [
        f"  {'word ' * 13}word",
        "  猫猫猫猫猫 is in",
        f"  {path}",
        "  now",
    ]


def test_a_nodes_line_is_wrapped_in_a_terminal_and_whole_in_its_log(monkeypatch, tmp_path):
    config = NodeConfig.of({"name": "a", "data": "images", "state": "."}, tmp_path)
    text = f"{'word ' * 14}sent 1,200 images in round 3"
    shown = printed(monkeypatch, lambda out: node.log(config, text))
    assert shown.splitlines() == [f"a: {'word ' * 14}sent", "1,200 images in round 3"]
    assert printed(monkeypatch, lambda out: node.log(config, text), False) == f"a: {text}\n"
    assert (tmp_path / node.LOG_NAME).read_text().count(text) == 2


def test_a_named_path_with_spaces_stays_whole(monkeypatch):
    path = Path("/my runs", LONG, "the first try of the new year")
    shown = printed(monkeypatch, lambda out: say(f"The run in {path} is finished.", path))
    assert shown.splitlines() == ["The run in", str(path), "is finished."]


def test_a_long_command_can_still_be_pasted():
    command = f"scope-flwr deploy node '/my sites/{LONG} a b c d e f g' --data IMAGES"
    first, *lines = wrap(f"To go on: {command}", 80)
    assert first.startswith("To go on:") and max(map(len, [first, *lines])) <= 80
    pasted = "\n".join([first.removeprefix("To go on:"), *lines])
    assert "\n" not in (joined := pasted.strip().replace("\\\n", ""))
    assert shlex.split(joined) == shlex.split(command)


@pytest.mark.parametrize(
    "name", ["a", "a name of many words " * 5, f"model={LONG}/{LONG[:25]}", "猫" * 20]
)
def test_a_wide_table_goes_on_below_and_repeats_the_names(monkeypatch, name):
    head = ["", LONG, *(f"site number {n}" for n in range(8)), "Minus the first row (95%)"]
    rows = [[f"{name}{r}", *(f"{r}{c}.0 ± 1.5 (2/3 runs)" for c in range(10))] for r in (1, 2)]
    text = printed(monkeypatch, lambda out: print_table(out, head, rows))
    assert widest(text) <= 80 and all(words in text for words in head[:-1])
    assert all(text.count(cell) == 1 for row in rows for cell in row[1:])
    tables = text.strip().split("\n\n")
    assert len(tables) > 1
    assert all(set(row[0].split()) <= set(table.split()) for table in tables for row in rows)


def test_heads_wrap_before_a_table_is_split(monkeypatch):
    head = ["Class", *["Score without adapting"] * 6]
    text = printed(monkeypatch, lambda out: print_table(out, head, [["a", *["1.0%\n0–2%"] * 6]]))
    assert widest(text) <= 80 and "\n\n" not in text.strip()
    assert text.strip().splitlines()[-1].split() == ["0–2%"] * 6


def test_a_runs_result_keeps_long_names_whole(monkeypatch, tmp_path):
    result = {"selected_round": 1, "validation": {}, "upload_values": 1000, "test_images": 9}
    result |= {"test_domain": f"{LONG}_and_its_laboratory", "test_accuracy_unadapted": 0.25}
    result |= {"test_accuracy": 0.5, "test_balanced_accuracy": 0.5}
    text = printed(monkeypatch, lambda out: show_result(RunFolder(tmp_path), result, out))
    assert widest(text.partition("Run folder")[0]) <= 80
    assert result["test_domain"] in text and "50.0% (25.0% without adapting)" in text


def test_data_keeps_long_names_whole(tmp_path):
    items = [(f"{LONG}_{n}", f"{LONG}_class", 0) for n in range(3)]
    text = CliRunner().invoke(app, ["data", str(write_tree(tmp_path / "set", items=items))]).stdout
    table = text.rpartition("\n\n")[0]
    assert widest(table) <= 80 and {name for item in items for name in item[:2]} <= set(
        table.split()
    )


def test_status_keeps_names_and_causes_whole(monkeypatch, tmp_path):
    busy = Activity(stage="round 12: training", share=0.5, seconds_left=4000)
    cause = "Its clock is about 400 s ahead of the coordinator's, so its signature has expired."
    statuses = {LONG: SiteStatus(connected=True, activity=busy)}
    statuses["b"] = SiteStatus(connected=False, refused=cause)
    monkeypatch.setattr("scope_flwr.cli.deploy.ask_statuses", lambda port: statuses)
    monkeypatch.setattr("scope_flwr.deploy.daemons.operator_port", lambda bundle: 0)
    write_bundles(tmp_path / "f", ["a", "b", "c"], "localhost", 8000, None)
    text = CliRunner().invoke(app, ["deploy", "status", str(tmp_path / "f/coordinator")]).stdout
    assert widest(text) <= 80 and {LONG, *cause.split()} <= set(text.split())
    assert "400 s" in text and "1:06:40 left" in text
