"""Look at a sample of the training images, to fit the rule for brightness."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from scope_flwr.data.catalog import Problem, Sample, note
from scope_flwr.data.images import earlier_pixels
from scope_flwr.data.images.intensity import (
    CT_VALUES,
    FAR_WIDER,
    Intensity,
    covering,
    joined,
    rounded,
)
from scope_flwr.data.images.raw import HOUNSFIELD, Range, Raw, span
from scope_flwr.data.scans.views import inspect_samples

_LOOKED_AT = 200  # images of each domain
_MEASURED = 64  # high-bit images of each domain
FIRST_ROWS = 8  # of a domain's shards, which are quick to reach
_RARE = 0.1  # of a domain's CT files


class _Measured(NamedTuple):
    """One high-bit image."""

    kind: str
    reach: Range
    window: Range | None  # its header's, unless that misses its values


@dataclass(frozen=True)
class FittedRule:
    """The result of `fit_intensity`.

    Attributes:
        saved: the rule that the model keeps.
        applied: the rule to decode with. It differs only in a run of an earlier release.
        problems: a note that states the range, if there is one.
    """

    saved: Intensity
    applied: Intensity
    problems: list[Problem]


def fit_intensity(
    samples: Sequence[Sample], given: Intensity, unseen: Collection[str] = ()
) -> FittedRule:
    """Give `window=auto` a round range for each kind of value that the training images have.

    Each domain's range comes from its own images, and the rule is their union, so a deployment's
    sites arrive at the rule of a simulation. The `unseen` domains have no say, like a new site.
    """
    domains, read = by_domain(samples), functools.partial(_high_bit, rule=given)
    problems = []
    if given.is_earlier:
        saved, applied = earlier_pixels.fit(domains, given, unseen, read)
    elif given.is_fixed:
        saved = applied = given
    else:
        seen = [
            _look(in_domain, given) for domain, in_domain in domains.items() if domain not in unseen
        ]
        saved = applied = replace(given, ranges=joined(map(_ranges, seen)))
    if applied.ranges or applied.stated:
        problems.append(note(f"High-bit values are shown through window={applied}."))
    return FittedRule(saved, applied, problems)


def by_domain(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Return each domain's samples, in the order of their files and rows."""
    domains = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (sample.path, sample.row)):
        domains[sample.domain].append(sample)
    return domains


def spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """Choose at most `count` samples at even steps.

    They are ordered so that any first few visit all classes. Rows of a shard keep their order,
    because a shard can only be read forwards.
    """
    chosen = list(samples[:: -(-len(samples) // count) or 1])
    if any(sample.row >= 0 for sample in chosen):
        return chosen
    return [chosen[n] for n in sorted(range(len(chosen)), key=lambda n: n * 0.618 % 1)]


def _high_bit(samples: Sequence[Sample], rule: Intensity) -> Iterator[Raw]:
    opened = inspect_samples(samples, rule, lambda image: image)
    return (image for _, image in opened if isinstance(image, Raw))


def _look(samples: Sequence[Sample], rule: Intensity) -> list[_Measured]:
    def measured(some: Sequence[Sample]) -> list[_Measured]:
        raws = islice(_high_bit(some, rule), _MEASURED)
        return [_seen(raw) for raw in raws if not (raw.is_plain or raw.is_bytes)]

    if all(sample.row < 0 for sample in samples):
        return measured(spread(samples, _LOOKED_AT))
    # Rows deep in a shard are slow to reach, so they are visited only if the first ones need it.
    return measured(samples[:FIRST_ROWS]) and measured(spread(samples, _MEASURED))


def _seen(raw: Raw) -> _Measured:
    has_window = raw.file_range and not raw.range_is_depth and not raw.misses(raw.file_range)
    return _Measured(raw.kind, raw.reach(), raw.file_range if has_window else None)


def _ranges(domain: Sequence[_Measured]) -> dict[str, Range]:
    """Return the ranges that one domain needs. A deployed site tells no more of its values."""
    ranges = {}
    for kind in {one.kind for one in domain}:
        seen = [one for one in domain if one.kind == kind]
        reach = covering(one.reach for one in seen)
        # A window that is far wider than all the values was not chosen for them.
        widest = FAR_WIDER * span(reach) * (2 if kind == HOUNSFIELD else 1)
        windows = [one.window for one in seen if one.window and span(one.window) < widest]
        if kind == HOUNSFIELD and windows:
            ranges[kind] = _union(windows)
        elif len(windows) < len(seen):
            ranges[CT_VALUES if kind == HOUNSFIELD else kind] = rounded(kind, *reach)
    return ranges


def _union(windows: Sequence[Range]) -> Range:
    """Cover a domain's CT windows, widened to round numbers.

    A few stray files with quite another window, such as one for bone among many for the brain,
    would flatten all the others, so they have no say.
    """
    usual = (statistics.median(w[0] for w in windows), statistics.median(w[1] for w in windows))
    near = [window for window in windows if span(covering([window, usual])) <= 2 * span(usual)]
    low, high = covering(near if len(near) >= (1 - _RARE) * len(windows) else windows)
    step = 50 if high - low > 500 else 5 if len(set(windows)) == 1 else 10
    # A window of width 400 around 40 ends at 239 (PS3.3, C.11.2.1.2).
    return math.floor(low / step) * step, math.ceil((high + 1) / step) * step - 1
