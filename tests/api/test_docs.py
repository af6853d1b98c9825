"""The manual's own examples.

A block that begins with a comment such as `# idea.py` is a file beside the page's other examples.
A Python block that begins with an import is a program, and is run. Every command is parsed, and its
settings are resolved. One that trains with a page's file is run too. Every link must resolve.
"""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path
from string import Template

import pytest
import typer.main
from PIL import Image

import scope_flwr
from benchmarks.__main__ import PARTS
from scope_flwr.api import runs, studies
from scope_flwr.cli.common import callbacks_of
from scope_flwr.cli.main import app
from scope_flwr.config import read_arguments, resolve
from scope_flwr.config.arguments import chooses, with_files
from scope_flwr.experiments.study import expand_choice
from scope_flwr.simulation.run import simulate
from tests.helpers import ROOT, load_study, same, tensors
from tests.report.helpers import undrawn  # noqa: F401
from tests.tracking.conftest import in_process  # noqa: F401

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
# What the pages leave to the reader.
READERS_FILES = {"my.yaml": "comm: 2"}
VARIABLES = {"SLURM_ARRAY_TASK_ID": "1"}


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.M | re.S)
    return [code for language, code in fenced if language in languages]


def files(page):
    named = (re.match(r"# (\w+\.(?:py|yaml))\b", code) for code in blocks(page, "python", "yaml"))
    return {match[1]: match.string for match in named if match}


def programs(page):
    return [code for code in blocks(page, "python") if code.startswith(("import ", "from "))]


def commands(page):
    """Each command's words, with the page's variables filled in, and no `[OPTIONAL]` part."""
    variables = dict(VARIABLES)
    for line in "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines():
        line = re.sub(
            r" \[[^]]*\](\.\.\.)?| SETTINGS$", "", Template(line).safe_substitute(variables)
        )
        words = shlex.split(line, comments=True)
        if len(words) == 1 and (assigned := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            variables[assigned[1]] = assigned[2]
        elif words:
            yield words


def parsed(words):
    """The name of a `scope-flwr` command, and its arguments and options by name."""
    command, name, words = typer.main.get_command(app), [], list(words[1:])
    while hasattr(command, "commands"):
        name.append(words.pop(0))
        command = command.commands[name[-1]]
    return " ".join(name), command.make_context(name[-1], words).params


def trainings(page):
    """The `scope-flwr run` commands that use a method or other code that the page shows."""
    code = [name for name, text in files(page).items() if ".py" in name or "extends:" in text]
    words = (words for words in commands(page) if words[:2] == ["scope-flwr", "run"])
    return [command for command in words if any(name in " ".join(command) for name in code)]


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.M | re.S)


def links(path):
    """The relative targets of a page's links and pictures."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(path)))
    return [target for target in targets if "://" not in target]


def anchors(path):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(path):
    for link in links(path):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.fixture
def beside_its_files(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in (READERS_FILES | files(page)).items():
        Path(name).write_text(content)


@pytest.fixture
def small(tiny, monkeypatch, in_process):  # noqa: F811
    """Train in this process on the tiny data, whatever an example names, and for one round."""

    def shrunk(files, given):
        given = with_files(files, given)
        if "dataset" not in given:  # It resumes a run.
            return given | {"comm": 2}
        kept = ("model", "dataset", "test_domain", "image_size", "adapter_blocks", "local_epochs")
        smaller = {key: tiny[key] for key in kept} | {"comm": 1, "source_domains": "red+blue"}
        if given.get("method") == "frozen":
            del smaller["comm"], smaller["adapter_blocks"]
        return given | smaller | ({"seeds": 0} if "seeds" in given else {})

    for module in (runs, studies):
        monkeypatch.setattr(module, "with_files", shrunk)


@pytest.mark.usefixtures("beside_its_files")
@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "sh", "bash")))
def test_every_command_parses_and_its_settings_resolve(page):
    for words in commands(page):
        if words[:2] == ["python", "-m"]:
            assert find_spec(words[2]), words
            parts = [word for word in words[3:4] if words[2] == "benchmarks" and "=" not in word]
            assert set(parts) <= PARTS.keys(), words
        if words[0] != "scope-flwr":
            continue
        name, options = parsed(words)
        arguments = list(options.get("arguments") or [])
        if name == "benchmark":
            assert load_study(arguments).rows
        elif name in ("run", "cost"):
            (expand_choice if chooses(given := read_arguments(arguments)) else resolve)(given)
        elif name == "deploy run":
            resolve({"sites": "a+b+c"} | read_arguments(arguments))


@pytest.mark.usefixtures("beside_its_files", "small")
@pytest.mark.parametrize("page", sorted(filter(trainings, PAGES)))
def test_a_pages_own_files_train(page):
    for number, words in enumerate(trainings(page)):
        options = parsed(words)[1]
        given = read_arguments(options["arguments"]) | {"dataset": "", "output_dir": f"out{number}"}
        callbacks = callbacks_of(options["callback"], options["mlflow"])
        run = runs.start_run(runs.with_files([], given), runs.console(quiet=True), callbacks)
        assert run.result["validation"], words


@pytest.mark.usefixtures("beside_its_files", "small")
@pytest.mark.parametrize("page", sorted(filter(programs, PAGES)))
def test_a_pages_programs_run(page, finished, tiny, caplog):
    for name in ("first", "FOLDER"):
        shutil.copytree(finished.path, f"runs/{name}")
    shutil.copytree(f"{tiny['dataset']}/grey/down", "more_images")
    Image.open("more_images/down0.png").save("a.jpg")
    names = {}
    for code in programs(page):
        if "my-study" in code:
            scope_flwr.study(dataset="", output_dir="my-study", quiet=True)
        if "Mlflow" not in code or find_spec("mlflow"):
            exec(compile(code, page, "exec"), names)
    assert "the callback" not in caplog.text


@pytest.mark.usefixtures("beside_its_files")
@pytest.mark.parametrize("page", ["adding-a-method.md"])
def test_the_shown_strategy_takes_the_mean_in_round_1_and_less_of_it_later(page, tiny):
    (code,) = (code for code in blocks(page, "python") if "class Damped" in code)
    Path("damped.py").write_text(f"from scope_flwr.strategies import ScopeStrategy\n{code}")
    Path("damped.yaml").write_text("extends: scope\nstrategy: damped:Damped")
    given = tiny | {"select_by": "last", "source_domains": "red+blue"}
    damped, plain = (simulate(resolve(given | {"method": m})) for m in ("damped.yaml", "scope"))
    first, second = (
        [event["loss"] for event in folder.events() if event["event"] == "train"]
        for folder in (damped, plain)
    )
    assert first == pytest.approx(second, rel=1e-3) and not same(tensors(damped), tensors(plain))


def test_every_python_block_is_python():
    for page in PAGES:
        for code in blocks(page, "python"):
            compile(code, page, "exec")


def test_every_link_and_anchor_resolves():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
    assert [f"{page.name}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_page_or_heading_counts_as_broken(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# A site's `key`\n[1](#a-sites-key) [`2`](a.md#gone) ![3](gone.svg)")
    assert list(broken_links(page)) == ["a.md#gone", "gone.svg"]


def test_the_readme_leads_to_every_page():
    pages = {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}
    assert pages <= set(links(ROOT / "README.md"))
