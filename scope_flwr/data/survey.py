"""Look at a sample of a data set's images, to fit its rule for brightness."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from scope_flwr.data.catalog import Problem, Sample, note
from scope_flwr.data.decode import read_raw
from scope_flwr.data.intensity import HOUNSFIELD, Intensity, Range, joined
from scope_flwr.data.names import some

LOOKED_AT = 200  # files of each domain
MEASURED = 32  # high-bit images of each domain
_FAINT = 1 / 8  # of the range


@dataclass
class _Seen:
    extents: list[dict[str, Range]] = field(default_factory=list)  # of those that need a range
    ct: list[dict[str, Range]] = field(default_factory=list)
    ct_windows: set[Range | None] = field(default_factory=set)


@dataclass(frozen=True)
class Fitted:
    saved: Intensity  # from the domains that train
    applied: Intensity  # also for the kinds of value that only the others have
    problems: list[Problem]


def fit_intensity(samples: Sequence[Sample], window: str, unseen: Collection[str] = ()) -> Fitted:
    """The `unseen` domains have no say in the rule, as a new site would have none."""
    given = Intensity.of(window)
    if given.per_image:
        return Fitted(given, given, [])
    by_domain = defaultdict(list)
    for sample in samples:
        by_domain[sample.domain].append(sample)
    seen = {domain: _look(own) for domain, own in by_domain.items()}
    sources = [own for domain, own in seen.items() if domain not in unseen]
    saved = given.completed(_extents(sources))
    applied = saved.completed(_extents([own for own in seen.values() if own not in sources]))
    problems = []
    if any(own.extents or own.ct for own in seen.values()) and (applied.ranges or applied.stated):
        problems.append(note(f"High-bit values are shown through window={applied}."))
    if not given.stated and (unfit := [d for d, own in seen.items() if not _suits(applied, own)]):
        message = (
            f"The values of {some(unfit)} hardly overlap window={applied}, so those images will be "
            "nearly black or white. Bring the files to one scale, or give window=per_image."
        )
        problems.append(Problem("warning", "window", message))
    return Fitted(saved, applied, problems)


def _look(samples: Sequence[Sample]) -> _Seen:
    seen, measured = _Seen(), 0
    files = [sample for sample in samples if sample.row < 0]
    # Rows deep in a shard are slow to reach. Files go by a stride that visits all classes early.
    chosen = files[:: -(-len(files) // LOOKED_AT) or 1]
    chosen = [chosen[n] for n in sorted(range(len(chosen)), key=lambda n: n * 0.618 % 1)]
    rows = sorted((s for s in samples if s.row >= 0), key=lambda s: (s.path, s.row))[:MEASURED]
    for raw in read_raw([*rows, *chosen]):
        if raw.kind == HOUNSFIELD:
            seen.ct.append({raw.kind: raw.extent()})
            seen.ct_windows.add(raw.own)
        elif raw.own is None:
            seen.extents.append({raw.kind: raw.extent()})
        if (measured := measured + 1) == MEASURED:
            break
    return seen


def _extents(domains: Sequence[_Seen]) -> dict[str, Range]:
    windows = set().union(*(own.ct_windows for own in domains))
    agree = len(windows) == 1 and None not in windows
    return joined(extent for own in domains for extent in own.extents + ([] if agree else own.ct))


def _suits(intensity: Intensity, seen: _Seen) -> bool:
    for kind, (low, high) in joined(seen.extents).items():
        black, white = intensity.ranges[kind]
        is_dark = high - black < _FAINT * (white - black)
        if is_dark or white - low < _FAINT * (high - low):
            return False
    return True
