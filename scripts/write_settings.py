"""Write docs/settings.md's tables and Flower's list of keys from the settings' declarations."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scope_flwr.config import find_method
from scope_flwr.config.declaration import BY_RECIPE, Setting
from scope_flwr.config.groups import GROUPS
from scope_flwr.config.library import names, recipe_entry
from scope_flwr.config.method import Method
from scope_flwr.config.registry import our_settings
from scope_flwr.migrations import STORED_ONLY

ROOT = Path(__file__).parent.parent
MARK = "Written by `make settings`: change the declarations, not what follows."


def generated() -> dict[Path, str]:
    """Each file's content as it should be. What stands before the mark is kept."""
    keys = [key for key in our_settings() if key not in STORED_ONLY]
    parts = {
        ROOT / "docs/settings.md": (f"<!-- {MARK} -->\n", _tables()),
        ROOT / "pyproject.toml": (f"# {MARK}\n", "".join(f'{key} = ""\n' for key in keys)),
    }
    return {
        path: path.read_text(encoding="utf-8").partition(mark)[0] + mark + text
        for path, (mark, text) in parts.items()
    }


def _tables() -> str:
    sections = [
        _section(group.title, inspect.getdoc(group) or "", group.declared().values())
        for group in GROUPS
    ]
    # Methods that have the same settings share one table.
    sharing: dict[tuple[str, ...], list[Method]] = {}
    for method in map(find_method, names("methods")):
        if method.settings:
            sharing.setdefault(tuple(method.settings), []).append(method)
    for methods in sharing.values():
        title = " and ".join(f"`method={method.name}`" for method in methods)
        sections.append(_section(title, "", methods[0].settings.values()))
    return "".join(sections)


def _section(title: str, lead: str, settings: Iterable[Setting]) -> str:
    offered = [one for one in settings if one.name not in STORED_ONLY]
    rows = [f"| `{one.name}` | {_default(one)} | {_values(one)} | {one.help} |" for one in offered]
    head = ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
    return "\n".join(["", f"## {title}", "", *([lead, ""] if lead else []), *head, *rows, ""])


def _default(setting: Setting) -> str:
    if setting.default is not BY_RECIPE:
        return _written(setting.default)
    tuned, paper = (
        _written(recipe_entry(name)[setting.name]) or "unset" for name in ("tuned", "paper")
    )
    return tuned if tuned == paper else f"{tuned} ({paper})"


def _written(value: Any) -> str:
    if value is None or isinstance(value, str):
        return f"`{value}`" if value else ""
    return str(value).lower() if isinstance(value, bool) else f"{value:g}"


def _values(setting: Setting) -> str:
    if setting.choices:
        more = [setting.allowed] if setting.pattern else []
        return ", ".join(f"`{choice}`" for choice in [*setting.choices, *more])
    # It goes without saying that a count or a rate is not negative.
    return setting.allowed if setting.pattern or setting.at_most is not None else ""


if __name__ == "__main__":
    for file, content in generated().items():
        file.write_text(content, encoding="utf-8")
