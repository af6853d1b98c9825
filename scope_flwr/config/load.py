"""Layer the defaults, conf/ and what the user gave into checked settings."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scope_flwr.config import descriptions, extensions
from scope_flwr.config.arguments import read_arguments, read_file
from scope_flwr.config.declaration import BY_RECIPE, Setting
from scope_flwr.config.groups import SHARED, keys_of
from scope_flwr.config.groups.data import NO_DATASET
from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION, VIT
from scope_flwr.config.library import (
    conf,
    dataset_key,
    is_method_file,
    named_dataset,
    network_entry,
    recipe_entry,
)
from scope_flwr.config.method import Method, Traits
from scope_flwr.config.policies import policy_values
from scope_flwr.config.protection import check_protection, protected_values
from scope_flwr.config.registry import RESERVED, find_method, our_settings, suggest_setting
from scope_flwr.config.settings import Settings
from scope_flwr.config.tasks import check_task, for_task, task_values
from scope_flwr.errors import ScopeError
from scope_flwr.files import default_cache_dir
from scope_flwr.migrations import as_stored, given_settings

_OF_THE_ADAPTERS = (
    *("adapter_blocks", "where", "expert_form"),
    *("num_experts", "expert_rank", "lora_alpha"),
)


def load_settings(arguments: Sequence[str] = ()) -> Settings:
    """Read and resolve a command's `[FILE.yaml] [key=value ...]`."""
    return resolve(read_arguments(arguments))


def resolve(given: Mapping[str, Any]) -> Settings:
    """Complete and check the settings that a user gave, whose values may be text.

    Later layers win: the defaults, the recipe, the data set's settings, and `given`. A component
    of the user's that `given` names is imported, so open a stored run with `stored_settings`.
    """
    given = given_settings(given, SHARED)
    method, lead = _methods(given)
    declared = our_settings() | lead.settings | method.settings
    named = method.defaults | dict(given) | method.fixed
    of_extensions = extensions.declared_by(named, taken={*declared, *RESERVED})
    declared |= of_extensions
    for key in given.keys() - declared.keys():
        raise ScopeError(f"There is no setting '{key}'. {suggest_setting(key, declared)}")
    if "class_descriptions" in given:
        given = {**given, "class_descriptions": descriptions.inline(given["class_descriptions"])}
    user = {key: declared[key].convert(value) for key, value in given.items()}
    values = _recipe(user, method, lead, declared)
    values |= _kind_of_model(values | user) | method.defaults
    if user.get("sites"):
        values |= {"dataset": NO_DATASET, "partition": "domain"}
    from_dataset = named_dataset((values | user)["dataset"]).get("settings", {})
    other = {"unseen": {"source_domain"}, "unlabelled": {"test_domain"}}
    unfit = other.get(values["protocol"], {"source_domain", "test_domain"})
    unfit |= set() if user.get("task", CLASSIFICATION) == CLASSIFICATION else {"num_classes"}
    unfit |= set() if values["network"] == VIT else {"image_size"}
    values |= {key: value for key, value in from_dataset.items() if key not in unfit} | user
    values |= policy_values(values | method.fixed, {*user, *method.defaults})
    values |= task_values(values, user)
    values |= protected_values(values, user)
    for key, value in method.fixed.items():
        if user.get(key, fixed := declared[key].convert(value)) != fixed:
            raise ScopeError(f"method={method.name} needs {key}={value}; leave {key} out.")
        values[key] = value
    values |= {"method": method.reference, "recipe_of": lead.reference}
    values = {key: declared[key].convert(value) for key, value in values.items()}
    for key, value in values.items():
        declared[key].check(value)
    traits = traits_of(method, lead, values["network"])
    traits = dataclasses.replace(traits, reads=traits.reads.union(of_extensions))
    settings = Settings.of(_with_absolute_paths(values), traits)
    check_protection(settings, method.on(settings.network))
    check_task(settings)
    settings.check_together()
    return settings


def stored_settings(values: Mapping[str, Any], traits: Traits | None) -> Settings:
    """The settings of a run or a model, opened without running any code that they name.

    Without `traits`, which release 0.1.0 did not store, the method's YAML file is read for them.
    """
    values = as_stored(values)
    usual = {key: one.default for key, one in our_settings().items()} | recipe_entry("tuned")
    values = usual | values
    return Settings.of(values, traits or traits_of(*_methods(values), values["network"]))


def traits_of(method: Method, lead: Method, network: str) -> Traits:
    """What a run stores of its method, on this network and with the recipe of `lead`."""
    method = method.on(network)
    # A baseline takes its lead's kind of head, or a table would compare heads and not methods.
    borrowed = lead.head if network != VIT and lead.head == "mlp" else None
    reads = method.reads | keys_of(network_entry(network)["reads"])
    if method.head or method.private in ("all", "last_layer"):
        reads -= {"site_centring"}  # it ends in the bias of one linear head that all sites share
    return Traits(method.name, method.model, method.head or borrowed, reads)


def _methods(given: Mapping[str, Any]) -> tuple[Method, Method]:
    """The method, and the one whose recipe it follows."""
    SHARED["task"].check(task := SHARED["task"].convert(given.get("task", CLASSIFICATION)))

    def named(key: str, otherwise: str) -> Method:
        reference = SHARED[key].convert(given.get(key, otherwise))
        deployed = SHARED["sites"].convert(given.get("sites"))
        if "," in reference and (deployed or not Path(reference).is_file()):
            raise ScopeError(f"{key}={reference} names several methods, which only a study takes.")
        # A site never opens a file that the coordinator names.
        if deployed and is_method_file(reference):
            raise ScopeError(
                f"{key}={reference} is a file, and a deployed site runs only what it has "
                "installed. Install the method as a package on every machine, and give its name."
            )
        return for_task(find_method(reference), task)

    method = named("method", SHARED["method"].default)
    lead = named("recipe_of", method.recipe_of)
    if lead.recipe_of != lead.reference:
        raise ScopeError(f"recipe_of={lead.name} is a baseline, which has no recipe of its own.")
    return method, lead


def _recipe(
    user: Mapping[str, Any], method: Method, lead: Method, declared: Mapping[str, Setting]
) -> dict[str, Any]:
    """A baseline borrows the network, protocol and schedule of the method it is compared with."""
    values = {key: one.default for key, one in declared.items() if one.default is not BY_RECIPE}
    recipe = user.get("recipe", values["recipe"])
    values |= recipe_entry(recipe)
    leads = lead.recipes.get(recipe, {})
    its_network = leads.get("network", VIT)
    network = user.get("network") or (VIT if user.get("task") == SEGMENTATION else its_network)
    whole = network_entry(network).get("settings", {})
    if recipe == "tuned" and (whole or user.get("dp_epsilon", method.defaults.get("dp_epsilon"))):
        values |= conf("by_epochs")
    if whole or its_network == VIT:  # so a whole network's recipe never reaches the ViT
        sizes = () if network == its_network else ("model", "network_width", "network_depth")
        values |= whole | {key: value for key, value in leads.items() if key not in sizes}
    usual = [protocol for protocol in lead.protocols if protocol in method.protocols]
    protocol = user.get("protocol") or (usual or method.protocols)[0]
    for_it = f" with task={user['task']}" if "task" in user else ""
    chosen = {"network": network, "protocol": protocol}
    for key, value in chosen.items():
        if value not in (allowed := getattr(method, f"{key}s")):
            raise ScopeError(
                f"method={method.name} takes {key}={' or '.join(allowed)}{for_it}, not {value}."
            )
    return values | chosen


def _kind_of_model(values: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that follow from an earlier model, or from asking for a trained rule."""
    defaults = {"expert_form": "kronecker"} if values["train_rule"] else {}
    earlier = Path(values["init_from"] or "", "settings.yaml").expanduser()
    if values["init_from"] and earlier.is_file():
        stored = as_stored(read_file(earlier))
        # The file's values are text. A closed-form head alone suits any adapters.
        if stored.get("comm") != "0":
            defaults = {key: stored[key] for key in _OF_THE_ADAPTERS if key in stored}
            if not extensions.PARTS.is_outside(stored["adapter"]):  # Only a user names code to run.
                defaults["adapter"] = stored["adapter"]
    if "kronecker" in (values["expert_form"], defaults.get("expert_form")):
        # Muon's steps are sized for plain matrices.
        defaults |= {"optimizer": "adamw"} if values["optimizer"] == "muon" else {}
    return defaults


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Flower runs the apps in another working directory than the user's."""
    if values["cache_dir"] == "auto":
        values["cache_dir"] = str(default_cache_dir())
    paths = [
        key
        for key in ("data_dir", "output_dir", "cache_dir", "init_from", "mask_classes")
        if values[key]
    ]
    if named_dataset(values["dataset"]):
        values["dataset"] = dataset_key(values["dataset"])
    elif values["sites"] and values["dataset"] == NO_DATASET:
        pass
    elif Path(values["dataset"]).expanduser().exists():
        paths.append("dataset")
    if Path(values["model"]).expanduser().exists():
        paths.append("model")
    values |= extensions.with_absolute_files(values)
    return values | {key: str(Path(values[key]).expanduser().absolute()) for key in paths}
