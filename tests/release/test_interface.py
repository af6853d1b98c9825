"""The names, commands, options, settings and hooks of release 0.1.0 keep their meaning."""

import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import typer.main

from scope_flwr.cli.main import app
from scope_flwr.config import resolve
from scope_flwr.config.registry import our_settings
from scope_flwr.experiments.study import load_study
from scope_flwr.migrations import ADDED_SETTINGS
from tests.helpers import EARLIER_RECIPE, FIRST_DEFAULTS, arguments, as_then, same, tensors
from tests.methods.helpers import train

HERE = Path(__file__).parent
THEN = json.loads((HERE / "interface.json").read_text())

# Keyword-only parameters follow the *, and = marks one that may be left out.
_SHARED = "expert_layers= drift_features= elma_temp= seed= sites= quorum= connect_timeout="
SIGNATURES = {
    "load": "run_folder * device= model= adapt= site=",
    "prediction:Predictor.predict": "self images",
    "prediction:Prediction": "path label confidence probabilities",
    "report:read_run": "path",
    "report:read_study": "path",
    "report:save_figure": "figure path",
    "report:write_report": "folder output=",
    "strategies:ExpertLayer": "name signatures axes= per_expert=",
    "strategies:check_expert_layers": "layers arrays forward * tolerance=",
    "strategies:ElmaDrift": f"* {_SHARED} fraction_train= fraction_evaluate= min_train_nodes= "
    "min_evaluate_nodes= min_available_nodes= weighted_by_key= arrayrecord_key= "
    "configrecord_key= train_metrics_aggr_fn= evaluate_metrics_aggr_fn=",
    "strategies:LegacyElmaDrift": f"* initial_parameters array_names= {_SHARED} fraction_fit= "
    "fraction_evaluate= min_fit_clients= min_evaluate_clients= min_available_clients= evaluate_fn= "
    "on_fit_config_fn= on_evaluate_config_fn= fit_metrics_aggregation_fn= "
    "evaluate_metrics_aggregation_fn=",
    "clients:attach_adapters": "vit * blocks= private_blocks_count= num_experts= expert_rank= "
    "where= avg_tokens= seed=",
    "clients:collect_moments": "batches",
    "clients:drift_loss": "features targets * lambda_mean= lambda_var= scale_free=",
    "clients:drift_targets": "config",
    "clients:reply_fields": "site * accuracy= moments=",
    "strategies.fedavg:FedAvgStrategy": "task record",
    "strategies.fedavg:FedAvgStrategy.advance": "self number sections event= by_site=",
    "clients.fedavg:FedAvgClient": "settings site backbone",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_worked_still_binds(name):
    path = f"scope_flwr.{name}" if ":" in name else f"scope_flwr:{name}"
    signature = inspect.signature(pkgutil.resolve_name(path))
    ordered, _, named = (part.split() for part in SIGNATURES[name].partition("*"))
    assert [word.rstrip("=") for word in ordered] == list(signature.parameters)[: len(ordered)]
    signature.bind(**{word.rstrip("="): None for word in ordered + named})
    signature.bind(**{word: None for word in ordered + named if not word.endswith("=")})


@pytest.mark.parametrize("name", THEN["commands"])
def test_a_command_takes_what_it_took(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    then = THEN["commands"][name]
    places = [(p.required, p.default) for p in command.params if p.param_type_name == "argument"]
    were = [(p["required"], p["default"]) for p in then if p["names"][0][0] != "-"]
    assert places[: len(were)] == were and not any(required for required, _ in places[len(were) :])
    options = {flag: p for p in command.params for flag in p.opts + p.secondary_opts}
    before = {flag: p for p in then for flag in p["names"] if flag.startswith("-")}
    if name == "predict":  # it adapts only when asked to, since that can spoil answers
        before |= {
            flag: was | {"default": False} for flag, was in before.items() if "adapt" in flag
        }
    for flag, was in before.items():
        assert (options[flag].required, options[flag].default) == (was["required"], was["default"])
    assert not [
        flag for flag in options.keys() - before if flag[0] == "-" and options[flag].required
    ]


@pytest.mark.parametrize("name", THEN["recipes"])
def test_every_method_and_recipe_has_the_settings_that_it_had(name):
    method, recipe = name.split()
    then = THEN["settings"] | THEN["recipes"][name]
    del then["cache_dir"]  # this user's
    changed = {"select_by": "balanced_accuracy"} if recipe == "tuned" else {}
    now = resolve(as_then({"method": method, "recipe": recipe})).as_dict()
    assert now.items() >= (then | changed).items()
    assert resolve(then).as_dict().items() >= then.items()


def test_a_later_setting_says_what_a_stored_run_without_it_means():
    later = [one for key, one in our_settings().items() if key not in THEN["settings"]]
    assert [one.name for one in later if one.name not in ADDED_SETTINGS] == []


def test_the_same_command_finds_the_same_study_folder():
    words = ["method=scope,frozen", "lr=0.1,0.2", *arguments(EARLIER_RECIPE | FIRST_DEFAULTS)]
    assert load_study(words).folder.name == THEN["study_folder"]


def test_a_method_that_was_written_on_the_releases_hooks(tiny, tmp_path):
    method = str(HERE / "hooks/every_hook.yaml")
    folder = train(tiny, tmp_path, method, comm=3)
    rounds = [event for event in folder.events() if event["event"] == "train"]
    assert [list(event["sites"]) for event in rounds] == [["blue", "green"]] * 3
    assert [(e["prepared"], e["visits"]) for e in rounds] == [(2, 2), (4, 4), (6, 6)]
    assert all(event["shrink"] > 0 for event in rounds)
    refused = [event["causes"] for event in folder.events() if event["event"] == "left_out"]
    assert refused == [{"red": "Its reply was refused: it is red."}] * 6
    first, second = (tensors(folder.site(name)) for name in ("blue", "green"))
    gap = second.pop("shared/head.2.bias") - first.pop("shared/head.2.bias")
    np.testing.assert_allclose(gap, 1, atol=1e-6)
    assert same(first, second)
