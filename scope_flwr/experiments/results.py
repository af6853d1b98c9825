"""What one run's result.json counts for in a study, under a named selection rule."""

from typing import Any


def accuracy(result: dict[str, Any], selection: str, score: str = "accuracy") -> float | None:
    """A run's test `score` in the round that `selection` takes, or None if it has none."""
    if (number := _round_on_curve(result, selection)) is None:
        return result.get(f"test_{score}")
    return _curve(result, "test_accuracy_by_round")[number]


def unadapted(result: dict[str, Any], selection: str, score: str = "accuracy") -> float | None:
    """The score of the same round as `accuracy`, with no adapting. Older results have none."""
    if (number := _round_on_curve(result, selection)) is None:
        return result.get(f"test_{score}_unadapted")
    return _curve(result, "test_accuracy_unadapted_by_round").get(number)


def validation(result: dict[str, Any], score: str) -> float | None:
    """The validation `score` of the round that the run kept. Masks and findings have only one."""
    scores = result.get("validation") or {}
    return scores.get(score, next(iter(scores.values()), None))


def kept_round_0(result: dict[str, Any], selection: str) -> bool:
    """Whether a run trained, and yet counts with the model that it started from."""
    is_start = result.get("selected_round") == 0 and _round_on_curve(result, selection) is None
    return is_start and bool(result.get("rounds"))


def _round_on_curve(result: dict[str, Any], selection: str) -> int | None:
    """The round that `last` or `oracle` takes, or None for the one that the run kept."""
    if selection == "validation" or not (curve := _curve(result, "test_accuracy_by_round")):
        return None
    trained = sorted(number for number in curve if number) or [0]
    return trained[-1] if selection == "last" else max(trained, key=curve.__getitem__)


def _curve(result: dict[str, Any], key: str) -> dict[int, float]:
    return {int(number): float(value) for number, value in result.get(key, {}).items()}
