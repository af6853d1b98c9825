"""Tell when a user's code has changed. Comments, docstrings and layout do not count."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def source_of(thing: Any) -> Path | None:
    """The Python file in which a class or function is defined, if it has one."""
    file = getattr(sys.modules.get(thing.__module__), "__file__", None)
    return Path(file) if file and file.endswith(".py") else None


def code_digest(file: Path | None, folder: Path | None = None) -> str:
    """A digest of a module, and of all that it imports from its own package or `folder`.

    Without `folder`, a module outside any package imports from the one that it lies in.
    """
    texts: dict[Path, str] = {}
    waiting = [file] if file else []
    folder = folder or (file.parent if file else Path())
    while waiting:
        if (path := waiting.pop()) not in texts:
            texts[path], imports = _read(path)
            waiting += (imported for node in imports for imported in _files(node, path, folder))
    return hashlib.sha256("\n".join(sorted(texts.values())).encode()).hexdigest()


def _read(path: Path) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    try:
        nodes = list(ast.walk(tree := ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # importing it will say why
        return path.read_bytes().hex(), []
    for node in nodes:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree), [n for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]


def _files(node: ast.Import | ast.ImportFrom, importer: Path, folder: Path) -> Iterator[Path]:
    names = [alias.name.split(".") for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        names = [[*filter(None, (node.module or "").split(".")), *name] for name in names]
    package = importer.parent
    while (package.parent / "__init__.py").is_file():
        package = package.parent
    for parts in names:
        if isinstance(node, ast.ImportFrom) and node.level:
            root = importer.parents[min(node.level, len(importer.parents)) - 1]
        elif parts[0] == "scope_flwr":
            continue
        elif parts[0] == package.name and (package / "__init__.py").is_file():
            root = package.parent
        else:
            root = folder
        for depth in range(1, len(parts) + 1):
            stem = root.joinpath(*parts[:depth])
            candidates = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
            yield from (path for path in candidates if path.is_file())
