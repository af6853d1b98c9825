"""`class_descriptions`: the sentences that stand for each class."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from scope_flwr.config.arguments import read_file
from scope_flwr.errors import ScopeError, suggest


def inline(given: Any) -> str | None:
    """Turn a file or a mapping of descriptions into JSON, so that a run stores the words."""
    if given is None or str(given).lower() in ("", "none", "null", "~"):
        return None
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise ScopeError(f"class_descriptions is not valid JSON: {error}") from None
    elif isinstance(given, str | os.PathLike):
        given = read_file(os.fspath(given))
    if not isinstance(given, Mapping):
        raise ScopeError("class_descriptions must be a YAML file of `class: sentence` lines.")
    by_class = {}
    for name, written in given.items():
        texts = by_class[str(name)] = (
            list(written) if isinstance(written, list | tuple) else [written]
        )
        if not texts or not all(isinstance(one, str) and one.strip() for one in texts):
            raise ScopeError(f"class_descriptions must give {name} a sentence, or a list of them.")
    return json.dumps(by_class, sort_keys=True, ensure_ascii=False) if by_class else None


def sentences(descriptions: str | None, classes: Sequence[str]) -> list[list[str]]:
    """For each class, its sentences in the JSON `descriptions`, or else one made of its name."""
    given = json.loads(descriptions or "{}")
    for name in sorted(given.keys() - set(classes)):
        raise ScopeError(
            f"class_descriptions names '{name}', which is no class. {suggest(name, classes)}"
        )
    return [given.get(name) or [_from_name(name)] for name in classes]


def _from_name(name: str) -> str:
    words = re.sub(r"[_\s]+", " ", name).strip().lower()
    return f"an image of {'an' if words.startswith(tuple('aeiou')) else 'a'} {words}."
