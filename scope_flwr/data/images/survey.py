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
from scope_flwr.data.images.decode import inspect_images
from scope_flwr.data.images.intensity import (
    CT_VALUES,
    FAR_WIDER,
    Intensity,
    covering,
    joined,
    rounded,
)
from scope_flwr.data.images.raw import HOUNSFIELD, Range, Raw, span

_LOOKED_AT = 200  # images of each domain
_MEASURED = 64  # high-bit images of each domain
FIRST_ROWS = 8  # of a domain's shards, which are quick to reach
_RARE = 0.1  # of a domain's CT files


class _Seen(NamedTuple):
    """One high-bit image."""

    kind: str
    reach: Range
    window: Range | None  # its header's, unless that misses its values


@dataclass(frozen=True)
class Fitted:
    saved: Intensity  # what the model keeps
    applied: Intensity  # the same, but in a run of an earlier release
    problems: list[Problem]


def fit_intensity(
    samples: Sequence[Sample], given: Intensity, unseen: Collection[str] = ()
) -> Fitted:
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
        seen = [_look(own, given) for domain, own in domains.items() if domain not in unseen]
        saved = applied = replace(given, ranges=joined(map(_ranges, seen)))
    if applied.ranges or applied.stated:
        problems.append(note(f"High-bit values are shown through window={applied}."))
    return Fitted(saved, applied, problems)


def by_domain(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """Each domain's samples, in the order of their files and rows."""
    found = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (sample.path, sample.row)):
        found[sample.domain].append(sample)
    return found


def spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """At most `count` samples from all over. Any first few of them visit all classes, unless they
    are rows of a shard, which can only be read forwards.
    """
    chosen = list(samples[:: -(-len(samples) // count) or 1])
    if any(sample.row >= 0 for sample in chosen):
        return chosen
    return [chosen[n] for n in sorted(range(len(chosen)), key=lambda n: n * 0.618 % 1)]


def _high_bit(samples: Sequence[Sample], rule: Intensity) -> Iterator[Raw]:
    found = inspect_images(samples, rule, lambda image: image)
    return (image for _, image in found if isinstance(image, Raw))


def _look(samples: Sequence[Sample], rule: Intensity) -> list[_Seen]:
    def measured(some: Sequence[Sample]) -> list[_Seen]:
        raws = islice(_high_bit(some, rule), _MEASURED)
        return [_seen(raw) for raw in raws if not (raw.is_plain or raw.is_bytes)]

    if all(sample.row < 0 for sample in samples):
        return measured(spread(samples, _LOOKED_AT))
    # Rows deep in a shard are slow to reach, so they are visited only if the first ones need it.
    return measured(samples[:FIRST_ROWS]) and measured(spread(samples, _MEASURED))


def _seen(raw: Raw) -> _Seen:
    has_window = raw.own and not raw.own_is_depth and not raw.misses(raw.own)
    return _Seen(raw.kind, raw.reach(), raw.own if has_window else None)


def _ranges(domain: Sequence[_Seen]) -> dict[str, Range]:
    """What one domain needs. It is all that a deployed site tells of its values."""
    found = {}
    for kind in {one.kind for one in domain}:
        seen = [one for one in domain if one.kind == kind]
        reach = covering(one.reach for one in seen)
        # A window that is far wider than all the values was not chosen for them.
        widest = FAR_WIDER * span(reach) * (2 if kind == HOUNSFIELD else 1)
        windows = [one.window for one in seen if one.window and span(one.window) < widest]
        if kind == HOUNSFIELD and windows:
            found[kind] = _union(windows)
        elif len(windows) < len(seen):
            found[CT_VALUES if kind == HOUNSFIELD else kind] = rounded(kind, *reach)
    return found


def _union(windows: Sequence[Range]) -> Range:
    """Cover a domain's CT windows, widened to round numbers.

    A few stray files with quite another window, such as one for bone among many for the brain,
    would flatten all the others, so they have no say.
    """
    usual = (statistics.median(w[0] for w in windows), statistics.median(w[1] for w in windows))
    near = [own for own in windows if span(covering([own, usual])) <= 2 * span(usual)]
    low, high = covering(near if len(near) >= (1 - _RARE) * len(windows) else windows)
    step = 50 if high - low > 500 else 5 if len(set(windows)) == 1 else 10
    # A window of width 400 around 40 ends at 239 (PS3.3, C.11.2.1.2).
    return math.floor(low / step) * step, math.ceil((high + 1) / step) * step - 1
