"""What one cell of a table says of a finding."""

import functools
import re
import unicodedata
from collections.abc import Collection

NO_VALUE = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"})
# The last two stand only until the user's settings have made each of them one of the first three.
PRESENT, ABSENT, UNKNOWN, BLANK, UNCERTAIN = 1, 0, -1, -2, -3

MEANINGS = dict.fromkeys(("1", "yes", "y", "true", "present", "positive"), PRESENT)
MEANINGS |= dict.fromkeys(("0", "no", "n", "false", "absent", "negative"), ABSENT)
MEANINGS |= dict.fromkeys(("-1", "u", "?", "uncertain"), UNCERTAIN)
MEANINGS |= dict.fromkeys(map(str.lower, NO_VALUE), BLANK) | {"unknown": UNKNOWN}

_NESTED = re.compile(r"""\{\s*(["'}]|\d+:)|\[\s*[\[{]""")
_MARK = re.compile(r"-?[01](\.0*)?|true|false", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+(\.\d*)?|true|false", re.IGNORECASE)


@functools.lru_cache(maxsize=1024)
def meaning_of(cell: str) -> int | None:
    """Return PRESENT, ABSENT, UNKNOWN, BLANK or UNCERTAIN for a cell, or None for anything else.

    It also understands numbers as spreadsheets write them, such as `1,0`, `1E+00` and `−1`.
    """
    if (meaning := MEANINGS.get(cell.lower())) is not None:
        return meaning
    try:
        number = float(unicodedata.normalize("NFKC", cell).replace("−", "-").replace(",", "."))
    except ValueError:
        return None
    return {1.0: PRESENT, 0.0: ABSENT, -1.0: UNCERTAIN}.get(number)


def why_no_names(cells: Collection[str]) -> str:
    """Say why a column's distinct cells name no classes or findings, or return "" if they may."""
    if nested := sorted(cell for cell in cells if _NESTED.match(cell)):
        return f"JSON, such as {nested[0][:60]}"
    lists = [re.findall(r"[^\s,;|\[\]()]+", cell) for cell in cells]
    # `0 1` may name the findings 0 and 1, but not if every cell has as many parts.
    if len(set(map(len, lists))) == 1 and len(lists[0]) > 1:
        kind = _NUMBER if len(lists[0]) >= 4 else _MARK  # a box has four coordinates
        if all(kind.fullmatch(part) for parts in lists for part in parts):
            return f"lists of numbers that name no finding, such as {min(cells)[:60]}"
    return ""
