"""Break text into lines between its words, and never inside a word, a path or a figure."""

import re
import shutil
import sys
from pathlib import Path

from rich.cells import cell_len

_NUMBER = r"(?<![^\s(])[-+−]?\d(?:[\d,.:/–]*\d)?%?[†‡]?"
# The spaces inside each match hold a figure together.
_FIGURES = [
    re.compile(pattern)
    for pattern in (
        r" [±=×] ",
        r" \([a-z,]+\)$",  # the letters of a row's notes
        rf"{_NUMBER} (?=[^\W\d]|\([-+−]?\d)",  # before its unit, or before its interval
        rf"{_NUMBER} (?:to|of) (?=[-+−]?\d)",
        r"\b(?:interval|round|seed) (?=[-+−]?\d)",
    )
]
# A command that the reader may copy stands between backticks, or else ends its line.
_COMMAND = re.compile(r"`[^`]+`|(?:(?<=: )|(?<=  ))scope-flwr [a-z].*")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_HELD_SPACE = "\U0010fffd"  # a character for private use, which is one column wide


def say(text: str, path: Path | None = None, stderr: bool = False) -> None:
    """Print at once: wrapped in a terminal, and in whole lines to a file or a pipe.

    A `path` that the text names stays in one piece even if it has spaces.
    """
    stream = sys.stderr if stderr else sys.stdout
    if stream.isatty():
        if path:
            text = text.replace(str(path), str(path).replace(" ", _HELD_SPACE))
        text = "\n".join(wrap(text, shutil.get_terminal_size().columns)).replace(_HELD_SPACE, " ")
    print(text, file=stream, flush=True)


def pieces(line: str) -> list[str]:
    """Split a line at the spaces where it may break. Joined by spaces, they give it back."""
    held = {
        place
        for pattern in (*_FIGURES, _COMMAND)
        for match in pattern.finditer(line)
        for place in range(*match.span())
    }
    cuts = [space.start() for space in re.finditer(" ", line) if space.start() not in held]
    return [line[start + 1 : end] for start, end in zip([-1, *cuts], [*cuts, None], strict=True)]


def wrap(text: str, width: int) -> list[str]:
    """The text as lines of at most `width` columns, each indented like the one that it continues.

    A word that is longer than that, such as a path, stays whole on a line of its own. The terminal
    then folds it, and it can still be copied in one piece.
    """
    lines = []
    for line in text.split("\n"):
        if cell_len(line) <= width:
            lines.append(line)
            continue
        indent = line[: len(line) - len(line.lstrip(" "))]
        room = width - len(indent)
        parts = [part for piece in pieces(line)[len(indent) :] for part in _to_fit(piece, room)]
        lines += [indent + filled for filled in _filled(parts, room)]
    return lines


def _to_fit(piece: str, room: int) -> list[str]:
    if cell_len(piece) <= room:
        return [piece]
    if not piece.lstrip("`").startswith("scope-flwr "):
        return piece.split(" ")
    # A shell reads on after a backslash, so the command still works when it is pasted.
    *first, last = _filled(_SHELL_WORD.findall(piece), room - 2)
    return [*(f"{line} \\" for line in first), last]


def _filled(parts: list[str], room: int) -> list[str]:
    lines: list[str] = []
    for part in parts:
        if lines and not lines[-1].endswith(" \\") and cell_len(f"{lines[-1]} {part}") <= room:
            lines[-1] += f" {part}"
        elif part:
            lines.append(part)
    return lines
