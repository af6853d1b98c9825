"""Import a method's strategy and client, and tell when a user's files for it have changed."""

import ast
import contextlib
import hashlib
import importlib
import modulefinder
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from scope_flwr.config.method import Component, Method, MethodFile
from scope_flwr.config.registry import is_ours
from scope_flwr.errors import ScopeError, explain

_IMPORTED: dict[tuple[Path, str], ModuleType] = {}


def load_component(component: Component | None) -> Any:
    """A module that lies beside the method's file is taken before an installed one."""
    assert component is not None
    module, _, name = component.name.rpartition(":")
    try:
        if beside := _beside(component):
            return getattr(_import_privately(beside), name)
        return pkgutil.resolve_name(f"{module}:{name}")
    except Exception as error:  # a user's module can raise anything as it is imported
        raise ScopeError(
            f"{component.name}, which a method in {component.folder} names, cannot be imported. "
            f"{explain(error)}"
        ) from error


def user_code_digest(method: Method) -> str:
    """Of the user's YAML and Python files for a method, less comments and layout. Ours give ""."""
    files = [path for path in method.files if not is_ours(path)]
    if not files:
        return ""
    parts = [MethodFile.read(path).model_dump_json(exclude_unset=True) for path in files]
    for component in filter(None, (method.strategy, method.client)):
        if not component.name.startswith("scope_flwr."):
            parts.append(code_digest(_beside(component) or source_of(load_component(component))))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()


def source_of(thing: Any) -> Path | None:
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    return Path(file) if file and file.endswith(".py") else None


def code_digest(file: Path | None) -> str:
    """Of a module and of the user's modules that it imports."""
    files = sorted(_local_modules(file).values()) if file else []
    texts = sorted(ast.unparse(ast.parse(path.read_bytes())) for path in files)
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _beside(component: Component) -> Path | None:
    module = component.name.rpartition(":")[0].removesuffix(".py")
    path = component.folder / f"{module}.py"
    return path if path.is_file() else None


def _local_modules(file: Path) -> dict[str, Path]:
    """The file, and what it imports from its own folder or, if it is in one, its own package."""
    root, name = file.parent, file.stem
    while (root / "__init__.py").is_file():
        root, name = root.parent, f"{root.name}.{name}"
    if "." in name:  # the package whole, since the root may be all of site-packages
        package = root / name.partition(".")[0]
        return {str(path): path for path in package.rglob("*.py")}
    finder = modulefinder.ModuleFinder([str(root)], excludes=["scope_flwr"])
    finder.load_file(str(file))
    found = {name: getattr(module, "__file__", None) for name, module in finder.modules.items()}
    return {name: Path(path) for name, path in found.items() if path and path.endswith(".py")}


def _import_privately(file: Path) -> ModuleType:
    """Two methods may each have a `client.py`, and a notebook may edit one between two runs."""
    key = (file, code_digest(file))
    if key not in _IMPORTED:
        name = f"scope_flwr_method_{hashlib.sha256(str(key).encode()).hexdigest()[:12]}"
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(file.parent)]
        with _folder_first(file):
            _IMPORTED[key] = importlib.import_module(f"{name}.{file.stem}")
    return _IMPORTED[key]


@contextlib.contextmanager
def _folder_first(file: Path) -> Iterator[None]:
    """While it lasts, the modules beside `file` hide any others of their names."""
    local, folder = _local_modules(file), str(file.parent)
    hidden = {name: sys.modules.pop(name) for name in local if name in sys.modules}
    # Cached bytecode is dated to the second, and would hide a quick edit.
    kept, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(folder)
        sys.dont_write_bytecode = kept
        for name in local:
            sys.modules.pop(name, None)
        sys.modules |= hidden
        if folder not in sys.path:  # for what is imported only inside a function
            sys.path.append(folder)
