"""Expand a study's settings into its table's rows and the runs behind them."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scope_flwr.config import Settings, method_entry, read_arguments, resolve, unread_settings
from scope_flwr.config.library import CONF
from scope_flwr.config.schema import PACE, TEXT_KEYS, TYPES
from scope_flwr.errors import ScopeError, suggest

SELECTIONS = ("validation", "last", "oracle")

_STUDY_KEYS = ("seeds", "selection", "variants")
# One table has one set of domains, and its runs share one federation.
_SAME_FOR_ALL = (
    *("dataset", "data_dir", "group_pattern", "protocol", "source_domain", "output_dir"),
    *("device", "parallel_clients", "cache_dir", "cache_gb"),
)


@dataclass(frozen=True)
class Row:
    label: str
    varied: dict[str, Any]
    settings: Settings  # a run adds its seed, held-out domain and folder


@dataclass(frozen=True)
class Study:
    rows: list[Row]
    seeds: list[int]
    test_domains: list[str]  # as the user spelt them; empty for all
    selection: str
    folder: Path


def load_study(arguments: Sequence[str]) -> Study:
    """Read `[FILE.yaml] [key=value ...]`, where a comma or a YAML list sweeps a key."""
    given = read_arguments([_shipped(argument) for argument in arguments])
    for key in given.keys() - TYPES.keys() - set(_STUDY_KEYS):
        raise ScopeError(f"There is no setting '{key}'. {suggest(key, [*TYPES, *_STUDY_KEYS])}")
    if given.get("sites", "null") not in ("", "null"):
        raise ScopeError("A study simulates its sites, so leave sites= out.")
    if "seed" in given and "seeds" in given:
        raise ScopeError("A study takes seeds=, so leave seed= out.")
    written = _values("seeds", given.pop("seeds", given.pop("seed", "0")))
    seeds = [resolve({"seed": seed}).seed for text in written for seed in str(text).split("+")]
    domains = [name for name in _values("test_domain", given.pop("test_domain", "")) if name]
    selection = str(given.pop("selection", SELECTIONS[0]))
    if selection not in SELECTIONS:
        raise ScopeError(f"selection={selection} is not known. {suggest(selection, SELECTIONS)}")
    variants = _variants(given.pop("variants", {}))
    choices = {key: _values(key, value) for key, value in given.items()}
    if "recipe_of" not in choices and (lead := _lead(choices, variants)):
        choices["recipe_of"] = [lead]
    rows = [row for name, own in variants.items() for row in _rows(choices, name, own)]
    _check_one_protocol(rows, domains, selection)
    if selection != "validation":
        unseen = rows[0].settings.protocol == "unseen"
        change: dict[str, Any] = {"test_every_round": True} if unseen else {"select_by": "last"}
        rows = [replace(row, settings=replace(row.settings, **change)) for row in rows]
    folder = Path(rows[0].settings.output_dir or _default_folder(rows))
    return Study(rows, list(dict.fromkeys(seeds)), domains, selection, folder)


def _shipped(argument: str) -> str:
    """`ablation` stands for conf/studies/ablation.yaml, wherever the package is installed."""
    if "=" in argument or Path(argument).is_file() or "/" in argument:
        return argument
    studies = {path.stem: path for path in sorted((CONF / "studies").glob("*.yaml"))}
    name = argument.removesuffix(".yaml")
    if name not in studies:
        raise ScopeError(f"'{argument}' is no file and no shipped study. {suggest(name, studies)}")
    return str(studies[name])


def _values(key: str, value: Any) -> list[Any]:
    if isinstance(value, list):
        values = value
    elif not isinstance(value, str) or (key in TEXT_KEYS and key != "model"):
        values = [value]
    else:
        is_path = key == "model" and Path(value).exists()
        values = [value] if is_path else [part.strip() for part in value.split(",")]
    if not values or (len(values) > 1 and key in _SAME_FOR_ALL):
        raise ScopeError(f"{key} takes one value in a study, not {len(values)}.")
    return values


def _variants(written: Any) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(written, dict) or any(
        v and not isinstance(v, dict) for v in written.values()
    ):
        raise ScopeError("variants must map each row's name to its settings, in a YAML file.")
    for name, own in written.items():
        for key in set(own or {}) & {*_SAME_FOR_ALL, *_STUDY_KEYS, "seed", "test_domain"}:
            raise ScopeError(f"{key} holds for the whole study, so variant '{name}' cannot set it.")
    return {name: own or {} for name, own in written.items()} or {"": {}}


def _lead(choices: Mapping[str, list[Any]], variants: Mapping[str, Mapping[str, Any]]) -> str:
    """The method whose recipe the whole table follows: the first that has one of its own."""
    written = [_values("method", own["method"]) for own in variants.values() if "method" in own]
    names = [str(name) for own in (choices.get("method", []), *written) for name in own]
    leads = [method_entry(name).get("recipe_of", name) for name in names]
    return str(next((name for name in names if name in leads), leads[0] if leads else ""))


def _check_one_protocol(rows: list[Row], domains: list[str], selection: str) -> None:
    protocols = {row.settings.protocol: row.settings.method for row in reversed(rows)}
    if len(protocols) > 1:
        found = " and ".join(f"{name} is {protocol}" for protocol, name in protocols.items())
        raise ScopeError(
            f"Figures of two protocols cannot be compared, so a study takes one: {found}. "
            "Give protocol=, or leave a method out."
        )
    if "unseen" not in protocols and (domains or selection == "oracle"):
        raise ScopeError("test_domain and selection=oracle belong to protocol=unseen.")
    if (
        "unseen" not in protocols
        and len({(row.settings.partition == "domain", row.settings.source_domains) for row in rows})
        > 1
    ):
        raise ScopeError(
            "A table's columns are its sites' domains, so every row must have the same."
        )


def _rows(choices: dict[str, list[Any]], variant: str, own: Mapping[str, Any]) -> list[Row]:
    choices = choices | {key: _values(key, value) for key, value in own.items()}
    swept = [key for key, values in choices.items() if len(values) > 1]
    rows = {}
    for combination in itertools.product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        if "method" in swept or "method" in own:
            # Among other methods, each keeps what it fixes, and is not swept over what it ignores.
            fixed = method_entry(str(values["method"]))["fixed"]
            values = {key: value for key, value in values.items() if key not in fixed}
            unread = unread_settings(values, _resolved(values))
            values = {key: value for key, value in values.items() if key not in unread}
        settings = _resolved(values)
        shown = [f"{key}={values[key]}" for key in swept if key in values]
        label = ", ".join(filter(None, [variant, *shown])) or settings.method
        varied = {key: getattr(settings, key) for key in [*own, *swept]}
        rows[settings] = Row(label, ({"variant": variant} if variant else {}) | varied, settings)
    return list(rows.values())


def _resolved(values: dict[str, Any]) -> Settings:
    plain = resolve(values | {"test_every_round": False})
    return resolve(values | ({"test_domain": "each"} if plain.protocol == "unseen" else {}))


def _default_folder(rows: list[Row]) -> Path:
    """Named after the settings, so that the same command finds its earlier runs."""
    described = [
        row.settings.as_dict() | dict.fromkeys(("test_every_round", *PACE)) for row in rows
    ]
    digest = hashlib.sha256(json.dumps(described).encode()).hexdigest()[:8]
    return Path("studies", f"{slug(Path(rows[0].settings.dataset).name)}-{digest}").absolute()


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
