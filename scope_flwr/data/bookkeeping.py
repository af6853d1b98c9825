"""Columns that, by their names, are about the files or the study and not about what images show."""

import re

CHECKSUM = re.compile(r"[0-9a-f]{32,}")

# One of these words anywhere in a name settles it, as in `is_valid` or `QC passed`.
_CERTAIN = """
    fold kfold split holdout valid validation validated training testing subset
    id idx index unnamed version batch
    reviewed verified checked approved audited annotated labeled labelled qc qa
    usable include included exclude excluded duplicate deleted downloaded exists processed
    augmented anonymized anonymised deidentified consent consented
    sex gender
""".split()  # noqa: SIM905
# These may also be something to learn: a `train` is a vehicle, and `covid_test` a result.
_DOUBTFUL = """
    train test val dev set cv flag keep use used skip ignore done ok selected active public
    review quality corrupt corrupted missing available original synthetic flipped rotated cropped
    mask label bbox report male female age view frontal lateral ap pa portable side laterality
    left right site scanner device source visit followup
""".split()  # noqa: SIM905
# No table of classes would have these as its label.
_FACTS_OF_FILES = """
    age width height size bytes channels format extension mode date time timestamp year
    url link source license licence author hash md checksum comment comments note notes
""".split()  # noqa: SIM905
_FILLERS = {"is", "in", "has", "for", "to", "image", "img", "file", "patient"}


def is_bookkeeping(name: str) -> bool:
    """Whether a column of 0 and 1 with this name is surely no finding."""
    words = _words(name)
    is_split = len(words) > 1 and set(words) - _FILLERS - {"set"} in ({"train"}, {"test"}, {"val"})
    return is_split or not set(words).isdisjoint(_CERTAIN)


def may_be_bookkeeping(name: str) -> bool:
    """Whether only the user can tell. `left` is doubtful, and `left effusion` is a finding."""
    words = set(_words(name)) - _FILLERS
    return bool(words) and (words <= set(_DOUBTFUL) or "flag" in words)


def is_no_label(name: str) -> bool:
    """Whether a column with this name can be left unread without losing the classes."""
    words = set(_words(name)) - _FILLERS
    if "id" in words and len(words) > 1:  # `species_id` may well be the label
        return False
    return is_bookkeeping(name) or (bool(words) and words <= set(_FACTS_OF_FILES))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
