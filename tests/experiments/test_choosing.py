import json
import shutil

import numpy as np
import pytest
from PIL import Image

import scope_flwr
from scope_flwr.api import choices, runs, studies
from scope_flwr.errors import ScopeError
from scope_flwr.report.write import write_report
from scope_flwr.simulation.run import simulate
from scope_flwr.store.folder import RunFolder
from tests.helpers import arguments, command, load_study
from tests.report.helpers import undrawn  # noqa: F401

# With the first penalty the head learns next to nothing.
SWEEP = {"method": "frozen", "head_penalty": "100000,0.001", "site_centring": False}


@pytest.fixture
def given(tiny, tmp_path):
    kept = {key: tiny[key] for key in ("model", "dataset", "image_size", "device", "test_domain")}
    return kept | SWEEP | {"output_dir": tmp_path / "out"}


@pytest.fixture
def ran(monkeypatch):
    """Do the runs in this process, and list their settings."""
    ran = []

    def run_jobs(folder, jobs, catalog, done, on_poll=None, started=None):
        for job in jobs:
            ran.append(job.settings)
            if job.settings.head_penalty == 7:
                job.folder.begin(job.settings)
                job.folder.fail(ScopeError("no luck"))
            else:
                simulate(job.settings)
            done(job)

    for module in (choices, studies):
        monkeypatch.setattr(module, "run_jobs", run_jobs)
    monkeypatch.setattr(runs, "_simulate", lambda settings, *_, **__: simulate(settings))
    return ran


def choice_of(table):
    (row,) = table
    return row["runs"][0]["choice"]


def test_leaving_a_source_out_gives_one_row_and_never_opens_the_fold(given, ran):
    table = scope_flwr.study(**given, choose_by="source_site", quiet=True)
    *trials, final = ran
    assert len(trials) == 2 * 3 and final.test_domain == "grey"
    for trial in trials:
        used = {trial.test_domain, *trial.source_domains.split("+")}
        assert used == {"blue", "green", "red"} and trial.source_domains.count("+") == 1
    results = [RunFolder.of(trial).result()["test_accuracy"] for trial in trials]
    scores = [own["score"] for own in choice_of(table)["candidates"]]
    assert scores == pytest.approx(np.reshape(results, (2, 3)).mean(axis=1))
    assert final.head_penalty == [100000, 0.001][np.argmax(scores)]
    assert table[0]["mean_accuracy"] == RunFolder.of(final).result()["test_accuracy"]
    assert f"chose head\\_penalty={final.head_penalty}".replace("\\", "") in repr(table)
    assert "chose" in write_report(table)[0].read_text()
    scope_flwr.study(**given, choose_by="source_site", quiet=True)
    assert len(ran) == 7


@pytest.mark.parametrize("choose_by", ["validation", "source_site"])
def test_the_held_out_images_have_no_say(given, ran, tmp_path, choose_by):
    first = scope_flwr.study(**given, choose_by=choose_by, quiet=True)
    data = shutil.copytree(given["dataset"], tmp_path / "data")
    rng = np.random.default_rng(0)
    for path in data.glob("grey/*/*"):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(path)
    changed = given | {"dataset": data, "output_dir": tmp_path / "again"}
    second = scope_flwr.study(**changed, choose_by=choose_by, quiet=True)
    assert choice_of(first) == choice_of(second)
    assert first[0]["mean_accuracy"] != second[0]["mean_accuracy"]


def test_validation_scores_are_in_every_summary(given, ran):
    table = scope_flwr.study(**given, quiet=True)
    for row, settings in zip(table, ran, strict=True):
        found = RunFolder.of(settings).result()["validation"]
        assert row["runs"][0]["validation"] == found and row["validation"] == found["accuracy"]


def test_a_candidate_that_fails_loses(given, ran):
    table = scope_flwr.study(**given | {"head_penalty": "7,1"}, choose_by="validation", quiet=True)
    assert choice_of(table)["chosen"] == {"head_penalty": 1} and table.failed == 1
    assert table[0]["complete"]


def test_each_shard_finishes_its_own_folds(given, ran):
    both = given | {"test_domain": "grey,red", "choose_by": "validation", "quiet": True}
    cells = scope_flwr.study(**both, shard="0/2")[0]["cells"]
    assert [cell["runs"] for cell in cells.values()] == [1, 0]
    assert scope_flwr.study(**both, shard="1/2")[0]["complete"] and len(ran) == 4


def test_every_method_gets_the_same_draws_and_a_row_of_its_own():
    words = ["method=scope,lora", "lr=0.001..0.1", "comm=2..4", "augment=general,photos"]
    rows, more = (load_study([*words, "choose_by=validation", f"draws={n}"]).rows for n in (20, 30))
    drawn = [(row.settings.lr, row.settings.comm, row.settings.augment) for row in rows]
    assert drawn[:20] == drawn[20:] and rows[:20] == more[:20]
    assert {row.group for row in rows} == {"method=scope", "method=lora"}
    rates, rounds, policies = map(set, zip(*drawn, strict=True))
    assert 0.001 <= min(rates) < 0.003 and 0.03 < max(rates) <= 0.1
    assert rounds == {2, 3, 4} and policies == {"general", "photos"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("choose_by=validation method=scope,fedavg", "nothing to choose among"),
        ("choose_by=source lr=1,2", "Did you mean 'source_site'"),
        ("choose_by=validation lr=1,2 selection=oracle", "never looks"),
        ("choose_by=validation lr=1,2 dp_epsilon=3", "does not count the choice"),
        ("choose_by=validation val_fraction=0.1,0.2", "changes the images it scores"),
        ("choose_by=source_site lr=1,2 protocol=per_site", "needs protocol=unseen"),
        ("draws=3 lr=1,2", "draws needs choose_by"),
        ("lr=0.1..1", "needs draws"),
        ("choose_by=validation draws=3 lr=1..0.1", "lower end first"),
        ("choose_by=validation draws=3 lr=0..1", "must be above 0"),
        ("choose_by=validation draws=1000000 lr=0.1..1", "the limit"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(words, message):
    with pytest.raises(ScopeError, match=message):
        load_study(words.split())


def test_one_source_cannot_be_left_out(given, ran):
    with pytest.raises(ScopeError, match="needs two source domains"):
        scope_flwr.run(**given, source_domains="red", choose_by="source_site")


@pytest.mark.parametrize("choose_by", ["validation", "source_site"])
@pytest.mark.parametrize("held_out", ["grey", None])
def test_a_single_run_chooses_and_then_trains(given, ran, choose_by, held_out):
    done = scope_flwr.run(**given | {"test_domain": held_out}, choose_by=choose_by, quiet=True)
    record = json.loads(done.folder.with_name("out-trials").joinpath("choice.json").read_text())
    penalty = scope_flwr.load(done).model.settings.head_penalty
    assert record["chosen"] == {"head_penalty": penalty} and done.result["test_domain"] == held_out
    if held_out:
        assert not [own for own in ran if "grey" in f"{own.test_domain} {own.source_domains}"]


@pytest.mark.slow
@pytest.mark.flower
def test_a_run_chooses_between_a_policy_and_a_users_function_on_ray(tiny, tmp_path):
    (tmp_path / "mine.py").write_text("def blank(images):\n    return images * 0\n")
    words = arguments(tiny | {"comm": 1, "augment": "none,mine.py:blank", "output_dir": "out"})
    done = command("run", *words, "choose_by=source_site", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "[6/6]" in done.stdout and "Chosen: augment=" in done.stdout
    assert RunFolder(tmp_path / "out").result()["test_domain"] == "grey"
