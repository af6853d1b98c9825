"""Read folders as `layout=` says, and work out which `layout` to suggest in a message."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.names import SPLITS, absolute, domain_from, some, split_of
from scope_flwr.data.options import as_setting
from scope_flwr.errors import ScopeError, suggest

ANY = "*"


def apply_layout(
    root: Path, entries: Sequence[Entry], levels: list[str], problems: list[Problem]
) -> list[Entry]:
    """Take from the folders under `root` what `levels` names. Deeper folders mean nothing."""
    for role in {level for level in levels if level != ANY and levels.count(level) > 1}:
        raise ScopeError(f"layout={'/'.join(levels)} names {role} twice.")
    needed = max((n + 1 for n, level in enumerate(levels) if level != ANY), default=0)
    top = absolute(root)
    parts = {
        folder: absolute(folder).relative_to(top).parts
        if absolute(folder).is_relative_to(top)
        else ()
        for folder in {Path(entry.path).parent for entry in entries}
    }
    wrappers = _wrappers(list(parts.values()), levels)
    shown = "/".join([*wrappers, *(level if level == ANY else f"<{level}>" for level in levels)])
    problems.append(note(f"Read the folders of {root} as {shown}."))
    domain = domain_from([*top.parts[-2:], *wrappers])
    placed, shallow = [], []
    for entry in entries:
        below = parts[Path(entry.path).parent][len(wrappers) :]
        by_role = dict(zip(levels, below, strict=False))
        if "split" in by_role and not split_of(by_role["split"]):
            raise ScopeError(
                f"layout={'/'.join(levels)} takes '{by_role['split']}' in {entry.name} "
                f"for a split. {suggest(by_role['split'], SPLITS)}"
            )
        if levels == ["scan"] and not below:  # The folder that was named is itself the scan.
            below = (top.name,)
        if len(below) < needed:
            shallow.append(entry.name)
            continue
        if (
            "group" in by_role and by_role["group"].isdigit() and "domain" in by_role
        ):  # each counts from 1
            by_role["group"] = f"{by_role['domain']}/{by_role['group']}"
        placed.append(
            replace(
                entry,
                domain=by_role.get("domain", entry.domain or domain),
                label=by_role.get("class", entry.label),
                split=split_of(by_role["split"]) if "split" in by_role else entry.split,
                group=by_role.get("group", entry.group),
                scan=str(top.joinpath(*below[: levels.index("scan") + 1]))
                if "scan" in levels
                else entry.scan,
            )
        )
    if shallow:
        message = (
            f"{len(shallow)} images are not as deep as layout={'/'.join(levels)} says, and are "
            f"left out: {some(shallow, 3)}."
        )
        problems.append(Problem("warning" if placed else "error", "no-class", message))
    return placed


def levels_of(root: Path, entry: Entry, several_domains: bool) -> list[str]:
    """Work out the levels of the layout by which `entry` was read, such as ["domain", "class"]."""
    levels = []
    for name in Path(entry.path).parent.relative_to(root).parts:
        if several_domains and name == entry.domain and "domain" not in levels:
            levels.append("domain")
        elif name == entry.label and "class" not in levels:
            levels.append("class")
        else:
            levels.append("split" if split_of(name) and "split" not in levels else ANY)
    return levels


def with_group(root: Path, entries: Sequence[Entry], levels: list[str]) -> list[str]:
    """Name as the group the deepest free level below the class whose names never recur."""
    folders = {Path(entry.path).parent.relative_to(root).parts for entry in entries}
    for place in reversed(range(levels.index("class") + 1, len(levels))):
        parents = defaultdict(set)
        for parts in (parts for parts in folders if len(parts) > place):
            parents[parts[place]].add(parts[:place])
        if levels[place] == ANY and len(parents) > 1 and all(len(p) == 1 for p in parents.values()):
            return [*levels[:place], "group", *levels[place + 1 :]]
    return levels


def as_advice(levels: Sequence[str]) -> str:
    """Write levels as the setting to type, such as `layout=domain/class`."""
    return as_setting("layout", "/".join(levels))


def _wrappers(folders: list[tuple[str, ...]], levels: list[str]) -> list[str]:
    """Return the lone top folders, such as an archive has, for which the layout has no level."""
    wrappers: list[str] = []
    while levels[0] != ANY and min(map(len, folders), default=0) - len(wrappers) > len(levels):
        names = {parts[len(wrappers)] for parts in folders}
        if len(names) > 1 or (levels[0] == "split" and split_of(min(names))):
            break
        wrappers += names
    return wrappers
