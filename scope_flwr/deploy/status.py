"""What the coordinator knows of each site just now, and how its operator asks for that."""

import datetime
import os

import httpx
import pydantic

from scope_flwr.errors import ScopeError

PATH = "/scope/sites"
PORT_VARIABLE = "SCOPE_FLWR_OPERATOR_PORT"
_MOST_IN_A_LINE = 8


class Activity(pydantic.BaseModel, defer_build=True):
    """What a site says that it is doing. Its text is shown in a terminal, and so is kept plain."""

    stage: str = pydantic.Field(default="", pattern=r"^[A-Za-z0-9 :,_-]{0,100}$")
    share: float | None = pydantic.Field(default=None, ge=0, le=1)
    seconds_left: int | None = pydantic.Field(default=None, ge=0, le=10**8)


class SiteStatus(pydantic.BaseModel, defer_build=True):
    """Whether a site is connected, why it was refused if it was, and what it is doing."""

    connected: bool
    refused: str = ""
    silent_seconds: int | None = None  # since it was last heard, if ever
    activity: Activity = pydantic.Field(default_factory=Activity)

    def cells(self) -> list[str]:
        """Return its connection, stage, progress and time left, as the cells of a table's row."""
        if not self.connected:
            since = f"for {_duration(self.silent_seconds)}" if self.silent_seconds else ""
            return [
                "refused" if self.refused else f"not connected {since}".strip(),
                self.refused,
                "",
                "",
            ]
        now = self.activity
        share = "" if now.share is None else f"{now.share:.0%}"
        left = "" if now.seconds_left is None else f"{_duration(now.seconds_left)} left"
        return ["connected", now.stage or "waiting", share, left]


def ask_statuses(operator_port: int) -> dict[str, SiteStatus]:
    """Ask the running SuperLink for each site's status, by name."""
    try:
        with httpx.Client(trust_env=False) as client:
            statuses = (
                client.get(f"http://127.0.0.1:{operator_port}{PATH}").raise_for_status().json()
            )
    except httpx.HTTPError as error:
        raise ScopeError(f"The SuperLink gives no status: {error}") from None
    return {site: SiteStatus.model_validate(status) for site, status in statuses.items()}


def refused_sites() -> dict[str, SiteStatus]:
    """Return the sites that the gate refused. Flower tells a run only of the nodes that got in."""
    if PORT_VARIABLE not in os.environ:  # `deploy link` did not start this process
        return {}
    try:
        statuses = ask_statuses(int(os.environ[PORT_VARIABLE]))
    except ScopeError:  # a busy SuperLink is no reason to end a run, and it is asked again
        return {}
    return {site: status for site, status in statuses.items() if status.refused}


def in_a_line(statuses: dict[str, SiteStatus]) -> str:
    """Describe the first few sites in one line. Those that only wait come last."""
    order = sorted(statuses, key=lambda site: statuses[site].cells()[1] == "waiting")
    phrases = [
        f"{site}: {', '.join(filter(None, statuses[site].cells()[statuses[site].connected :]))}"
        for site in order[:_MOST_IN_A_LINE]
    ]
    others = len(order) - len(phrases)
    return "; ".join(phrases) + (f"; and {others} more" if others else "")


def _duration(seconds: int) -> str:
    return str(datetime.timedelta(seconds=seconds))
