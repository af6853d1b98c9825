"""Expand a study's settings into its table's rows and the runs behind them."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.config import Settings, extensions, find_method, read_arguments, resolve
from scope_flwr.config.declaration import Setting
from scope_flwr.config.groups import SHARED
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.config.library import CONF
from scope_flwr.config.registry import RESERVED, STUDY_KEYS, our_settings, suggest_setting
from scope_flwr.config.tasks import for_task
from scope_flwr.config.unread import foreign_settings, unread_settings
from scope_flwr.data.options import KEYS as FORM_KEYS
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.experiments.draws import drawn, range_of
from scope_flwr.experiments.identity import folder_digest
from scope_flwr.tasks import TASKS

SELECTIONS = ("validation", "last", "oracle")
CHOICES = ("validation", "source_site")
MOST_RUNS = 2000  # rows × seeds

_CHOOSE_BY = Setting("choose_by", str, True, None, "", choices=CHOICES)
_DRAWS = Setting("draws", int, True, None, "", at_least=2)
_OF_THE_SCORED = ("val_fraction", "test_fraction", "max_test_images", "source_domains")
# A comma sweeps these, unless a file has that name.
_FILES = ("model", "method", "recipe_of", *(seam.key for seam in extensions.SEAMS))
# A row leaves these out where its partition or protocol has no use for them.
_BY_PARTITION = (
    *("num_clients", "dirichlet_beta", "classes_per_client", "max_test_images", "test_fraction"),
)
# One table has one set of domains, and its runs share one federation.
_SAME_FOR_ALL = (
    *("dataset", "data_dir", "group_pattern", "protocol", "source_domain", "output_dir"),
    *(key for key in FORM_KEYS if key not in ("data_dir", "group_pattern")),
    *("device", "parallel_clients", "cache_dir", "cache_gb"),
)


@dataclass(frozen=True)
class Row:
    """One combination of settings: a row of the table, with its `label` and the `varied` keys."""

    label: str
    varied: dict[str, Any]
    settings: Settings  # a run adds its seed, held-out domain and folder
    given: dict[str, Any] = field(default_factory=dict)  # What `settings` were resolved from.
    group: str = ""  # With choose_by, the table's row for which this one is a candidate.


@dataclass(frozen=True)
class Study:
    """What a study is to run: each row for each seed and held-out domain, all in `folder`."""

    rows: list[Row]
    seeds: list[int]
    test_domains: list[str]  # as the user spelt them; empty for all
    selection: str
    score: str
    folder: Path
    choose_by: str | None = None

    @property
    def warnings(self) -> list[str]:
        """Warnings for a user's methods whose own recipe gives way to the table's one recipe."""
        methods = {(row.settings.method, row.settings.recipe_of) for row in self.rows}
        return [
            f"All rows follow the recipe of {find_method(lead).name}, and not that in {method}. "
            "recipe_of= chooses."
            for method, lead in sorted(methods)
            if method != lead and find_method(method).is_file and find_method(method).recipes
        ]


def read_study_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Read `[FILE.yaml] [key=value ...]`, where a file may be a shipped study's name."""
    return read_arguments([word if "=" in word else shipped_study(word) for word in arguments])


def expand_study(written_settings: Mapping[str, Any]) -> Study:
    """Check a study's settings, and make its rows. A comma or a list sweeps a key."""
    given = dict(written_settings)
    variants = _variants(given.pop("variants", {}))
    layers = [given, *variants.values()]
    of_components = _of_components(layers)
    declared = _of_methods(layers) | of_components
    for key in {*given, *(key for variant in variants.values() for key in variant)}:
        if key not in declared and key not in STUDY_KEYS:
            raise ScopeError(
                f"There is no setting '{key}'. {suggest_setting(key, [*declared, *STUDY_KEYS])}"
            )
    if given.get("sites", "null") not in ("", "null", None):
        raise ScopeError("A study simulates its sites, so leave sites= out.")
    if any(
        layer.get("init_from") not in ("", "null", None) for layer in (given, *variants.values())
    ):
        raise ScopeError("A study cannot take init_from: that model has seen most of its folds.")
    if "seed" in given and "seeds" in given:
        raise ScopeError("A study takes seeds=, so leave seed= out.")
    written = _values("seeds", given.pop("seeds", given.pop("seed", "0")))
    written = [seed for text in written for seed in str(text).split("+")]
    choose_by, draws = _choosing(given)
    _check_size(given, variants, len(written), draws)
    seeds = list(map(SHARED["seed"].convert, written))
    for seed in seeds:
        SHARED["seed"].check(seed)
    domains = [name for name in _values("test_domain", given.pop("test_domain", "")) if name]
    selection = str(given.pop("selection", SELECTIONS[0]))
    if selection not in SELECTIONS:
        raise ScopeError(f"selection={selection} is not known. {suggest(selection, SELECTIONS)}")
    SHARED["task"].check(task := SHARED["task"].convert(given.get("task", CLASSIFICATION)))
    scores = TASKS[task].tested_by
    if (score := str(given.pop("score", scores[0]))) not in scores:
        raise ScopeError(f"score={score} is not known. {suggest(score, scores)}")
    if task != CLASSIFICATION and selection != "validation":
        raise ScopeError(
            f"task={task} needs selection=validation. select_by=last keeps the last round."
        )
    choices = {key: _values(key, value) for key, value in given.items()}
    if "recipe_of" not in choices and (lead := _lead(choices, variants, task)):
        choices["recipe_of"] = [lead]
    rows = [
        row
        for name, changes in variants.items()
        for row in _rows(choices, name, changes, declared, set(of_components), draws)
    ]
    _check_names(rows)
    _check_one_protocol(rows, domains, selection)
    if choose_by:
        _check_choice(rows, choose_by, selection)
    if score == "balanced_accuracy" and (
        rows[0].settings.protocol != "unseen" or selection != "validation"
    ):
        raise ScopeError(f"score={score} needs protocol=unseen and selection=validation.")
    if selection != "validation":
        unseen = rows[0].settings.protocol == "unseen"
        change: dict[str, Any] = {"test_every_round": True} if unseen else {"select_by": "last"}
        rows = [replace(row, settings=row.settings.replace(**change)) for row in rows]
    folder = Path(rows[0].settings.output_dir or _default_folder(rows))
    return Study(rows, list(dict.fromkeys(seeds)), domains, selection, score, folder, choose_by)


def expand_choice(given: Mapping[str, Any]) -> Study:
    """The candidates of a single run that has `choose_by`, as one group of a study's rows."""
    for key in given.keys() & {"seeds", "selection", "variants"}:
        raise ScopeError(f"{key} belongs to a study. Use `scope-flwr benchmark`.")
    if any(given.get(key) not in ("", "null", None) for key in ("sites", "init_from")):
        raise ScopeError("choose_by simulates fresh runs, so it takes neither sites nor init_from.")
    study = expand_study(given)
    if study.rows[0].settings.protocol == "unseen" and study.score == "accuracy":
        study = replace(study, score=str(given.get("score", "balanced_accuracy")))
    return replace(study, rows=[replace(row, group="") for row in study.rows])


def shipped_study(argument: str) -> str:
    """The file for an argument: `ablation` stands for our conf/studies/ablation.yaml."""
    if Path(argument).is_file() or "/" in argument:
        return argument
    studies = {path.stem: path for path in sorted((CONF / "studies").glob("*.yaml"))}
    name = argument.removesuffix(".yaml")
    if name not in studies:
        raise ScopeError(f"'{argument}' is no file and no shipped study. {suggest(name, studies)}")
    return str(studies[name])


def _values(key: str, value: Any) -> list[Any]:
    if isinstance(value, list | tuple | range | np.ndarray):
        values = list(value[: MOST_RUNS + 1])  # enough to be refused
    elif not isinstance(value, str) or (
        key in SHARED and (SHARED[key].free_text or key == "source_domain") and key not in _FILES
    ):
        values = [value]
    else:
        is_path = key in _FILES and (extensions.file_of(value[:255]) or Path(value[:255])).exists()
        values = [value] if is_path else [part.strip() for part in value.split(",")]
    if not values or (len(values) > 1 and key in _SAME_FOR_ALL):
        raise ScopeError(f"{key} takes one value in a study, not {len(values)}.")
    return values


def _choosing(given: dict[str, Any]) -> tuple[str | None, int | None]:
    """Take `choose_by` and `draws` out of what was given."""
    choose_by, draws = (
        setting.convert(given.pop(setting.name, None)) for setting in (_CHOOSE_BY, _DRAWS)
    )
    _CHOOSE_BY.check(choose_by)
    _DRAWS.check(draws)
    if draws and not choose_by:
        raise ScopeError("draws needs choose_by=validation or source_site, to choose among them.")
    return choose_by, draws


def _check_choice(rows: list[Row], choose_by: str, selection: str) -> None:
    if len({row.group for row in rows}) == len(rows):
        raise ScopeError(
            "choose_by has nothing to choose among. Give a setting several values, as in "
            "augment=general,microscopy. Each method and variant stays a row of its own."
        )
    if selection == "oracle":
        raise ScopeError("choose_by never looks at the held-out domain, and selection=oracle does.")
    if any(row.settings.dp_epsilon for row in rows):
        raise ScopeError("choose_by cannot go with dp_epsilon, which does not count the choice.")
    if choose_by == "source_site" and rows[0].settings.protocol != "unseen":
        raise ScopeError("choose_by=source_site needs protocol=unseen. Give choose_by=validation.")
    if choose_by == "validation" and not all(row.settings.val_fraction for row in rows):
        raise ScopeError("choose_by=validation needs validation images, and val_fraction is 0.")
    for key in _OF_THE_SCORED:
        if len({(row.group, getattr(row.settings, key)) for row in rows}) > len(
            {row.group for row in rows}
        ):
            raise ScopeError(f"choose_by cannot choose {key}, which changes the images it scores.")


def _check_size(
    given: Mapping[str, Any],
    variants: Mapping[str, Mapping[str, Any]],
    seeds: int,
    draws: int | None,
) -> None:
    layers = [{**given, **changes, "test_domain": ""} for changes in variants.values()]
    rows = sum(math.prod(len(_values(*item)) for item in layer.items()) for layer in layers)
    if draws:
        rows = draws * sum(len(_values("method", layer.get("method", ""))) for layer in layers)
    if rows * seeds > MOST_RUNS:
        raise ScopeError(
            f"This study has {rows * seeds:,} runs or more for each held-out domain, and the limit "
            f"is {MOST_RUNS:,}. Sweep fewer values, or split it."
        )


def _variants(written: Any) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(written, dict) or any(
        v and not isinstance(v, dict) for v in written.values()
    ):
        raise ScopeError("variants must map each row's name to its settings, in a YAML file.")
    for name, changes in written.items():
        for key in set(changes or {}) & {*_SAME_FOR_ALL, *STUDY_KEYS, "seed", "test_domain"}:
            raise ScopeError(f"{key} holds for the whole study, so variant '{name}' cannot set it.")
    return {name: changes or {} for name, changes in written.items()} or {"": {}}


def _of_methods(layers: list[Mapping[str, Any]]) -> dict[str, Setting]:
    """The package's settings, and those of every method that the study names."""
    keys = ("method", "recipe_of")
    named = [
        name
        for layer in layers
        for key in keys
        if key in layer
        for name in _values(key, layer[key])
    ]
    methods = [find_method(str(name)) for name in named]
    return our_settings() | {key: one for method in methods for key, one in method.settings.items()}


def _of_components(layers: list[Mapping[str, Any]]) -> dict[str, Setting]:
    """The settings of every component of the user's that the study names, or a method of it."""
    methods = [name for layer in layers for name in _values("method", layer.get("method", "scope"))]
    files = [find_method(str(name)) for name in methods]
    declared: dict[str, Setting] = {}
    for layer in [*layers, *(method.defaults | method.fixed for method in files)]:
        for key in layer.keys() & {seam.key for seam in extensions.SEAMS}:
            for reference in _values(key, layer[key]):
                declared |= extensions.declared_by({key: reference}, {*our_settings(), *RESERVED})
    return declared


def _lead(
    choices: Mapping[str, list[Any]], variants: Mapping[str, Mapping[str, Any]], task: str
) -> str:
    """The method whose recipe the whole table follows: the first that has one of its own."""
    written = [
        _values("method", changes["method"]) for changes in variants.values() if "method" in changes
    ]
    named = [name for names in (choices.get("method", []), *written) for name in names]
    methods = [for_task(find_method(str(name)), task) for name in named]
    leads = [find_method(method.recipe_of).reference for method in methods]
    with_a_recipe = (method.reference for method in methods if method.reference in leads)
    return next(with_a_recipe, leads[0] if leads else "")


def _check_names(rows: list[Row]) -> None:
    files = {row.settings.traits.name: row.settings.method for row in rows}
    for row in rows:
        if (other := files[row.settings.traits.name]) != row.settings.method:
            raise ScopeError(
                f"A table could not tell {row.settings.method} from {other}. Rename one of them."
            )


def _check_one_protocol(rows: list[Row], domains: list[str], selection: str) -> None:
    protocols = {row.settings.protocol: row.settings.method for row in reversed(rows)}
    if len(protocols) > 1:
        described = " and ".join(f"{name} is {protocol}" for protocol, name in protocols.items())
        raise ScopeError(
            f"Figures of two protocols cannot be compared, so a study takes one: {described}. "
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


def _rows(
    choices: dict[str, list[Any]],
    variant: str,
    changes: Mapping[str, Any],
    declared: Mapping[str, Setting],
    of_components: set[str],
    draws: int | None,
) -> list[Row]:
    choices = choices | {key: _values(key, value) for key, value in changes.items()}
    ranges = [k for k, entry in choices.items() if any(range_of(declared[k], v) for v in entry)]
    swept = [key for key, values in choices.items() if len(values) > 1 or key in ranges]
    if ranges and not draws:
        raise ScopeError(f"{ranges[0]} is given a range, which needs draws=N and choose_by.")
    rows = {}
    for values in _combinations(choices, declared, draws):
        # A row is not swept over the settings of a component that only other rows have.
        unused = of_components - _of_components([values]).keys()
        values = {key: value for key, value in values.items() if key not in unused}
        if "method" in swept or "method" in changes:
            values = _for_its_method(values)
        settings = _resolved(values)
        shown = [f"{key}={_shown(key, values[key])}" for key in swept if key in values]
        label = ", ".join(filter(None, [variant, *shown])) or settings.traits.name
        held = settings.as_dict()
        varied = {key: _shown(key, held[key]) for key in [*changes, *swept] if key in held}
        varied = ({"variant": variant} if variant else {}) | varied
        method = [entry for entry in shown if entry.startswith("method=")]
        group = ", ".join(filter(None, [variant, *method])) or settings.traits.name
        rows[settings] = Row(label, varied, settings, values, group)
    return list(rows.values())


def _combinations(
    choices: dict[str, list[Any]], declared: Mapping[str, Setting], draws: int | None
) -> list[dict[str, Any]]:
    """All of them, or else the same draws for each method."""
    if not draws:
        return [
            dict(zip(choices, values, strict=True))
            for values in itertools.product(*choices.values())
        ]
    methods = [{"method": name} for name in choices.get("method", [])] or [{}]
    return [drawn(choices, declared, n) | method for method in methods for n in range(draws)]


def _for_its_method(values: dict[str, Any]) -> dict[str, Any]:
    """Among other methods, each keeps what it fixes, and is not swept over what it ignores."""
    method = find_method(str(values["method"]))
    known = our_settings() | method.settings | _of_components([values])
    values = {k: v for k, v in values.items() if k in known and k not in method.fixed}
    settings = _resolved(values)
    ignored = foreign_settings(values, settings) + unread_settings(_BY_PARTITION, settings)
    ignored += ["local_epochs"] if settings.local_steps else []
    return {key: value for key, value in values.items() if key not in ignored}


def _shown(key: str, value: Any) -> Any:
    """A method's or a component's file goes by its name."""
    if key in _FILES and (file := extensions.file_of(str(value))):
        return f"{file.name}:{str(value).rpartition(':')[2]}"
    return find_method(str(value)).name if key in ("method", "recipe_of") else value


def _resolved(values: dict[str, Any]) -> Settings:
    plain = resolve(values | {"test_every_round": False})
    return resolve(values | ({"test_domain": "each"} if plain.protocol == "unseen" else {}))


def _default_folder(rows: list[Row]) -> Path:
    digest = folder_digest([row.settings for row in rows])
    return Path("studies", f"{slug(Path(rows[0].settings.dataset).name)}-{digest}").absolute()


def slug(name: str) -> str:
    """A short form of `name` that is safe in a folder's name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]
