"""How many sites must give a usable reply."""

import math
from collections.abc import Sequence

from scope_flwr.config.groups import MachineSettings
from scope_flwr.errors import ScopeError
from scope_flwr.wire import EVALUATE, Step


def quorum_of(sites: int, settings: MachineSettings) -> int:
    """Return the fewest replies of that many sites: by default all, or most if deployed."""
    if settings.quorum is None:  # a simulated result should not depend on who failed
        return sites // 2 + 1 if settings.sites and sites else sites
    return math.ceil(round(settings.quorum * sites, 6))


# How the cause begins with which a site says that its labels are not the other sites'.
MISNAMED = "Its classes seem to carry each other's names"


class SitesAtFault(ScopeError):
    """What stops a run, with the part of it that each site concerned should be told."""

    def __init__(self, message: str, causes: dict[str, str]) -> None:
        super().__init__(message)
        self.causes = causes


class BelowQuorum(SitesAtFault):
    """Too few sites answered an exchange. The strategy is as it was before it."""

    def __init__(
        self, step: Step, causes: dict[str, str], needed: int, required: Sequence[str] = ()
    ) -> None:
        """`required` are sites that no other can stand in for."""
        sites_by_cause: dict[str, list[str]] = {}
        for site, cause in sorted(causes.items()):
            sites_by_cause.setdefault(cause, []).append(site)
        what = f"Round {step.round}" if step.round else "Set-up"
        what = "The evaluation" if step.kind == EVALUATE else what
        lines = [f"At {', '.join(sites)}: {cause}" for cause, sites in sites_by_cause.items()]
        super().__init__("\n".join([f"{what} failed: its quorum is {needed}.", *lines]), causes)
        self.required = list(required)
