"""Blank and uncertain cells in a table of findings, which sets use for different things.

CheXpert leaves a finding blank if it is absent, and writes −1 if it is uncertain. CelebA writes −1
if it is absent. A table that is still being filled in leaves blank what nobody has looked at.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.names import fold, some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.data.tables.finding_cells import ABSENT, BLANK, PRESENT, UNCERTAIN, UNKNOWN

NO_FINDING = "none"
UNCLEAR_CELLS = "unclear-cells"
BY_WORD = {"present": PRESENT, "absent": ABSENT, "unknown": UNKNOWN, AUTO: UNKNOWN}


def settle_cells(
    entries: Sequence[Entry], options: ReadingOptions, problems: list[Problem]
) -> list[Entry]:
    """Turn blank and uncertain cells into present, absent or unknown, as the options say.

    If the options do not say, and the table could mean either, an error asks for the setting.
    """
    withheld = _withheld(entries)
    told = [entry for entry in entries if (entry.domain, entry.split) not in withheld]
    problems += _unclear_blanks(told, options) or _unclear_minus_ones(told, options)
    meanings = {BLANK: BY_WORD[options.blank_means], UNCERTAIN: BY_WORD[options.uncertain_means]}
    cells = Counter(value for entry in told for _, value in entry.findings)
    cells[BLANK] += sum(not (entry.label or entry.findings) for entry in told)
    words = {value: word for word, value in BY_WORD.items() if word != AUTO}
    for value, kind in ((BLANK, "blank"), (UNCERTAIN, "uncertain")):
        if cells[value]:
            problems.append(note(f"{cells[value]} {kind} cells mean {words[meanings[value]]}."))

    def settled(entry: Entry) -> Entry:
        meaning_of = {BLANK: UNKNOWN} if (entry.domain, entry.split) in withheld else meanings
        if not (entry.label or entry.findings):
            return replace(entry, label=NO_FINDING) if meaning_of[BLANK] == ABSENT else entry
        return replace(entry, findings=tuple((n, meaning_of.get(v, v)) for n, v in entry.findings))

    return list(map(settled, entries))


def _is_blank(entry: Entry) -> bool:
    return not entry.label and all(value == BLANK for _, value in entry.findings)


def _withheld(entries: Sequence[Entry]) -> set[tuple[str, str]]:
    """Return the test splits that are all blank, as a competition's are, with their domains."""
    filled = {(entry.domain, entry.split) for entry in entries if not _is_blank(entry)}
    return {(domain, "test") for domain, _ in filled} - filled


def _unclear_blanks(entries: Sequence[Entry], options: ReadingOptions) -> list[Problem]:
    """Ask what blanks mean if they outnumber the written denials, for they may be the denials."""
    if options.blank_means != AUTO:
        return []
    cells: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for entry in entries:
        for name, value in entry.findings or [("the labels", _of_joined(entry.label))]:
            cells[entry.domain, name][value] += 1
    # A column that a domain has left wholly blank is one that it did not look for.
    unclear = {
        key: counts
        for key, counts in cells.items()
        if counts[ABSENT] < counts[BLANK] < counts.total()
    }
    if not unclear:
        return []
    blank, denied = (sum(counts[value] for counts in unclear.values()) for value in (BLANK, ABSENT))
    table = next(entry.table for entry in entries if entry.domain == next(iter(unclear))[0])
    message = (
        f"In {table}, {blank} cells of {some(dict.fromkeys(name for _, name in unclear), 20)} are "
        f"blank, and {denied} say absent. If a blank means that the finding is not there, "
        "give blank_means=absent. If nobody has looked, give blank_means=unknown."
    )
    return [Problem("error", UNCLEAR_CELLS, message)]


def _of_joined(cell: str) -> int:
    is_denial = fold(cell) in (NO_FINDING, "[]", "nofinding", "normal")
    return ABSENT if is_denial else PRESENT if cell else BLANK


def _unclear_minus_ones(entries: Sequence[Entry], options: ReadingOptions) -> list[Problem]:
    if options.uncertain_means != AUTO:
        return []
    denials = {ABSENT, BLANK} if options.blank_means == "absent" else {ABSENT}
    used: dict[tuple[str, str], set[int]] = defaultdict(set)
    for entry in entries:
        used[entry.table, entry.domain].update(value for _, value in entry.findings)
    for (table, domain), values in used.items():
        if UNCERTAIN in values and not values & denials:
            message = (
                f"In {table}, the findings of {domain} are -1 or uncertain in places, and never 0. "
                "If -1 means that the finding is not there, give uncertain_means=absent. "
                "Otherwise give uncertain_means=unknown."
            )
            return [Problem("error", UNCLEAR_CELLS, message)]
    return []
