"""Layer conf/, a YAML file and overrides into checked settings."""

import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import BooleanNode, FloatNode, IntegerNode, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from scope_flwr.config.library import (
    conf,
    dataset_key,
    entry,
    method_entry,
    named_dataset,
    network_entry,
)
from scope_flwr.config.schema import NO_DATASET, TEXT_KEYS, TYPES, VIT, Settings
from scope_flwr.errors import ScopeError, suggest

_EMPTY = ("", "none", "null", "~")
_NODES: dict[type, Any] = {int: IntegerNode, float: FloatNode, bool: BooleanNode}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def load_settings(arguments: Sequence[str] = ()) -> Settings:
    """Read `[FILE.yaml] [key=value ...]`."""
    return resolve(read_arguments(arguments))


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Collect what the user wrote, as text. A `key=value` wins over a file."""
    from_files: dict[str, Any] = {}
    pairs: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if argument.lower().endswith((".yaml", ".yml")) and key not in TYPES:
            from_files |= _read_file(argument)
        elif equals:
            pairs[key.strip()] = value
        else:
            raise ScopeError(f"'{argument}' is neither a YAML file nor a key=value setting.")
    return from_files | pairs


def resolve(given: Mapping[str, Any]) -> Settings:
    """Fill `given` up from conf/. Later layers win: defaults, recipe, data set, user."""
    user = {key: _convert(key, value) for key, value in given.items()}
    values = _recipe(user)
    if user.get("sites"):
        values |= {"dataset": NO_DATASET, "partition": "domain"}
    from_dataset = named_dataset((values | user)["dataset"]).get("settings", {})
    other = {"unseen": {"source_domain"}, "unlabelled": {"test_domain"}}
    unfit = other.get(values["protocol"], {"source_domain", "test_domain"})
    unfit |= set() if values["network"] == VIT else {"image_size"}
    values |= {key: value for key, value in from_dataset.items() if key not in unfit} | user
    for key, value in method_entry(values["method"])["fixed"].items():
        if user.get(key, value) != value:
            raise ScopeError(f"method={values['method']} needs {key}={value}; leave {key} out.")
        values[key] = value
    settings = Settings(**_with_absolute_paths({k: _convert(k, v) for k, v in values.items()}))
    settings.check()
    return settings


def _recipe(user: Mapping[str, Any]) -> dict[str, Any]:
    """A baseline borrows the network, protocol and schedule of the method it is compared with."""
    defaults = conf("defaults")
    name, recipe = (user.get(key, defaults[key]) for key in ("method", "recipe"))
    method, values = method_entry(name), defaults | entry("recipes", "recipe", recipe)
    lead = user.get("recipe_of") or method.get("recipe_of", defaults["recipe_of"])
    if method_entry(lead).get("recipe_of", lead) != lead:
        raise ScopeError(f"recipe_of={lead} is a baseline, which has no recipe of its own.")
    own = method_entry(lead).get("recipes", {}).get(recipe, {})
    network = user.get("network") or own.get("network", defaults["network"])
    whole = network_entry(network).get("settings")
    if whole:  # on the ViT every method has SCOPE's recipe, and so is compared on equal terms
        sizes = () if network == own.get("network") else ("model", "network_width", "network_depth")
        values |= whole | {key: value for key, value in own.items() if key not in sizes}
    usual = [p for p in method_entry(lead)["protocols"] if p in method["protocols"]]
    protocol = user.get("protocol") or (usual or method["protocols"])[0]
    chosen = {"network": network, "protocol": protocol}
    for key, value in chosen.items():
        if value not in (allowed := method[f"{key}s"]):
            raise ScopeError(f"method={name} takes {key}={' or '.join(allowed)}, not {value}.")
    return values | chosen | {"recipe_of": lead}


def _convert(key: str, value: Any) -> Any:
    """Give one value its key's type."""
    if key not in TYPES:
        raise ScopeError(f"There is no setting '{key}'. {suggest(key, TYPES)}")
    kind, *optional = typing.get_args(TYPES[key]) or (TYPES[key],)
    if isinstance(value, list) or (key not in TEXT_KEYS and "," in str(value)):
        raise ScopeError(
            f"{key}={value} gives several values, which means a sweep; one run takes one. "
            "Write a list with +, as in adapter_blocks=1+3+6, and decimals with a point."
        )
    if optional and (value is None or str(value).lower() in _EMPTY):
        return None
    wrong = ScopeError(f"{key} must be {_TYPE_NAMES[kind]}, not '{value}'.")
    if value is None or value == "" or isinstance(value, dict):
        raise wrong
    if kind is str:
        return str(value)  # as written: a pattern or a path may hold OmegaConf's own syntax
    try:
        return OmegaConf.create({key: _NODES[kind](value)})[key]
    except OmegaConfBaseException:
        raise wrong from None


def _with_absolute_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Flower runs the apps in another working directory than the user's."""
    if values["cache_dir"] == "auto":
        from scope_flwr.data.cache import default_cache_dir

        values["cache_dir"] = str(default_cache_dir())
    paths = [key for key in ("data_dir", "output_dir", "cache_dir") if values[key]]
    if named_dataset(values["dataset"]):
        values["dataset"] = dataset_key(values["dataset"])
    elif values["sites"] and values["dataset"] == NO_DATASET:
        pass
    elif Path(values["dataset"]).expanduser().exists():
        paths.append("dataset")
    if Path(values["model"]).expanduser().exists():
        paths.append("model")
    return values | {key: str(Path(values[key]).expanduser().absolute()) for key in paths}


class _TextLoader(yaml.BaseLoader):
    """Keeps values as text, as on the command line: YAML would turn a domain `no` into false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.YAMLError(f"'{key}' is set twice")
        return super().construct_mapping(node, deep)


def _read_file(name: str) -> dict[str, Any]:
    try:
        content = yaml.load(Path(name).expanduser().read_bytes(), _TextLoader) or {}
    except OSError as error:
        raise ScopeError(f"Cannot read the settings file {name}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise ScopeError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ScopeError(f"{name} must hold `key: value` lines.")
    return content
