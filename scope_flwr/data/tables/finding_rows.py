"""Tables of findings that give an image several rows: one for each finding, box or rater."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.catalog import Entry, Problem, note
from scope_flwr.data.names import Names, fold, some
from scope_flwr.data.tables.blanks import NO_FINDING, UNCLEAR_CELLS
from scope_flwr.data.tables.columns import Columns
from scope_flwr.data.tables.finding_cells import ABSENT, BLANK, PRESENT, meaning_of
from scope_flwr.data.tables.table import JOINER

_RATER = re.compile(
    r"(rad|radiologist|reader|rater|annotator|labell?er|observer|grader|expert|doctor|reviewer)"
    r"(id|name|no|number)?"
)
_VALUE = re.compile(
    r"(is)?(present|positive)|presence|value|label|target|confidence|status|answer|result"
)
_NAME = re.compile(r"(finding|class|category|pathology|disease|condition|diagnosis|label)(name)?")
_DENIALS = frozenset({NO_FINDING, "nofinding", "nofindings", "normal", "negative"})

Votes = Mapping[str, int]  # what one rater says of each finding


class FindingRows:
    """Joins each image's rows into one entry.

    Making it gives two more roles to `columns`, if they fit: "rater", and "value" for a column that
    says whether the row's finding is present.
    """

    def __init__(self, columns: Columns) -> None:
        self._columns, table, used = columns, columns.table, columns.used
        names = {index: fold(table.header[index]) for index in columns.free()}
        if raters := [index for index, name in names.items() if _RATER.fullmatch(name)]:
            used["rater"] = raters[:1]
        marks = [
            index
            for index in (*names, *used.get("findings", []))
            if all(meaning_of(cell) is not None for cell in set(table.column(index)))
        ]
        if len(used.get("findings", [])) == 1 and columns.options.label_column == AUTO:
            # In `image, finding, label`, the column `label` was taken for the only finding.
            if named := [
                i for i, name in names.items() if _NAME.fullmatch(name) and i not in marks
            ]:
                used["label"], used["value"] = named[:1], used.pop("findings")
        elif "label" in used:
            values = [i for i in marks if _VALUE.fullmatch(names[i]) and any(table.column(i))]
            used |= {"value": values[:1]} if values else {}

    def joined(self, rows: Sequence[tuple[int, Entry]], problems: list[Problem]) -> list[Entry]:
        """Return an entry for each image, given each row's index and its entry."""
        used, rule = self._columns.used, self._columns.options.raters
        spellings = Names(name for _, entry in rows for name in _split(entry.label))
        names = spellings.names if "value" in used else []
        by_image = defaultdict(list)
        for index, entry in rows:
            by_image[entry.path, entry.domain, entry.split].append((index, entry))
        entries, disputed = [], []
        for its_rows in by_image.values():
            first, votes = its_rows[0][1], self._votes(its_rows, spellings)
            values = dict.fromkeys(names, BLANK)
            is_named = "label" in used and "value" not in used
            for name in dict.fromkeys(name for vote in votes for name in vote):
                cast = Counter(vote.get(name, ABSENT if is_named else BLANK) for vote in votes)
                if cast[PRESENT] and cast[ABSENT]:
                    disputed.append(first.name)
                values[name] = _decided(cast, rule)
            if is_named:
                present = JOINER.join(sorted(n for n, value in values.items() if value == PRESENT))
                entries.append(replace(first, label=present or NO_FINDING * bool(votes)))
            else:
                entries.append(replace(first, label="", findings=tuple(values.items())))
        table, disputed = self._columns.table, list(dict.fromkeys(disputed))
        problems.append(note(f"Joined the {len(rows)} rows of {table} into {len(entries)} images."))
        if disputed and rule == AUTO:
            message = (
                f"In {table}, the rows of {len(disputed)} images disagree on a finding: "
                f"{some(disputed, 3)}. Give raters=any to take it as present if anyone says so, "
                "raters=majority if over half do, or raters=all."
            )
            problems.append(Problem("error", UNCLEAR_CELLS, message))
        return entries

    def _votes(self, rows: Sequence[tuple[int, Entry]], spellings: Names) -> list[Votes]:
        """Return what each rater says of one image. Rows that conflict count as two raters."""
        used, table = self._columns.used, self._columns.table
        votes: dict[object, dict[str, int]] = {}
        for index, entry in rows:
            cells = {role: table.rows[index][columns[0]] for role, columns in used.items()}
            rater, names = cells.get("rater"), list(map(spellings.of, _split(entry.label)))
            if "value" in used:
                value = meaning_of(cells["value"])
                votes[index] = dict.fromkeys(names, BLANK if value is None else value)
            elif "findings" in used:
                votes[index] = dict(entry.findings)
            elif names:
                seen = {name: PRESENT for name in names if fold(name) not in _DENIALS}
                votes.setdefault((rater, bool(seen)), {}).update(seen)
        return list(votes.values())


def _split(cell: str) -> list[str]:
    return [name for part in re.split("[|;]", cell) if (name := part.strip())]


def _decided(cast: Counter[int], rule: str) -> int:
    """Return the value of a finding, given how many raters gave it each value."""
    if cast[PRESENT] and cast[ABSENT]:
        is_present = rule != "all" and (rule != "majority" or cast[PRESENT] > cast[ABSENT])
        return PRESENT if is_present else ABSENT
    return max((value for value in cast if value != BLANK), default=BLANK)
