"""Decide which column of a table has which role. Manifests and shards share these rules."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.config.groups.run import MULTILABEL, SEGMENTATION
from scope_flwr.data.catalog import Problem, note
from scope_flwr.data.names import SPLITS, fold, some, split_of
from scope_flwr.data.options import ReadingOptions, as_setting
from scope_flwr.data.tables.bookkeeping import CHECKSUM, is_bookkeeping, maybe_bookkeeping
from scope_flwr.data.tables.finding_cells import MEANINGS, NO_VALUE, meaning_of, why_no_names
from scope_flwr.data.tables.roles import PLAIN_NAMES, candidates
from scope_flwr.data.tables.table import TextTable
from scope_flwr.data.walk import IMAGE_SUFFIXES
from scope_flwr.errors import ScopeError, suggest

_MOST_CLASSES = 200  # of a column that is only guessed to hold labels


class UnclearTable(ScopeError):
    """A table that could be read, if the user said what its columns mean."""


class NoLabelColumn(UnclearTable):
    """A table whose images are known, but not the column of their labels."""


@dataclass(frozen=True, slots=True)
class RowCells:
    """One row's cells by their roles. A role for which the table has no column is None."""

    label: str | None
    domain: str | None
    split: str | None
    group: str | None
    mask: str | None
    findings: tuple[tuple[str, int], ...]  # by column, as in `finding_cells`
    scan: str = ""


@dataclass
class Columns:
    """The roles of one table's columns, as far as they have been chosen.

    `used` maps a role, such as "path", "label" or "findings", to its columns' indices.
    """

    table: TextTable
    options: ReadingOptions
    used: dict[str, list[int]] = field(default_factory=dict)  # by role

    def choose(self, role: str) -> int | None:
        """Give `role` the column whose name fits it, and return its index, or None if none does.

        Raises:
            UnclearTable: if a column that the user has named is missing, or if several fit.
        """
        table, stated = self.table, self.options.column(role)
        fitting = candidates(role, table.header, self.options)
        fitting = [index for index in fitting if index not in self._taken(role)]
        if not fitting and stated != AUTO and stated.lower() != NONE:
            raise self.unclear(f"has no column '{stated}' for {role}_column")
        names = list(dict.fromkeys(table.header[index] for index in fitting))
        if len(names) > 1 and self.options.rules.guesses_columns:
            choices = " or ".join(as_setting(f"{role}_column", name) for name in names)
            raise self.unclear(f"has several columns that could be the {role}", f"Give {choices}.")
        if (
            len({tuple(table.column(i)) for i in fitting}) > 1
            and self.options.rules.guesses_columns
        ):
            raise self.unclear(f"has two columns named '{names[0]}'", "Rename one of them.")
        if fitting:
            self.used[role] = fitting[:1]
        return fitting[0] if fitting else None

    def choose_rest(self, classes: Collection[str] = ()) -> None:
        """Choose the columns of every role but the path, by their names or else by their cells.

        `classes` are the folded names of the class folders. They can reveal the column of labels in
        a table that has no header.
        """
        # A plus sign that another follows, or that comes last, belongs to a name such as HER2+.
        task, listed = self.options.task, re.split(r"\+(?=[^+])", self.options.label_column)
        if (
            task == MULTILABEL
            and len(listed) > 1
            and self.options.label_column not in self.table.header
        ):
            for name in set(listed) - set(self.table.header):
                raise self.unclear(f"has no column '{name}' for label_column")
            self.used["findings"] = list(map(self.table.header.index, listed))
        else:
            self.choose("mask" if task == SEGMENTATION else "label")
        if task == MULTILABEL and "label" in self.used:
            cells = self._values(self.used["label"][0])
            if all(cell.lower() in MEANINGS for cell in cells):
                self.used["findings"] = self.used.pop("label")
        if self.options.rules.doubts_columns:
            self._check_label_cells()
            self._check_one_mask_column()
        for role in ("domain", "split", "group", "scan"):
            self.choose(role)
        for index in self.used.get("split", []):
            if (values := self._values(index)) and not any(map(split_of, values)):
                raise self.unclear(
                    f"has the splits {some(sorted(values))}, and not train, val and test",
                    "Rename them, or ignore them with split_column=none.",
                )
        if not self.options.rules.guesses_columns:
            return
        if "split" not in self.used and self.options.split_column == AUTO:
            splits = [i for i in self.free() if self._values(i) and self._are_splits(i)]
            self.used |= {"split": splits} if len(splits) == 1 else {}
        if self.has_targets or self.options.label_column != AUTO:
            return
        if task == MULTILABEL and (unnamed := self._unnamed_findings()):
            self.used["findings"] = unnamed
        elif task == SEGMENTATION and len(self.free()) == 1 and not self.table.has_header:
            self.used["mask"] = self.free()
        elif task != SEGMENTATION and (unnamed := self._unnamed_label(classes)):
            self.used["label"] = unnamed

    @property
    def has_targets(self) -> bool:
        """Whether a column gives labels, findings or masks."""
        return bool(self.used.keys() & {"label", "findings", "mask"})

    def require_label(self) -> None:
        """Raise UnclearTable, with the likeliest columns to name, unless the table has targets."""
        if self.has_targets:
            return
        if self.options.task == SEGMENTATION:
            raise self.unclear(
                "has no column that is clearly the masks", "Name it with mask_column=NAME."
            )
        advice = "Name it with label_column=NAME"
        if likely := self.categorical():
            names = (as_setting("label_column", self.table.header[index]) for index in likely[:4])
            advice = f"Give {' or '.join(names)}"
        if len(self.binary()) > 1:
            advice += ", or task=multilabel if each column of 0 and 1 is a finding"
        raise NoLabelColumn(
            str(self.unclear("has no column that is clearly the label", f"{advice}."))
        )

    def row_cells(self, index: int) -> RowCells:
        """Return the cells of row `index`, or raise a ScopeError if the row cannot be used."""
        row, where = self.table.rows[index], self.table.where
        cells = {role: row[columns[0]] for role, columns in self.used.items()}
        if len(one_hot := self.used.get("label", [])) > 1:
            cells["label"] = next((self.table.header[i] for i in one_hot if row[i] == "1"), "")
        if cells.get("domain") == "":
            raise ScopeError(f"{where(index)} has no domain.")
        if split := cells.get("split"):
            if not split_of(split):
                raise ScopeError(
                    f"{where(index)}: '{split}' is not a split. {suggest(split, SPLITS)} "
                    "To ignore this column, give split_column=none."
                )
            cells["split"] = split_of(split)
        label, group = (
            "" if cells.get(role) in NO_VALUE else cells.get(role) for role in ("label", "group")
        )
        findings = [
            (self.table.header[i], meaning_of(row[i])) for i in self.used.get("findings", [])
        ]
        known = tuple((name, value) for name, value in findings if value is not None)
        if odd := [name for name, value in findings if value is None]:
            raise ScopeError(
                f"{where(index)}: {odd[0]} must be 1, 0, -1 or blank. If it is no finding, name "
                "those that are with label_column=a+b."
            )
        if cells.get("scan") == "":
            raise ScopeError(f"{where(index)} does not say which scan it is of.")
        rest = (group, cells.get("mask"), known, cells.get("scan", ""))
        return RowCells(label, cells.get("domain"), cells.get("split"), *rest)

    def described(self, name: str) -> Problem:
        """Return a note that says which columns of the table `name` were used for what."""
        header = self.table.header
        roles = [
            f"{role} from {some((repr(header[index]) for index in columns), 20)}"
            for role, columns in self.used.items()
        ]
        unused = [header[index] for index in self.free() if header[index]]
        rest = f" Unused columns: {some(unused, 40)}." if unused else ""
        return note(f"Read {name}: {'; '.join(roles) or 'images only'}.{rest}")

    def unclear(self, cause: str, advice: str = "") -> UnclearTable:
        """Make an error that lists the columns. `cause` continues a sentence about the table."""
        return UnclearTable(f"{self.table} {cause}. {self.table.listed_columns()} {advice}".strip())

    def free(self) -> list[int]:
        """Return the columns that have no role yet."""
        taken = self._taken("")
        return [index for index in range(len(self.table.header)) if index not in taken]

    def categorical(self) -> list[int]:
        """Return the free columns that could hold labels, those with the fewest values first."""
        most = min(_MOST_CLASSES, max(2, len(self.table.rows) // 2))
        sizes = {index: len(self._values(index)) for index in self.free()}
        return sorted((i for i, size in sizes.items() if 2 <= size <= most), key=sizes.__getitem__)

    def binary(self) -> list[int]:
        """Return the free columns that hold only 0, 1 and −1, and are no bookkeeping."""
        marks = [
            i for i in self.free() if (values := self._values(i)) and values <= {"0", "1", "-1"}
        ]
        return [index for index in marks if not self._is_bookkeeping(index)]

    def _is_bookkeeping(self, index: int) -> bool:
        return self.options.rules.doubts_columns and is_bookkeeping(self.table.header[index])

    def _finding_columns(self) -> list[int]:
        return [i for i in self.free() if self._is_finding(i) and not self._is_bookkeeping(i)]

    def _unnamed_findings(self) -> list[int]:
        columns = self._finding_columns()
        names = [self.table.header[index] for index in columns]
        if self.options.rules.doubts_columns and (doubtful := maybe_bookkeeping(names)):
            rest = "+".join(name for name in names if name not in doubtful)
            advice = f"Without them, that is {as_setting('label_column', rest)}" * bool(rest)
            raise self.unclear(
                f"has {some(doubtful, 20)} among its columns of 0 and 1, which may be no findings",
                f"Name the findings. {advice}".strip(". ")
                + f". With them, it is {as_setting('label_column', '+'.join(names))}.",
            )
        return columns

    def _check_label_cells(self) -> None:
        for index in self.used.get("label", []):
            if (cells := self._values(index)) and (cause := why_no_names(cells)):
                advice = "Write names in it, as in a|b, or give each finding a column of 0 and 1."
                if others := [self.table.header[other] for other in self._finding_columns()]:
                    given = as_setting("label_column", "+".join(others))
                    advice += f" If the other columns of 0 and 1 are the findings, give {given}."
                raise self.unclear(f"has in '{self.table.header[index]}' {cause}", advice)

    def _check_one_mask_column(self) -> None:
        if "mask" not in self.used or self.options.mask_column != AUTO:
            return
        names = [
            self.table.header[index]
            for index in [*self.used["mask"], *self.free()]
            if any(word in fold(self.table.header[index]) for word in PLAIN_NAMES["mask"])
            and any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in self._values(index))
        ]
        if len(names) > 1:
            choices = " or ".join(as_setting("mask_column", name) for name in names)
            raise self.unclear("has several columns that could be the masks", f"Give {choices}.")

    def _unnamed_label(self, classes: Collection[str]) -> list[int]:
        free, binary, rows = self.free(), self.binary(), self.table.rows
        if len(binary) > 1 and all([row[i] for i in binary].count("1") == 1 for row in rows):
            names = [self.table.header[index] for index in binary]
            are_no_classes = self.options.rules.doubts_columns and maybe_bookkeeping(names) == names
            return [] if are_no_classes or any("-1" in self._values(i) for i in binary) else binary
        if len(free) == 1 and not self.table.has_header:
            # A list of checksums has this shape too.
            cells = self._values(free[0])
            return (
                []
                if self.options.rules.doubts_columns and all(map(CHECKSUM.fullmatch, cells))
                else free
            )
        named = [
            index
            for index in free
            if (values := self._values(index))
            and all(fold(value) in classes and not value.isdigit() for value in values)
        ]
        return named if len(named) == 1 and not self.table.has_header else []

    def _taken(self, but: str) -> set[int]:
        """Return the columns that the role `but` may not take.

        One that the user has named may serve twice, as an id does for the path and the group.
        """
        if but and self.options.column(but) != AUTO:
            return set()
        return {index for columns in self.used.values() for index in columns}

    def _values(self, index: int) -> set[str]:
        return set(self.table.column(index)) - NO_VALUE

    def _is_finding(self, index: int) -> bool:
        """Say whether a column holds a finding. A few odd cells are allowed, and reported later."""
        cells = [cell for cell in self.table.column(index) if cell not in NO_VALUE]
        if not (cells and self.table.header[index]):
            return False
        if not self.options.rules.doubts_columns:
            return 10 * sum(cell.lower() not in MEANINGS for cell in cells) <= len(cells)
        odd = [cell for cell in cells if meaning_of(cell) is None]
        # Other whole numbers make it a grade or a count. Anything else is more likely a slip.
        return (10 if any(map(str.isdigit, odd)) else 2) * len(odd) <= len(cells)

    def _are_splits(self, index: int) -> bool:
        return all(split_of(value) not in ("", "full") for value in self._values(index))
