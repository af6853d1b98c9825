"""What conf/ says about the networks, the recipes and the named data sets."""

import functools
import os
import typing
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

import scope_flwr
from scope_flwr.errors import ScopeError, suggest

CONF = next(path for root in scope_flwr.__path__ if (path := Path(root, "conf")).is_dir())


def network_entry(name: str) -> dict[str, Any]:
    """What conf/networks.yaml says of a network: the settings that it reads and brings."""
    networks = conf("networks")
    if name not in networks:
        raise ScopeError(f"network={name} is not known. {suggest(name, networks)}")
    return networks[name]


def recipe_entry(name: str) -> dict[str, Any]:
    """The defaults that a recipe gives, from its file in conf/recipes."""
    if name not in names("recipes"):
        raise ScopeError(f"recipe={name} is not known. {suggest(name, names('recipes'))}")
    return conf(f"recipes/{name}")


def dataset_key(name: str) -> str:
    """A data set's name as its file in conf/datasets spells it, as in `officehome`."""
    return name.lower().replace("-", "").replace("_", "")


def named_dataset(name: str) -> dict[str, Any]:
    """The content of a data set's file in conf/datasets, or {} if it has none."""
    key = dataset_key(name)
    return conf(f"datasets/{key}") if key in names("datasets") else {}


def dataset_source(name: str, data_dir: str | None) -> tuple[str, str | None]:
    """Turn `dataset` and `data_dir` into a source to read and the folder of its images."""
    named = named_dataset(name)
    if not named:
        return name, data_dir
    if data_dir:
        return data_dir, None
    if "source" not in named:
        raise ScopeError(
            f"dataset={name} has no download: give the folder or archive of your copy "
            "with data_dir=PATH."
        )
    return named["source"], None


def is_method_file(reference: str) -> bool:
    """Whether this value of `method=` is a file's path, and not a name."""
    return reference.lower().endswith((".yaml", ".yml"))


def names(folder: str) -> list[str]:
    """The sorted names of the YAML files in one of the folders of conf/."""
    files = os.listdir(CONF / folder)  # noqa: PTH208  A client asks often, and paths are slow.
    return sorted(file.removesuffix(".yaml") for file in files if file.endswith(".yaml"))


@functools.cache
def conf(name: str) -> dict[str, Any]:
    """The content of conf/NAME.yaml. All callers share it, so none may change it."""
    content = OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))
    return typing.cast(dict[str, Any], content)
