"""What conf/ says: the methods, the networks, the recipes and the named data sets."""

import functools
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

import scope_flwr
from scope_flwr.config.schema import VIT, Settings
from scope_flwr.errors import ScopeError, suggest

CONF = next(path for root in scope_flwr.__path__ if (path := Path(root, "conf")).is_dir())


@functools.cache
def method_entry(name: str) -> dict[str, Any]:
    """A method's file, over the one that it extends. docs/adding-a-method.md lists the keys."""
    own = entry("methods", "method", name)
    base = method_entry(own["extends"]) if "extends" in own else {}
    return base | own | {"fixed": base.get("fixed", {}) | own.get("fixed", {})}


def method_of(settings: Settings) -> dict[str, Any]:
    return method_on(settings.method, settings.network)


def method_on(name: str, network: str) -> dict[str, Any]:
    method = method_entry(name)
    return method | ((method.get("on_vit") or {}) if network == VIT else {})


def network_entry(name: str) -> dict[str, Any]:
    networks = conf("networks")
    if name not in networks:
        raise ScopeError(f"network={name} is not known. {suggest(name, networks)}")
    return networks[name]


def unread_settings(given: Mapping[str, Any], settings: Settings) -> list[str]:
    """Those of `given` that belong to other methods, networks or partitions."""
    owners = [*map(method_entry, names("methods")), *conf("networks").values()]
    owned = {key for owner in owners for key in owner.get("reads", [])}
    method = method_of(settings)
    read = {*method.get("reads", []), *method["fixed"], *network_entry(settings.network)["reads"]}
    by_labels = settings.partition != "domain"
    idle = {
        "num_clients": not by_labels,
        "dirichlet_beta": settings.partition != "dirichlet",
        "classes_per_client": settings.partition != "pathological",
        "max_test_images": by_labels and settings.protocol == "per_site",
        "test_fraction": settings.protocol == "unseen",
        "local_epochs": bool(settings.local_steps),
    }
    return [key for key in given if key in owned - read or idle.get(key)]


def dataset_key(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def named_dataset(name: str) -> dict[str, Any]:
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


def names(folder: str) -> list[str]:
    return sorted(path.stem for path in (CONF / folder).glob("*.yaml"))


def entry(folder: str, key: str, name: str) -> dict[str, Any]:
    if name not in names(folder):
        raise ScopeError(f"{key}={name} is not known. {suggest(name, names(folder))}")
    return conf(f"{folder}/{name}")


@functools.cache
def conf(name: str) -> dict[str, Any]:
    content = OmegaConf.to_container(OmegaConf.load(CONF / f"{name}.yaml"))
    return typing.cast(dict[str, Any], content)
