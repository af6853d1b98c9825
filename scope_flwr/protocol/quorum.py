"""How many sites must give a usable reply."""

import math
from collections.abc import Sequence

from scope_flwr.config.groups import MachineSettings
from scope_flwr.errors import ScopeError
from scope_flwr.wire import Step


def quorum_of(sites: int, settings: MachineSettings) -> int:
    if settings.quorum is None:  # a simulated result should not depend on who failed
        return sites // 2 + 1 if settings.sites and sites else sites
    return math.ceil(round(settings.quorum * sites, 6))


class BelowQuorum(ScopeError):
    """Too few sites answered an exchange. The strategy is as it was before it."""

    def __init__(
        self, step: Step, causes: dict[str, str], needed: int, required: Sequence[str] = ()
    ) -> None:
        """`required` are sites that no other can stand in for."""
        sites_by_cause: dict[str, list[str]] = {}
        for site, cause in sorted(causes.items()):
            sites_by_cause.setdefault(cause, []).append(site)
        what = f"Round {step.round}" if step.round else "Set-up"
        lines = [f"At {', '.join(sites)}: {cause}" for cause, sites in sites_by_cause.items()]
        super().__init__("\n".join([f"{what} failed: its quorum is {needed}.", *lines]))
        self.causes, self.required = causes, list(required)
