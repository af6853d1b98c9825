"""The settings that several methods share. A method's own are in its file in conf/methods."""

from scope_flwr.config.declaration import Group, Setting
from scope_flwr.config.groups.backbone import BackboneSettings
from scope_flwr.config.groups.data import AugmentationSettings, DataSettings
from scope_flwr.config.groups.machine import MachineSettings
from scope_flwr.config.groups.model import ModelSettings
from scope_flwr.config.groups.privacy import PrivacySettings
from scope_flwr.config.groups.reading import ReadingSettings
from scope_flwr.config.groups.run import RunSettings
from scope_flwr.config.groups.scans import ScanSettings
from scope_flwr.config.groups.scope import AdaptationSettings, ScopeSettings
from scope_flwr.config.groups.training import ServerTrainingSettings, TrainingSettings

GROUPS: tuple[type[Group], ...] = (
    RunSettings,
    DataSettings,
    ReadingSettings,
    ScanSettings,
    AugmentationSettings,
    ModelSettings,
    BackboneSettings,
    TrainingSettings,
    ScopeSettings,
    AdaptationSettings,
    ServerTrainingSettings,
    PrivacySettings,
    MachineSettings,
)
SHARED: dict[str, Setting] = {
    name: declared for group in GROUPS for name, declared in group.declared().items()
}
_LISTED = {group.listed_as: list(group.declared()) for group in GROUPS}


def keys_of(listed: list[str]) -> frozenset[str]:
    """Expand a `reads` list, which may name groups as well as keys."""
    return frozenset(key for name in listed for key in _LISTED.get(name, [name]))
