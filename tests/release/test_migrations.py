"""The pure functions. The other files here open what the releases really wrote."""

import pytest

from scope_flwr import migrations
from scope_flwr.config import resolve
from scope_flwr.errors import ScopeError
from scope_flwr.report import read_run
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import resumed_settings
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("version", "blend", "corrects"),
    [(1, "none", False), (1, "layer_wise", True), (2, "none", True)],
)
def test_a_first_model_corrected_only_what_it_blended(version, blend, corrects):
    settings = {"ttablend_target": blend, "tta_correction": True}
    header = migrations.model_header({"format_version": version, "settings": settings})
    assert header["settings"]["tta_correction"] is corrects and header["lineage"] is None
    assert settings["tta_correction"] is True


@pytest.mark.parametrize(("reads", "centres"), [({"site_centring"}, True), ({"lr"}, False)])
def test_a_method_that_ignored_centring_goes_on_without_it(reads, centres):
    stored = {"protocol": "unseen", "head_init": "ridge", "site_centring": True}
    assert migrations.settings_to_resume(stored, reads)["site_centring"] is centres


def test_a_users_rule_becomes_an_aggregator_whose_file_a_resume_can_name(tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.begin(resolve({}).replace(agg_strategy="old_rules:median"))
    stored = read_run(folder.path).settings_read  # Nothing can import that module.
    assert stored["agg_strategy"] == "old_rules:median"
    (tmp_path / "old_rules.py").write_text("def median(round): ...")
    settings = resumed_settings(folder, {"aggregator": (rule := f"{tmp_path}/old_rules.py:median")})
    assert (settings.aggregator, settings.agg_strategy) == (rule, "fedavg")


def test_only_a_whole_settings_file_gets_the_earlier_defaults():
    keys = ["lr", "comm", "calibrate"]
    assert migrations.given_settings({"lr": 1}, keys) == {"lr": 1}
    assert migrations.given_settings({"lr": 1, "comm": 2}, keys)["calibrate"] is False


@pytest.mark.parametrize("key", sorted(migrations.STORED_ONLY))
def test_a_key_of_stored_files_is_never_offered(key):
    assert key not in (ROOT / "docs/settings.md").read_text()
    with pytest.raises(ScopeError) as refusal:
        resolve({key[:-1]: "own"})
    assert key not in str(refusal.value)
