"""The aids that belong to no one method, and which of a table's rows go without one.

A row that lacks one may lose for that reason alone, so every table says so.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from scope_flwr.config import Settings, resolve
from scope_flwr.config.groups.model import solves_own_head
from scope_flwr.errors import ScopeError


@dataclass(frozen=True)
class Extra:
    """An aid that any method could have, such as site centring.

    Attributes:
        name: Its name in a table's notes.
        has: Whether a run with these settings has it.
    """

    name: str
    has: Callable[[Settings], bool]
    ways: Sequence[dict[str, Any]]  # settings that could turn it on, the least change first
    # A row for which it means nothing is not marked, and gets no other row marked.
    concerns: Callable[[Settings], object] = lambda settings: True


def _solves_head(s: Settings) -> bool:
    return s.head_init == "ridge" or ("own_head" in s.traits.reads and solves_own_head(s))


_RIDGE: dict[str, Any] = {"head_init": "ridge"}
_START: dict[str, Any] = {"select_start": True}
_CHOOSING = _START | {"select_by": "balanced_accuracy", "client_fraction": 1}

EXTRAS = (
    Extra("the closed-form head", _solves_head, [_RIDGE, {"own_head": True}]),
    Extra(
        "the class names as its head's prior",
        lambda s: s.text_prior,
        [{"text_prior": True}],
        concerns=lambda s: s.head_init == "ridge",
    ),
    Extra(
        "site centring",
        lambda s: s.centres,
        [{"site_centring": True}, {"site_centring": True} | _RIDGE],
    ),
    Extra(
        "the correction",
        lambda s: s.corrects,
        [{"tta_correction": True}],
        concerns=lambda s: s.protocol == "unseen",
    ),
    Extra(
        "round 0 as a candidate",
        lambda s: s.select_start and s.head_init != "random" and not s.keeps_last_round,
        [_START, _START | _RIDGE, _CHOOSING, _CHOOSING | _RIDGE],
        concerns=lambda s: s.comm,
    ),
    Extra(
        "the balanced loss",
        lambda s: s.balanced_loss,
        [{"balanced_loss": True}],
        concerns=lambda s: s.comm,
    ),
)


def lacking(rows: Sequence[Settings]) -> list[list[dict[str, Any]]]:
    """For each row, the extras that it lacks and another row has, as summary.json lists them."""
    lacks: list[list[dict[str, Any]]] = [[] for _ in rows]
    for extra in EXTRAS:
        has = {index: extra.has(row) for index, row in enumerate(rows) if extra.concerns(row)}
        for index in has:
            if not has[index] and any(has.values()):
                off_by = _turned_off_by(extra, rows[index])
                lacks[index].append({"extra": extra.name, "turned_off_by": off_by})
    return lacks


def _turned_off_by(extra: Extra, settings: Settings) -> list[str]:
    """The settings that keep the extra from a run. There are none if it cannot have it."""
    values = settings.as_dict() | {"test_every_round": False}
    for way in extra.ways:
        try:
            if extra.has(resolve(values | way)):
                return [
                    f"{key}={str(values[key]).lower()}" for key in way if values[key] != way[key]
                ]
        except ScopeError:  # the method, the task or the run's privacy rules it out
            continue
    return []
