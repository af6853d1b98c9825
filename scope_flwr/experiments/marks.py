"""The marks on a study's rows and cells, and the notes that explain them."""

import string
from collections import Counter
from typing import Any

IN_EVERY_RUN, IN_SOME_RUNS = "†", "‡"

_ROUND_0 = {
    IN_EVERY_RUN: "Round 0 was kept, since no round of training validated as well. So this is the "
    "score of the untrained start.",
    IN_SOME_RUNS: "Round 0, the untrained start, was kept in some of these runs.",
}


def label(summary: dict[str, Any], row: dict[str, Any]) -> str:
    """The row's name, with a letter for each extra that it lacks."""
    letters = _letters(summary)
    of_row = sorted(letters[lack_in_words(lack)] for lack in row["lacks"])
    return f"{row['label']} ({','.join(of_row)})" if of_row else str(row["label"])


def round_0_mark(row: dict[str, Any], domains: list[str]) -> str:
    """The sign for a cell whose runs at these domains kept round 0, or "" if none did."""
    kept = sum(row["round_0_kept"][domain] for domain in domains)
    runs = sum(row["cells"][domain]["runs"] for domain in domains)
    return "" if not (kept and runs) else IN_EVERY_RUN if kept >= runs else IN_SOME_RUNS


def notes(summary: dict[str, Any]) -> list[str]:
    """A sentence for each mark that the table has, and for each row that chose its settings."""
    spans = [*([domain] for domain in summary["domains"]), summary["domains"]]
    used = {round_0_mark(row, domains) for row in summary["rows"] for domains in spans}
    lacks = [f"({letter}) Lacks {words}." for words, letter in _letters(summary).items()]
    rounds = [f"{mark} {words}" for mark, words in _ROUND_0.items() if mark in used]
    return lacks + rounds + [choices for row in summary["rows"] if (choices := _choices(row))]


def _choices(row: dict[str, Any]) -> str | None:
    """What the row's folds and seeds chose, if they did."""
    chosen = Counter(
        " ".join(f"{k}={v}" for k, v in choice["chosen"].items() if k not in row["settings"])
        for run in row["runs"]
        if (choice := run.get("choice")) and choice["chosen"] and len(choice["candidates"]) > 1
    )
    counts = [f"{words} in {count} of {chosen.total()}" for words, count in chosen.most_common()]
    return f"{row['label']} chose {'; '.join(counts)}." if counts else None


def lack_in_words(lack: dict[str, Any]) -> str:
    """Name an extra that a row lacks, and say why it does."""
    if settings := lack["turned_off_by"]:
        return f"{lack['extra']}, which was turned off by {' and '.join(settings)}"
    return f"{lack['extra']}, which it cannot have"


def _letters(summary: dict[str, Any]) -> dict[str, str]:
    lacks = dict.fromkeys(lack_in_words(lack) for row in summary["rows"] for lack in row["lacks"])
    letters = string.ascii_lowercase
    return {words: letters[n % 26] * (n // 26 + 1) for n, words in enumerate(lacks)}
