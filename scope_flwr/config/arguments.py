"""Collect what a user wrote: YAML files and key=value words."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike

MOST_BYTES, MOST_VALUES, DEEPEST = 1_000_000, 20_000, 20  # of a YAML file


def read_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Read `[FILE.yaml] [key=value ...]`, as text. A `key=value` wins over a file."""
    from_files: dict[str, Any] = {}
    pairs: dict[str, Any] = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_pair = equals and key.strip().isidentifier() and not Path(argument[:255]).is_file()
        if argument.lower().endswith((".yaml", ".yml")) and not is_pair:
            from_files |= read_file(argument)
        elif equals:
            pairs[key.strip()] = value
        else:
            raise ScopeError(f"'{argument}' is neither a YAML file nor a key=value setting.")
    return from_files | pairs


def with_files(files: Iterable[PathLike], given: Mapping[str, Any]) -> dict[str, Any]:
    """Merge YAML `files` with the keyword arguments that a Python call was `given`, which win."""
    files = list(files)
    if not all(isinstance(file, str | os.PathLike) for file in files):
        raise ScopeError("Give settings as keywords, as in run(comm=3) or run(**settings).")
    from_files = (read_file(Path(file)) for file in files)
    return {key: value for content in (*from_files, given) for key, value in content.items()}


def chooses(given: Mapping[str, Any]) -> bool:
    """Whether these settings ask a run to choose among several candidates first."""
    return bool(given.keys() & {"choose_by", "draws"})


class _TextLoader(yaml.BaseLoader):
    """Keeps values as text, as on the command line: YAML would turn a domain `no` into false."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, times in Counter(str(key.value) for key, _ in node.value).items():
            if times > 1:
                raise yaml.YAMLError(f"'{key}' is set twice")
        return super().construct_mapping(node, deep)


def _check_size(text: bytes) -> None:
    """Before anything is built. An alias counts for all that it stands for."""
    if len(text) > MOST_BYTES:
        raise yaml.YAMLError(f"it is larger than the limit of {MOST_BYTES / 1e6:g} MB.")
    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > DEEPEST:
            raise yaml.YAMLError(f"it is nested deeper than the limit of {DEEPEST}.")
        if values > MOST_VALUES:
            raise yaml.YAMLError(f"it has more keys and values than the limit of {MOST_VALUES:,}.")


def read_file(name: str | Path) -> dict[str, Any]:
    """Read a YAML file of settings, with every value left as text."""
    try:
        with Path(name).expanduser().open("rb") as file:
            _check_size(text := file.read(MOST_BYTES + 1))
        content = yaml.load(text, _TextLoader) or {}
    except OSError as error:
        raise ScopeError(f"Cannot read the settings file {name}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise ScopeError(f"{name} cannot be read as text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        raise ScopeError(f"{name} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise ScopeError(f"{name} must hold `key: value` lines.")
    return content
