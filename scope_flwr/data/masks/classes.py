"""What a data set's mask values mean. A class is named after its number, as `1` or `1 polyp`."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.data.catalog import Masks, Sample
from scope_flwr.data.masks.survey import MaskReader
from scope_flwr.data.masks.values import COLOUR, WHITE, channels_of, described
from scope_flwr.data.names import Names, fold, some
from scope_flwr.data.options import DEFAULT_OPTIONS, ReadingOptions
from scope_flwr.data.tables.table import read_tables
from scope_flwr.data.text import peek, read_text
from scope_flwr.errors import ScopeError
from scope_flwr.tasks.segmentation import IGNORED

LEAST_GREY = 32  # smaller values are class numbers, and not shades that are meant to be seen
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled")
_MANY_GREYS = 20
# Colours of channels that are each off or full. Red counts 1, green 2 and blue 4.
_PURE = {1: "red", 2: "green", 3: "yellow", 4: "blue", 5: "magenta", 6: "cyan"}

_LABELMAP_ROW = re.compile(
    r"^([^#:\n][^:\n]*):\s*(\d+),\s*(\d+),\s*(\d+)\s*(?::.*)?$", re.MULTILINE
)

Histogram = Mapping[int, int]  # a mask's pixels by value


@dataclass(frozen=True)
class MaskClasses(Masks):
    """Masks that are image files, with the class that each of their values stands for.

    Attributes:
        names: the classes.
        indices: for each value, the index of its class, or IGNORED.
        explanation: a sentence that tells the user how the values were understood.
    """

    names: list[str]
    indices: dict[int, int]
    explanation: str
    reader: MaskReader

    def key(self, samples: Sequence[Sample]) -> list[object]:
        return [sorted(self.indices.items()), *self.reader.key(samples)]

    def read(self, sample: Sample) -> np.ndarray:
        values, known = self.reader.values(sample), np.array(sorted(self.indices))
        places = np.searchsorted(known, values).clip(max=len(known) - 1)
        return np.array([self.indices[value] for value in known], np.uint8)[places]


def number_of(name: str) -> int:
    """Return the number with which a class's name begins, such as 1 for `1 polyp`."""
    return int(name.partition(" ")[0])


def pooled(histograms: Iterable[Histogram]) -> Counter[int]:
    """Add up several masks' pixel counts."""
    total: Counter[int] = Counter()
    for histogram in histograms:
        total.update(histogram)
    return total


def ignored_value(options: ReadingOptions) -> int | None:
    """Return the value or colour that the setting `ignore_value` names, if it names one."""
    return None if options.ignore_value in (AUTO, NONE) else _value(options.ignore_value)


def named_values(table: Path | None) -> list[int]:
    """Return the values and colours to which a table of classes gives a name."""
    return list(_read_table(table)[1]) if table else []


def interpret_values(
    masks: Mapping[str, Sequence[Histogram]],
    table: Path | None,
    options: ReadingOptions,
    reader: MaskReader,
) -> MaskClasses:
    """Decide which class each value in the masks stands for, and which values to ignore.

    Args:
        masks: each domain's histograms, of the values that `reader` gives.
        table: a table that names the values or colours, if there is one.

    Raises:
        ScopeError: if only the user can tell, or the table lacks a value.
    """
    total = pooled(histogram for domain in masks.values() for histogram in domain)
    names, numbers = _read_table(table) if table else ({}, {})
    stated = ignored_value(options)
    ignored = {stated} if stated is not None else set()
    if options.ignore_value == AUTO:
        ignored |= {value for value, number in numbers.items() if fold(names[number]) in _VOID}
    rest = total.keys() - ignored
    may_omit_white = len(names) > 2 and not (
        options.rules.doubts_masks and options.ignore_value == NONE
    )
    if options.mask_values == "objects":
        names, numbers = {}, {value: int(value > 0) for value in rest}
        how = "as two classes, with all but 0 as 1"
    elif numbers and rest <= numbers.keys() | ({WHITE} if may_omit_white else set()):
        ignored |= rest - numbers.keys()
        how = f"as {table} says"
    elif options.rules.doubts_masks and not table and (by_channel := _by_channel(rest)):
        names, numbers = _PURE, by_channel
        how = "by their channels, where red counts 1, green 2 and blue 4"
    else:
        numbers, more, how = _inferred(masks, total, rest, options, table)
        ignored |= more
        if names and (unnamed := sorted(set(numbers.values()) - names.keys())):
            raise ScopeError(
                f"The masks hold values that {table} lacks: {some(map(described, unnamed))}."
            )
    used = sorted({number for value, number in numbers.items() if value not in ignored})
    if len(used) > IGNORED or max(used, default=0) > WHITE:
        raise ScopeError(
            f"The masks hold {len(used)} values up to {max(used)}. Classes go from 0 to 255."
        )
    indices = {
        value: IGNORED if value in ignored else used.index(numbers[value]) for value in total
    }
    left_out = some(map(described, sorted(ignored & total.keys())))
    explanation = f"Mask values are read {how}." + f" Pixels of {left_out} are ignored." * bool(
        left_out
    )
    shown = [f"{n} {names[n]}" if n in names else str(n) for n in used]
    return MaskClasses(shown, indices, explanation, reader)


def numbers_by_name(
    legends: Sequence[Mapping[str, int]], options: ReadingOptions
) -> tuple[dict[str, int], dict[int, str]]:
    """Number the classes that annotation files name, with 0 for the background.

    `legends` has the numbers that each file gives them. These are kept if all files agree.
    Otherwise the classes are numbered by their sorted names, or as `mask_classes` says.

    Returns:
        The number for each spelling, which may be IGNORED, and the name to show for each number.
    """
    spellings = {name for legend in legends for name in legend}
    names = Names(spellings, [] if options.merge_spellings else [spellings])
    fixed = {name: 0 for name in names.names if fold(name) == "background"}
    if options.ignore_value == AUTO:
        fixed |= {name: IGNORED for name in names.names if fold(name) in _VOID}
    objects = [name for name in names.names if name not in fixed]
    pairs = {(names.of(name), n) for legend in legends for name, n in legend.items()}
    numbers = {name: number for name, number in pairs if name not in fixed}
    is_agreed = len(set(numbers.values())) == len(numbers) == sum(n in numbers for n, _ in pairs)
    if not (is_agreed and all(0 < number < IGNORED for number in numbers.values())):
        numbers = {name: number for number, name in enumerate(objects, start=1)}
    shown = {number: name for name, number in numbers.items() if name != str(number)}
    shown |= {0: "background"} if shown else {}
    if options.mask_values == "objects":
        numbers, shown = dict.fromkeys(objects, 1), {}
    elif options.mask_classes:
        shown = _read_table(Path(options.mask_classes))[0]
        stated = {str(n): n for n in shown} | {fold(name): n for n, name in shown.items()}
        if lacking := [name for name in objects if fold(name) not in stated]:
            raise ScopeError(f"{options.mask_classes} lacks the classes {some(lacking, 20)}.")
        numbers = {name: stated[fold(name)] for name in objects}
        if first := [name for name in objects if not numbers[name]]:
            raise ScopeError(f"{options.mask_classes} gives {first[0]} the background's number, 0.")
    if max(numbers.values(), default=0) >= IGNORED:
        raise ScopeError(
            f"The annotations have {len(numbers)} classes, and their numbers must be under "
            f"{IGNORED}. To learn object against background, give mask_values=objects."
        )
    numbers = {n: IGNORED if str(v) == options.ignore_value else v for n, v in numbers.items()}
    shown = {n: f"{n} {shown[n]}" if n in shown else str(n) for n in (0, *numbers.values())}
    return {name: (numbers | fixed)[names.of(name)] for name in spellings}, shown


def read_labelmap(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """Read CVAT's rows of `name:red,green,blue::`, as each number's name and each colour's number.

    The background is 0, and is black unless a row says otherwise. The rest count from 1.
    """
    names, numbers = {0: "background"}, dict[int, int]()
    for line in map(str.strip, read_text(path).split("\n")):
        if not line or line.startswith("#"):
            continue
        if not (row := _LABELMAP_ROW.fullmatch(line)):
            raise ScopeError(
                f"{path} needs rows such as 'lesion:255,0,0::', and has '{line[:60]}'."
            )
        name, colour = row[1].strip(), _value("+".join(row.groups()[1:]))
        number = 0 if fold(name) == "background" else len(names)
        if numbers.setdefault(colour, number) != number:
            raise ScopeError(f"{path} gives {names[numbers[colour]]} and {name} the same colour.")
        names[number] = name
    return names, {0: 0} | numbers


def _by_channel(values: Collection[int]) -> dict[int, int]:
    """Number the colours, if each of their channels is a mask by itself, and else return {}.

    The numbers do not depend on which colours occur, so all sites arrive at the same ones.
    """
    channels = channels_of(np.array(list(values), int))
    if len(set(values) - {0}) < 2 or WHITE in values or not np.isin(channels, (0, WHITE)).all():
        return {}
    return dict(zip(values, ((channels > 0) @ [1, 2, 4]).tolist(), strict=True))


def _inferred(
    masks: Mapping[str, Sequence[Histogram]],
    total: Counter[int],
    values: Collection[int],
    options: ReadingOptions,
    table: Path | None,
) -> tuple[dict[int, int], set[int], str]:
    """Return each value's class number, the values to ignore, and the same in words."""
    others, may_ignore = set(values) - {0}, options.ignore_value == AUTO
    if len(others) == 1 and max(others) >= WHITE:
        return {0: 0, max(others): 1}, set(), f"as two classes, with {described(max(others))} as 1"
    if colours := sorted(value for value in others if value >= COLOUR):
        advice = (
            f"{table} lacks some"
            if table
            else "Name their classes in a table, with mask_classes=FILE"
        )
        raise ScopeError(
            f"The masks have {len(colours)} colours, such as {some(map(described, colours), 3)}. "
            f"{advice}."
        )
    is_black_and_white = total[WHITE] and total[0] + total[WHITE] > 0.9 * total.total()
    if len(others) > _MANY_GREYS and is_black_and_white and not options.rules.doubts_masks:
        return (
            {value: int(value > 127) for value in values},
            set(),
            "as black and white with blurred edges",
        )
    if others == {1, WHITE} and not any(
        1 in h and WHITE in h for histograms in masks.values() for h in histograms
    ):
        mixed = [
            d
            for d, histograms in masks.items()
            if {1, WHITE} <= {value for h in histograms for value in h}
        ]
        if mixed and may_ignore:
            raise ScopeError(
                f"Some masks of {mixed[0]} hold 1, and others 255. If both mean the object, give "
                "ignore_value=none. If 255 is to be ignored, give ignore_value=255."
            )
        return {0: 0, 1: 1, WHITE: 1}, set(), "as two classes, with 255 as 1"
    # In 0, 128 and 255, white is one more level of grey.
    are_levels = min(others, default=0) >= LEAST_GREY
    ignored = {WHITE} if may_ignore and not are_levels else set()
    return {value: value for value in values}, ignored, "as class numbers"


def _read_table(path: Path) -> tuple[dict[int, str], dict[int, int]]:
    """Return each number's name, and each value's number. Colours are numbered by their rows."""
    if _LABELMAP_ROW.search(peek(path)):
        return read_labelmap(path)
    table = read_tables(path, DEFAULT_OPTIONS)[0]
    has_header = not any(_is_value(part) for cell in table.header for part in cell.split())
    rows = table.rows if has_header else [table.header, *table.rows]
    header = [fold(cell) for cell in table.header]
    by_name = [header.index(n) for n in ("r", "g", "b", "red", "green", "blue") if n in header]
    names, numbers = {}, {}
    for place, row in enumerate(rows):
        cells = [
            part
            for cell in row
            for part in (cell.split() if re.fullmatch(r"[\d ]+", cell) else [cell])
        ]
        words = [cell for cell in cells if cell and not _is_value(cell)]
        given = [cell for cell in cells if _is_value(cell)]
        colour = [row[index] for index in by_name] if len(by_name) == 3 else given[-3:]
        if not words or not given:
            raise ScopeError(
                f"{path} needs a name and a value or a colour in each row, and has "
                f"'{', '.join(row)}'."
            )
        value = _value("+".join(colour) if len(colour) == 3 else given[-1])
        has_number = len(given) != 3 and given[0].isdigit()
        number = int(given[0]) if has_number else place
        names[number], numbers[value] = words[0], number
        if has_number and len(given) > 1:  # the masks may hold the numbers, and not the colours
            numbers.setdefault(number, number)
    return names, numbers


def _is_value(cell: str) -> bool:
    return re.fullmatch(r"\d+|#[0-9a-fA-F]{6}", cell) is not None


def _value(text: str) -> int:
    """Parse a value or a colour, written as `7`, `#ff0000` or `255+0+0`."""
    if text.isdigit():
        return int(text)
    red, green, blue = bytes.fromhex(text[1:]) if text[0] == "#" else map(int, text.split("+"))
    return red if red == green == blue else COLOUR + (red << 16) + (green << 8) + blue
