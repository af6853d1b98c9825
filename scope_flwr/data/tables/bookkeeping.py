"""Columns that, by their names, are about the files or the study and not about what images show."""

import re
from collections.abc import Sequence


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


CHECKSUM = re.compile(r"[0-9a-f]{32,}")

# These settle it if the name has no unknown word: `QC passed` is bookkeeping, `skin fold` may not.
_CERTAIN = frozenset(
    _words("""
    fold kfold split holdout valid validation validated training testing subset
    id idx index unnamed version batch sex gender
    reviewed verified checked approved audited annotated labeled labelled qc qa
    usable include included exclude excluded duplicate deleted downloaded exists processed
    augmented anonymized anonymised deidentified consent consented
    """)
)
# These raise the question wherever they stand in a name.
_SUSPECT = frozenset(
    _words("""
    flag keep use used skip ignore done ok passed failed selected public review read reader
    quality error outlier bad corrupt corrupted available original synthetic flipped cropped
    manual auto trial study cohort mask bbox report scanner followup
    """)
)
# These raise it only among themselves: a `train` is a vehicle, and `left effusion` a finding.
_DOUBTFUL = frozenset(
    _words("""
    train test val dev set cv active missing rotated label male female age view frontal lateral
    ap pa portable side laterality left right site device source visit
    """)
)
_ABOUT_FILES = frozenset(
    _words("""
    age width height size bytes channels format extension mode date time timestamp year
    url link source license licence author hash md checksum comment comments note notes
    """)
)
_PREFIXES = frozenset({"is", "in", "was", "has", "needs"})
_FILLERS = _PREFIXES | {"for", "to", "by", "image", "img", "file", "patient"}


def is_bookkeeping(name: str) -> bool:
    """Say whether a column of 0 and 1 with this name is surely no finding."""
    words = set(_words(name)) - _FILLERS
    if words - {"set"} in ({"train"}, {"test"}, {"val"}):
        return len(_words(name)) > 1
    return bool(words & _CERTAIN) and words <= _CERTAIN | _SUSPECT | _DOUBTFUL


def maybe_bookkeeping(names: Sequence[str]) -> list[str]:
    """Return those names of columns of 0 and 1 that may or may not be findings."""
    worded = {name: _words(name) for name in names}
    # `is_pediatric` stands out beside `edema`, but `has_mass` does not beside `has_edema`.
    prefixed = {name for name, parts in worded.items() if _PREFIXES.intersection(parts[:1])}
    return [
        name
        for name, parts in worded.items()
        if (words := set(parts) - _FILLERS)
        and (
            words <= _DOUBTFUL
            or words & (_CERTAIN | _SUSPECT)
            or (name in prefixed and len(prefixed) < len(worded))
        )
    ]


def is_no_label(name: str) -> bool:
    """Say whether a column with this name can be left unread without losing the classes."""
    words = set(_words(name)) - _FILLERS
    return is_bookkeeping(name) or (bool(words) and words <= _ABOUT_FILES)
