"""Import a method's strategy and client. The modules beside its file are its alone."""

import hashlib
import importlib
import pkgutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from scope_flwr.config.method import Component, Method, MethodFile
from scope_flwr.config.registry import is_ours
from scope_flwr.config.user_code import code_digest, source_of
from scope_flwr.errors import ScopeError, explain

_PACKAGE = "scope_flwr_method_"


@dataclass
class _InUse:
    """The one method whose folders this process imports from."""

    version: object = None
    folders: list[str] = field(default_factory=list)
    modules_before: set[str] = field(default_factory=set)


_in_use = _InUse()


def load_component(method: Method, component: Component | None) -> Any:
    """Import the class that a method names as its strategy or its client.

    A module that lies beside the method's file is taken before an installed one.
    """
    assert component is not None
    module, _, name = component.name.rpartition(":")
    try:
        _use(method)
        if _beside(component):
            package = f"{_PACKAGE}{_in_use.folders.index(str(component.folder))}"
            sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(component.folder)]
            module = f"{package}.{module.removesuffix('.py')}"
        # Cached bytecode is dated to the second, and would hide a quick edit.
        before = sys.dont_write_bytecode
        sys.dont_write_bytecode = before or module.startswith(_PACKAGE)
        try:
            return pkgutil.resolve_name(f"{module}:{name}")
        finally:
            sys.dont_write_bytecode = before
    except Exception as error:  # a user's module can raise anything as it is imported
        raise ScopeError(
            f"{component.name}, which a method in {component.folder} names, cannot be imported. "
            f"{explain(error)}"
        ) from error


def user_code_digest(method: Method) -> str:
    """A digest of a user's YAML and Python files for a method. One of ours gives ""."""
    files = [path for path in method.files if not is_ours(path)]
    if not files:
        return ""
    wording = {"settings": {"__all__": {"help"}}}
    parts = [MethodFile.read(f).model_dump_json(exclude_unset=True, exclude=wording) for f in files]
    for component in filter(None, (method.strategy, method.client)):
        if not component.name.startswith("scope_flwr."):
            file = _beside(component) or source_of(load_component(method, component))
            parts.append(code_digest(file, component.folder))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def _beside(component: Component) -> Path | None:
    module = component.name.rpartition(":")[0].removesuffix(".py")
    stem = component.folder.joinpath(*module.split("."))
    candidates = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
    return next((path for path in candidates if path.is_file()), None)


def _use(method: Method) -> None:
    """Make the modules beside this method's file the ones that `import` finds.

    Two methods may each have a `helper.py`, and a notebook may edit one between two runs. So the
    modules that came from the last method's folders are forgotten first.
    """
    global _in_use
    local = [one for one in (method.client, method.strategy) if one and _beside(one)]
    version = [(one, code_digest(_beside(one), one.folder)) for one in local]
    if not local or version == _in_use.version:
        return
    new = sys.modules.keys() - _in_use.modules_before if _in_use.folders else set()
    for name in [n for n in new if n.startswith(_PACKAGE) or _came_from(_in_use.folders, n)]:
        del sys.modules[name]
    for folder in _in_use.folders:
        if folder in sys.path:
            sys.path.remove(folder)
    folders = list(dict.fromkeys(str(one.folder) for one in local))
    _in_use = _InUse(version, folders, set(sys.modules))
    sys.path[:0] = folders
    importlib.invalidate_caches()


def _came_from(folders: list[str], name: str) -> bool:
    """Whether it was found through one of the folders: an environment may lie inside one too."""
    top = name.partition(".")[0]
    known = getattr(sys.modules.get(top), "__dict__", {})
    places = {known.get("__file__"), *known.get("__path__", [])}
    theirs = {str(Path(folder, top)) + ending for folder in folders for ending in ("", ".py")}
    return top != "scope_flwr" and bool(places & theirs)
