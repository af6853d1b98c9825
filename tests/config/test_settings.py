import tomllib

import pytest

from scope_flwr.config import dataset_source, load_settings, resolve
from scope_flwr.config.declaration import BY_RECIPE, Setting
from scope_flwr.config.library import names, recipe_entry
from scope_flwr.config.registry import our_settings
from scope_flwr.config.unread import unread_settings
from scope_flwr.errors import ScopeError
from scope_flwr.migrations import ADDED_SETTINGS, STORED_ONLY
from scope_flwr.store.model_file import load_model
from scope_flwr.store.resume import resumed_settings
from scripts.write_settings import generated
from tests.helpers import ROOT


def test_the_paper_recipe_has_the_published_values():
    published = """batch_size=32 test_batch_size=32 local_epochs=10 comm=20 lr=0.001 lr_policy=step
        private_blocks_count=4 where=every_qkv agg_strategy=elma elma_temp=0.5 aux_loss_weight=0.01
        do_drift=true drift_lambda_mean=5 drift_lambda_var=5 ttablend_target=layer_wise
        domain_tracker=offline_cosine_muvar avg_tokens=false batch_agg_type=pre_similarity
        inv_temp=2 normalize_features=true model=clip_moe_style num_classes=7 optimizer=sgd
        momentum=0.9 weight_decay=5e-4 adapter_blocks=1+3+6+8+10+11"""
    recipe = ["recipe=paper", "dataset=PACS"]
    assert load_settings(recipe) == load_settings(recipe + published.split())


def test_a_file_the_command_line_and_flowers_run_config_agree(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_bytes("\ufefflr: 1e-3\r\ncomm: 9\r\ndo_drift: no\r\ntest_domain: no\r\n".encode())
    settings = load_settings(["comm=2", str(file)])
    assert (settings.lr, settings.comm, settings.do_drift) == (0.001, 2, False)
    assert settings == load_settings(["lr=1e-3", "comm=2", "do_drift=false", "test_domain=no"])
    given = {"lr": 0.001, "comm": 2, "do_drift": False, "test_domain": "no"}
    assert settings == resolve(given)


@pytest.mark.parametrize("words", [["test_domain="], ["recipe=paper", r"group_pattern=^\d{1,3}${"]])
def test_settings_survive_being_stored(words):
    settings = load_settings(words)
    assert resolve(settings.as_dict()) == settings


def test_a_runs_settings_file_repeats_it(finished):
    again = load_settings([str(finished.path / "settings.yaml")])
    assert again.comm == 2 and again.output_dir is None


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("batchsize=3", "Did you mean 'batch_size'"),
        ("xyzzy=3", r"nearest of the \d+ names are \w+, \w+, \w+\.$"),
        ("agg_strategy=elmo", "Did you mean 'elma'"),
        ("method=skope", "Did you mean 'scope'"),
        ("recipe=x", "Choose from: paper, tuned"),
        ("comm=2.5", "whole number"),
        ("lr=fast", "a number"),
        ("lr=nan", "above 0"),
        ("lr=", "a number"),
        ("flip_prob=2", "from 0 to 1"),
        ("do_drift=perhaps", "true or false"),
        ("adapter_blocks=1,3", r"1\+3\+6"),
        ("adapter_blocks=0+3", "from 1"),
        ("ttablend_target=both", "release_private_trunk=true"),
        ("method=frozen comm=3", "needs comm=0"),
        ("sites=a+A", "distinct names"),
        ("sites=a+b test_domain=a", "no place in a deployment"),
        ("sites=a+b release_private_trunk=true", "only a site can consent"),
        ("cartoon", "neither a YAML file nor"),
        ("gone.yaml", "Cannot read"),
    ],
)
def test_a_mistake_is_explained(word, message):
    with pytest.raises(ScopeError, match=message):
        load_settings(word.split())


@pytest.mark.parametrize("text", ["lr: 1\nlr: 2", "lr: [1", "- lr", "lr:\n  a: 1", "lr: [1, 2]"])
def test_a_bad_file_is_refused(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ScopeError, match=r"run\.yaml|lr"):
        load_settings([str(tmp_path / "run.yaml")])


def test_paths_become_absolute_and_names_stay_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my, data").mkdir()
    settings = load_settings(["dataset=my, data", "output_dir=out"])
    assert (settings.dataset, settings.output_dir) == (f"{tmp_path}/my, data", f"{tmp_path}/out")
    assert dataset_source("OfficeHome", None) == ("flwrlabs/office-home", None)
    assert dataset_source("vlcs", "copy") == ("copy", None)
    with pytest.raises(ScopeError, match="data_dir="):
        dataset_source("vlcs", None)


def test_each_recipe_gives_just_the_keys_that_have_no_default():
    by_recipe = {key for key, one in our_settings().items() if one.default is BY_RECIPE}
    assert all(recipe_entry(name).keys() == by_recipe for name in names("recipes"))


def test_the_docs_tables_and_flowers_list_follow_the_declarations():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "run `make settings`"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["flwr"]["app"]["config"] == dict.fromkeys(
        {*our_settings(), "resume"} - STORED_ONLY, ""
    )
    assert all(one.help for one in our_settings().values())


def test_a_stored_run_that_lacks_a_setting_means_what_was_done_before_it(run, monkeypatch):
    folder = run(comm=1)
    later = Setting("later", bool, False, default=True, help="A new habit")
    monkeypatch.setitem(ADDED_SETTINGS, "later", False)
    monkeypatch.setitem(our_settings(), "later", later)
    assert resolve({}).later is True
    assert resumed_settings(folder, {}).later is False
    assert load_model(folder.model)[1].run_settings().later is False


@pytest.mark.parametrize(
    ("given", "read", "unread"),
    [
        ({}, "lr elma_temp inv_temp num_experts", "kl_weight network_width num_clients head_width"),
        ({"method": "frozen"}, "model image_size", "lr num_experts do_drift crop_min_area"),
        ({"method": "fedavg"}, "lr common_start tta_correction", "elma_temp private_blocks_count"),
        (
            {"method": "fedpall"},
            "kl_weight head_width server_lr",
            "model test_domain tta_correction prox_mu",
        ),
        ({"method": "fedpall"}, "lr", "prox_mu"),
        ({"do_drift": False}, "moments", "drift_form drift_lambda_mean"),
    ],
)
def test_what_a_run_reads(given, read, unread):
    keys = [*read.split(), *unread.split()]
    assert unread_settings(keys, resolve(given)) == unread.split()
