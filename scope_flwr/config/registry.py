"""Find the method that `method=` names: one of ours, an installed one, or a file."""

import functools
import keyword
from collections.abc import Iterable
from importlib import metadata, util
from pathlib import Path

from scope_flwr.config.declaration import Setting
from scope_flwr.config.groups import SHARED
from scope_flwr.config.groups.run import VIT
from scope_flwr.config.library import CONF, is_method_file, names
from scope_flwr.config.method import Method, MethodFile
from scope_flwr.config.settings import Settings
from scope_flwr.errors import ScopeError, suggest
from scope_flwr.migrations import STORED_ONLY

ENTRY_POINTS = "scope_flwr.methods"
STUDY_KEYS = ("seeds", "selection", "score", "variants", "choose_by", "draws")

_OURS = CONF / "methods"
# No setting can have one of these names, which a study, a call or `Settings` itself uses.
RESERVED = {
    *STUDY_KEYS,
    *dir(Settings),
    "resume",
    "quiet",
    "callbacks",
    "shard",
    "coordinator",
    "of_methods",
    "traits",
}


def is_ours(path: Path) -> bool:
    """Whether this method's file comes with the package."""
    return path.parent == _OURS


def find_method(reference: str) -> Method:
    """The method that `method=` names: one of ours, an installed one, or a YAML file."""
    return _ours(reference) if reference in names("methods") else _load(reference, Path.cwd(), ())


def method_of(settings: Settings) -> Method:
    """The method of a run, as it is on that run's network."""
    return find_method(settings.method).on(settings.network)


def changeable_settings(settings: Settings) -> list[str]:
    """The keys that a resumed run may change. Fingerprints prove moved files the same."""
    declared = our_settings() | method_of(settings).settings
    return [key for key, one in declared.items() if one.may_change or one.role]


def our_settings() -> dict[str, Setting]:
    """Every setting that comes with the package. Any run takes these, read or not."""
    return _our_settings(tuple(names("methods")))


def suggest_setting(key: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped `key` to one of the `known` settings."""
    return suggest(key, [name for name in known if name not in STORED_ONLY])


@functools.cache
def _our_settings(methods: tuple[str, ...]) -> dict[str, Setting]:
    return SHARED | {key: one for name in methods for key, one in _ours(name).settings.items()}


@functools.cache
def _ours(name: str) -> Method:
    return _load(name, _OURS, ())


def _load(reference: str, folder: Path, extended_by: tuple[Path, ...]) -> Method:
    """A user's file is read anew each time, so that a notebook sees an edit."""
    path = _locate(reference, folder)
    if path in extended_by:
        raise ScopeError(f"{path} extends itself.")
    content = MethodFile.read(path)
    base = (
        _load(content.extends, path.parent, (*extended_by, path)) if content.extends else Method()
    )
    try:
        method = base.extended(content, path, str(path) if is_method_file(reference) else reference)
        if not is_ours(path):
            _check(method, content, base)
    except ScopeError as error:
        raise ScopeError(f"{path}: {error}") from None
    return method


def _locate(reference: str, folder: Path) -> Path:
    if is_method_file(reference):
        return (folder / Path(reference).expanduser()).resolve()
    if reference in names("methods"):
        return _OURS / f"{reference}.yaml"
    installed = metadata.entry_points(group=ENTRY_POINTS)
    points = {point.value for point in installed.select(name=reference)}
    if not points:
        known = [*names("methods"), *sorted(installed.names)]
        raise ScopeError(
            f"method={reference} is not known. {suggest(reference, known)} "
            "A method of your own is named by its file, as in method=idea.yaml."
        )
    if len(points) > 1:
        raise ScopeError(f"Several packages install method={reference}: {', '.join(points)}.")
    package, _, file = points.pop().partition(":")
    spec = util.find_spec(package.strip())
    if not (spec and spec.submodule_search_locations and is_method_file(file)):
        raise ScopeError(
            f"The entry point of method={reference} must name a package and a file in it, as in "
            f"my_package:{reference}.yaml."
        )
    return Path(next(iter(spec.submodule_search_locations)), file.strip())


def _check(method: Method, content: MethodFile, base: Method) -> None:
    if not (method.strategy and method.client and method.networks and method.protocols):
        raise ScopeError(
            "it must build on a method, as with `extends: scope` or `extends: fedavg`."
        )
    if method.on(VIT).model == "adapters" and VIT in method.networks and method.head:
        raise ScopeError(f"`head: {method.head}` needs `extends: fedavg` and `on_vit: null`.")
    if method.is_file and method.name in names("methods"):
        raise ScopeError(f"tables would not tell it from our {method.name}. Rename the file.")
    for key in content.settings:
        if key in our_settings() or key in base.settings or key in RESERVED:
            raise ScopeError(f"the name '{key}' is taken. Give your setting another.")
        if not key.isidentifier() or keyword.iskeyword(key):
            raise ScopeError(f"'{key}' cannot be a setting's name. Use letters, digits and _.")
    known = our_settings() | method.settings
    used = [*method.reads, *content.fixed, *content.defaults]
    used += [key for part in content.recipes.values() for key in part]
    for key in used:
        if key not in known:
            raise ScopeError(f"there is no setting '{key}'. {suggest_setting(key, known)}")
