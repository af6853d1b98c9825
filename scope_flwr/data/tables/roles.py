"""The names that people give a table's columns."""

from collections.abc import Sequence

from scope_flwr.config.groups.reading import AUTO, NONE
from scope_flwr.config.groups.run import SEGMENTATION
from scope_flwr.data.names import fold
from scope_flwr.data.options import ReadingOptions

# Of these, the first that a table has wins.
PLAIN_NAMES = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "img"),
    "label": ("label", "class", "classname", "labels", "category"),
    "domain": ("domain", "site"),
    "split": ("split",),
    "scan": (),  # Only the user can say that images belong together.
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
    "scan": (),
    "mask": (),
    "group": ("subject", "subjectid", "caseid", "lesionid", "studyid", "slideid"),
}


def candidates(role: str, header: Sequence[str], options: ReadingOptions) -> list[int]:
    """Return the columns whose names fit `role`, such as "label", the likeliest first."""
    stated = options.column(role)
    if stated.lower() == NONE or role == ("label" if options.task == SEGMENTATION else "mask"):
        return []
    if stated != AUTO and stated in header:
        return [index for index, name in enumerate(header) if name == stated]
    folded = [fold(name) for name in header]
    if stated != AUTO:
        return [index for index, name in enumerate(folded) if name == fold(stated)]
    taken = {fold(options.column(other)) for other in PLAIN_NAMES if other != "scan"}
    for name in PLAIN_NAMES[role]:
        if name in folded and name not in taken:
            return [index for index, cell in enumerate(folded) if cell == name]
    others = OTHER_NAMES[role] if options.rules.guesses_columns else ()
    fitting = [folded.index(name) for name in others if name in folded and name not in taken]
    return fitting if role in ("label", "domain") else fitting[:1]


def named_roles(header: Sequence[str], options: ReadingOptions) -> dict[str, int]:
    """Return the likeliest column for each role that some name in `header` fits."""
    by_role = {role: candidates(role, header, options) for role in PLAIN_NAMES}
    return {role: indices[0] for role, indices in by_role.items() if indices}
