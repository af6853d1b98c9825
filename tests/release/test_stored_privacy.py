"""What release 0.2.0 stored of private runs is shown with a true ε."""

import json
from pathlib import Path

import pytest

import scope_flwr
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.report import write_report
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.model_file import load_model
from tests.helpers import resume
from tests.report.helpers import undrawn  # noqa: F401

pytestmark = pytest.mark.usefixtures("stored")

RELEASE = "0.2.0"


def ledgers(folder):
    return [Ledger(path.parent) for path in sorted(folder.path.glob("sites/*/privacy.json"))]


def test_an_old_models_card_and_report_do_not_understate_its_epsilon():
    folder = RunFolder(Path("finished/private"))
    stated = json.loads(folder.result_file.read_text())["epsilon"]
    true = max(ledger.spent() for ledger in ledgers(folder))
    privacy = folder.result()["privacy"]
    assert 1.5 * stated < true and folder.result()["epsilon"] == privacy["epsilon"] == 2 * stated
    assert max(Ledger(one.folder, delta=privacy["delta"]).spent() for one in ledgers(folder)) <= 16
    export = scope_flwr.export(folder.path, "again", model="vit")
    assert load_model(export / "model.safetensors")[1].privacy == privacy
    for page in (export / "model_card.md", write_report(folder.path)[0]):
        assert "which is too low" in page.read_text()


def test_an_interrupted_run_warns_before_it_spends_and_ends_with_its_true_epsilon(expected):
    folder = RunFolder(Path("interrupted/private").absolute())
    resume(folder, dataset=expected["runs"]["private"]["dataset"], model="vit", cache_dir="cache")
    kinds = [event["event"] for event in folder.events()]
    warning = folder.events()[kinds.index("resumed") + 1]
    assert "will spend more than its dp_epsilon=8" in warning["text"]
    privacy = load_model(folder.model)[1].privacy
    assert privacy["epsilon"] == max(ledger.spent() for ledger in ledgers(folder)) > 8
    assert privacy["delta"] == 1e-5 and "more than dp_epsilon=8" in privacy["covers"]
    assert all(len(ledger.charges()) == 4 for ledger in ledgers(folder))
