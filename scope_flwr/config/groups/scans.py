"""How a scan becomes views, and how the views become one answer."""

from dataclasses import dataclass
from typing import Any

from scope_flwr.config.declaration import Group, setting

USUAL_VIEWS = 18
ATTENTION = "attention"
_PLANE = "(axial|coronal|sagittal)"


def _classifies(s: Any) -> bool:
    return not s.is_dense


@dataclass(frozen=True)
class ScanSettings(Group):
    """A [scan](scans.md) is a volume, a clip or a set of tiles that has one label."""

    title = "Scans"

    views: int | None = setting(
        None,
        f"The number of views of each scan, which is {USUAL_VIEWS} unless you give it. 0 reads "
        "each slice of a DICOM series as an image",
        at_least=0,
        at_most=512,
    )
    view_planes: str = setting(
        "auto",
        "The planes in which a volume is cut, as in `axial` or `axial+coronal`. `auto` is all "
        "three, or only the slices of a stack that has fewer than 16",
        choices=("auto",),
        pattern=(rf"{_PLANE}(\+{_PLANE})*", "axial, coronal or sagittal, joined by +"),
        read_if=_classifies,
    )
    view_pooling: str = setting(
        "mean",
        "How a scan's views are joined. `attention` learns to weigh them, for findings that few "
        "views show",
        choices=("mean", ATTENTION),
        read_if=_classifies,
    )
    train_views: int = setting(
        6,
        "The views of each scan that one step of training draws",
        at_least=1,
        read_if=lambda s: _classifies(s) and s.comm,
    )

    @property
    def has_attention(self) -> bool:
        """Whether the model learns to weigh a scan's views."""
        return self.view_pooling == ATTENTION
