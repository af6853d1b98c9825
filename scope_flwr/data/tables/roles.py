"""The names that people give a table's columns."""

from collections.abc import Sequence

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.names import fold
from scope_flwr.data.options import Form

# Of these, the first that a table has wins.
PLAIN_NAMES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "labels", "category"),
    "domain": ("domain", "site"),
    "split": ("split",),
    "group": ("group", "groupid", "patient", "patientid"),
    "mask": (
        "mask",
        "maskpath",
        "maskfile",
        "segmentation",
        "annotation",
        "gt",
        "label",
        "labelpath",
    ),
}
# Failing those, these. Two of them for the label or the domain leave it unclear.
OTHER_NAMES = {
    "path": (
        *("imagefile", "imagefilename", "imagename", "imageid", "imageindex"),
        *("imgpath", "imgname", "imgid", "fileid"),
    ),
    "label": ("dx", "diagnosis", "target", "finelabel", "finding", "findings", "findinglabels"),
    "domain": ("hospital", "center", "centre", "institution", "clinic", "siteid", "hospitalid"),
    "split": (),
    "mask": (),
    "group": ("subject", "subjectid", "caseid", "lesionid", "studyid", "slideid"),
}


def candidates(role: str, header: Sequence[str], form: Form) -> list[int]:
    """The columns whose names fit the role, the likeliest first."""
    stated = form.column(role)
    if stated.lower() == NONE or role == ("label" if form.task == SEGMENTATION else "mask"):
        return []
    if stated != AUTO and stated in header:
        return [index for index, name in enumerate(header) if name == stated]
    folded = [fold(name) for name in header]
    if stated != AUTO:
        return [index for index, name in enumerate(folded) if name == fold(stated)]
    taken = {fold(form.column(other)) for other in PLAIN_NAMES}
    for name in PLAIN_NAMES[role]:
        if name in folded and name not in taken:
            return [index for index, own in enumerate(folded) if own == name]
    others = OTHER_NAMES[role] if form.rules.guesses_columns else ()
    found = [folded.index(name) for name in others if name in folded and name not in taken]
    return found if role in ("label", "domain") else found[:1]


def named_roles(header: Sequence[str], form: Form) -> dict[str, int]:
    found = {role: candidates(role, header, form) for role in PLAIN_NAMES}
    return {role: indices[0] for role, indices in found.items() if indices}
