import html
import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from scope_flwr.cli.report import report
from scope_flwr.errors import ScopeError
from scope_flwr.report import figures, read_run, save_figure, write_report
from scope_flwr.report.page import Page, Section, Table, Text, render
from scope_flwr.report.write import build_page
from tests.report.helpers import make_run

CLASSES = ("_$\\nosuch$", "<script>猫&</script>")
SITES = ("_north", "$a$ <b>")


def blocks(page, kind):
    return [own for section in page.sections for own in section.blocks if isinstance(own, kind)]


def words(page):
    return " ".join(block.words for block in blocks(page, Text))


def names(page):
    return {chart.name for chart in page.charts}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report") / "run"
    make_run(folder, classes=CLASSES, sites=SITES, warnings=["Empty: /home/ann/scans/x"])
    write_report(folder)
    return folder, (folder / "report.html").read_text(encoding="utf-8")


def test_every_figure_is_in_the_page_and_a_pdf(written):
    folder, text = written
    shown = re.findall(r'<figure id="(.+?)"><svg', text)
    assert len(shown) == 11
    assert sorted(shown) == sorted(path.stem for path in (folder / "figures").iterdir())
    assert all(path.read_bytes().startswith(b"%PDF") for path in (folder / "figures").iterdir())


def test_the_page_holds_no_link_picture_or_path(written):
    folder, text = written
    assert not re.search(r'https?:|src=|href="[^#]|url\([^#]|<image|<img|/home/ann', text)
    assert str(folder) not in text
    assert "Empty: …/x" in text


def test_the_page_gives_the_figures_worked_by_hand(written):
    text = written[1]
    assert "95% interval 39.7–89.2%" in text
    for name, value in [("Sensitivity", "75.0%"), ("Specificity", "66.7%"), ("AUROC", "0.833")]:
        assert f"<td>{name}</td><td>{value}</td>" in text
    assert f"Positive class: {html.escape(CLASSES[1])}" in text
    assert "ECE 32.0%" in text
    assert "<td>block5_qkv</td><td>2 3 1</td>" in text
    assert "<td>500</td><td>1,000</td><td>2</td><td>0</td><td>2,500</td>" in text


def test_names_stay_text(written):
    text = written[1]
    assert "<script" not in text and "<b>" not in text
    drawing = re.search(r'<figure id="tsne">.*?</svg>', text, re.DOTALL)[0]
    drawn = {html.unescape(own) for own in re.findall(r">([^<]*)</text>", drawing)}
    assert {*CLASSES, *SITES, "east (held out)"} <= drawn


def test_only_our_commands_are_set_as_code():
    text = render(Page("", "", [], [Section("A", [Text("`scope-flwr x <b>` and `<i>`")])]))
    assert "<p><code>scope-flwr x &lt;b&gt;</code> and `&lt;i&gt;`</p>" in text


def test_curves_and_weights_are_the_recorded_ones(written, tmp_path):
    run = read_run(written[0])
    figure = figures.accuracy_by_round(run)
    validation, held_out, selected = figure.axes[0].lines
    assert validation.get_ydata() == pytest.approx([80, 90, 80])
    assert held_out.get_ydata() == pytest.approx([60, 70, 80])
    assert selected.get_xdata()[0] == 1
    assert "not used for selection" in figure.legends[0].get_texts()[1].get_text()
    cells = [own.get_text() for own in figures.blend_weights(run).axes[0].texts]
    assert cells == ["50.0", "33.3", "50.0", "66.7"]  # block 5 comes before block 11
    cells = [own.get_text() for own in figures.expert_use(run).axes[0].texts]
    assert cells == ["50", "30", "20", "30", "20", "50"]
    save_figure(figure, tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_frozen_has_no_rounds(tmp_path):
    page = build_page(make_run(tmp_path / "run", "frozen", rounds=0))
    assert names(page) == {"roc", "class-accuracy", "confusion", "calibration", "tsne"}
    assert "no round of training" in words(page)
    assert "not clearly better than always naming the commonest class" in words(page)


def test_fedavg_without_a_held_out_domain_or_validation(tmp_path):
    page = build_page(make_run(tmp_path / "run", "fedavg", domain=None, validation=False))
    assert names(page) == {"expert-use", "traffic"}
    for reason in ("No domain was held out", "no validation images", "ELMA did not run"):
        assert reason in words(page)


def test_a_failed_run_shows_its_cause_and_its_rounds(tmp_path):
    page = build_page(make_run(tmp_path / "run", error="The loss is not finite."))
    assert "This run failed: The loss is not finite." in words(page)
    assert "accuracy-by-round" in names(page)
    assert not page.headlines


def test_many_classes_and_sites(tmp_path):
    classes, sites = [f"class {i}" for i in range(65)], [f"site {i}" for i in range(100)]
    page = build_page(make_run(tmp_path / "run", classes=classes, sites=sites))
    charts = {chart.name: chart for chart in page.charts}
    drawn = [own.get_text() for own in charts["ltta-weights"].figure.axes[0].get_yticklabels()]
    assert drawn == sites[-16:]
    assert "Only the 16 sites" in charts["ltta-weights"].reading
    assert {65, 100} <= {len(table.rows) for table in blocks(page, Table)}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", "", "neither a run nor a study"),
        ("result.json", "{", "result.json is damaged"),
        ("result.json", '{"format_version": 99}', "Upgrade"),
        ("metrics.jsonl", "{\n", "metrics.jsonl is damaged"),
        ("summary.json", "{}", "not the summary of a study"),
        ("report.html", "mine", "is not a report"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ScopeError, match=cause):
        write_report(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(ScopeError, match="does not exist"):
        write_report(tmp_path / "gone")


def test_the_command_writes_elsewhere_and_again(tmp_path):
    folder = make_run(tmp_path / "run", "fedavg", domain=None, validation=False)
    app, output = typer.Typer(), tmp_path / "mine.html"
    app.command()(report)
    contents = set()
    for _ in range(2):
        assert CliRunner().invoke(app, [str(folder), "--output", str(output)]).exit_code == 0
        contents.add(output.read_bytes())
    assert len(contents) == 1
    assert (tmp_path / "mine-figures" / "traffic.pdf").is_file()
    assert not (folder / "report.html").exists()


def test_no_torch_flower_or_ray():
    code = "import sys, scope_flwr.report; assert not {'torch', 'flwr', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_settings_that_the_run_read_are_listed(finished, tmp_path):
    page = write_report(finished.path, tmp_path / "page.html")[0].read_text()
    assert all(f">{key}<" in page for key in ("lr", "elma_temp", "inv_temp", "test_domain"))
    assert not [key for key in ("kl_weight", "network_width", "num_clients") if key in page]
