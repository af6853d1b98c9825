"""Masks that can be read, but hardly mean what they would be read as."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median

from scope_flwr.config.groups.reading import AUTO
from scope_flwr.data.masks.classes import IGNORED, LEAST_GREY, Histogram, MaskClasses, pooled
from scope_flwr.data.masks.survey import MaskSummary
from scope_flwr.data.masks.values import COLOUR, WHITE, described
from scope_flwr.data.names import some
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError

_MOST_CLASSES = 64  # that no table names
_MANY_OBJECTS = 8  # in one mask, on a background
_MANY_TILES = 20  # in one mask, side by side


def check_instances(masks: Mapping[str, MaskSummary]) -> None:
    """Refuse masks, given by their files, whose values number the objects and are no classes."""
    held = {file: mask.histogram.keys() - {0, WHITE} for file, mask in masks.items()}
    held = {file: values for file, values in held.items() if values}
    if not held:
        return
    uses, sizes = (
        Counter(v for values in held.values() for v in values),
        list(map(len, held.values())),
    )
    total = pooled(mask.histogram for mask in masks.values())
    tried, single = (sum(getattr(masks[f], key) for f in held) for key in ("tried", "single"))
    from_one = sum(max(vs) - (max(vs) > WHITE) == len(vs) for vs in held.values())
    is_counted = from_one >= 0.9 * len(held) and max(sizes) > 3 and max(sizes) - min(sizes) > 1
    is_crowded = median(sizes) >= _MANY_OBJECTS and 3 * total[0] > total.total()
    is_crowded |= median(sizes) > _MANY_TILES
    is_each_new = len(uses) > _MOST_CLASSES // 2 and median(uses.values()) == 1
    are_objects = single >= 0.75 * tried and (is_counted or is_crowded or is_each_new)
    if are_objects or len(uses) > _MOST_CLASSES:
        fullest = max(held, key=lambda file: len(held[file]))
        raise ScopeError(
            f"The masks hold {len(uses)} values besides the background, and {fullest} alone has "
            f"{max(sizes)}. They look like instances, with a number for each object, and not like "
            "classes. To learn object against background, give mask_values=objects. If they are "
            "classes, give mask_values=classes, or name them in a table with mask_classes=FILE."
        )


def check_meanings(
    masks: Mapping[str, Sequence[Histogram]],
    classes: MaskClasses,
    options: ReadingOptions,
    is_named: bool,
) -> None:
    """Refuse masks that are mostly ignored, or that code the same classes differently by domain.

    `masks` has each domain's histograms. `is_named` says that a table has given the classes.
    """
    totals = {domain: pooled(histograms) for domain, histograms in masks.items()}
    if options.ignore_value == AUTO:
        _check_ignored(totals, classes)
    if options.mask_values == AUTO and not is_named:
        _check_one_coding(totals, classes)


def _check_ignored(totals: Mapping[str, Counter[int]], classes: MaskClasses) -> None:
    for domain, total in totals.items():
        ignored = Counter({v: n for v, n in total.items() if classes.indices[v] == IGNORED})
        if 2 * ignored.total() > total.total():
            value = described(ignored.most_common(1)[0][0])
            raise ScopeError(
                f"{ignored.total() / total.total():.0%} of the pixels in the masks of {domain} "
                f"would be ignored, most of them for the value {value}. If that is a class, such "
                "as the background, give ignore_value=none. If those pixels are really not "
                f"labelled, give ignore_value={value}."
            )


def _check_one_coding(totals: Mapping[str, Counter[int]], classes: MaskClasses) -> None:
    """Refuse domains that seem to write the same classes with different values."""
    if len(classes.names) == 2:
        shares = {
            domain: sum(n for v, n in total.items() if classes.indices[v] == 1) / total.total()
            for domain, total in totals.items()
        }
        most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
        if shares[most] > 0.75 and 0 < shares[least] < 0.25:
            raise ScopeError(
                f"The object covers {shares[most]:.0%} of the masks of {most}, and "
                f"{shares[least]:.0%} of those of {least}, as if one had black and white swapped. "
                "Invert those masks. If they are right, give mask_values=objects."
            )
        return
    held = {domain: sorted(total.keys() - {0, WHITE}) for domain, total in totals.items()}
    numbered = [d for d, values in held.items() if values and values[-1] < LEAST_GREY]
    shaded = [d for d, values in held.items() if values and LEAST_GREY <= values[0] < COLOUR]
    shaded += [d for d, total in totals.items() if total.keys() == {0, WHITE}]
    if numbered and shaded:
        first, second = (some(map(described, sorted(totals[d[0]])), 8) for d in (numbered, shaded))
        raise ScopeError(
            f"The masks of {numbered[0]} hold {first}, and those of {shaded[0]} hold {second}. If "
            "these are the same classes, give mask_classes=FILE, with a row `number,name,value` "
            "for each value. If each value is a class of its own, give mask_values=classes."
        )
