"""What a site has spent of its privacy. A charge is on disk before its work begins."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.files import check_version, read_mapping, write_json
from scope_flwr.privacy.accounting import Release, epsilon
from scope_flwr.wire import Step

FORMAT_VERSION = 1
FILE_NAME = "privacy.json"


@dataclass(frozen=True)
class Ledger:
    folder: Path
    budget: float | None = None  # the site's own limit on ε over all runs,
    delta: float = 1e-5  # at this δ

    def releases(self, run: str | None = None) -> list[Release]:
        return [Release(**one["release"]) for one in self.charges() if run in (None, one["run"])]

    def spent(self, run: str | None = None) -> float:
        return epsilon(self.releases(run), self.delta)

    def charges(self) -> list[dict[str, Any]]:
        try:
            stored = read_mapping(path := self.folder / FILE_NAME)
            check_version(path, stored, FORMAT_VERSION)
            return stored["charges"] if path.exists() else []
        except (ScopeError, KeyError) as error:
            raise SharedError(f"Its ledger, {FILE_NAME}, cannot be read. Restore it.") from error

    def check_room(self, run: str, planned: list[Release]) -> None:
        """Refuse a run that could not finish, before it spends anything."""
        others = [Release(**one["release"]) for one in self.charges() if one["run"] != run]
        self._check_budget(others, planned)

    def charge(self, run: str, step: Step, release: Release, most: float, delta: float) -> None:
        """`most` is the run's own ε, at its `delta`."""
        charges = self.charges()
        entry = {"run": run, "step": list(step), "release": release._asdict(), "sent": False}
        # Work that was cut short left no trace outside, and is now done over.
        if charges and charges[-1].items() >= entry.items():
            return
        if epsilon([*self.releases(run), release], delta) > most:
            raise SharedError(f"This request would take the run past its dp_epsilon={most:g}.")
        self._check_budget(self.releases(), [release])
        self._write([*charges, entry | {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}])

    def mark_sent(self, run: str, step: Step) -> dict[str, Any] | None:
        """Call it before a reply leaves. Return the charge that was made for it, if that is new."""
        charges = self.charges()
        if (
            not charges
            or not charges[-1].items() >= {"run": run, "step": list(step), "sent": False}.items()
        ):
            return None
        charges[-1]["sent"] = True
        self._write(charges)
        return charges[-1]["release"]

    def _check_budget(self, spent: list[Release], more: list[Release]) -> None:
        if self.budget is not None and (total := epsilon(spent + more, self.delta)) > self.budget:
            raise SharedError(
                f"Its policy's privacy_budget is ε = {self.budget:g} at δ = {self.delta:g}. It has "
                f"spent {epsilon(spent, self.delta):.2f}, and this would make it {total:.2f}."
            )

    def _write(self, charges: list[dict[str, Any]]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.folder / FILE_NAME, {"format_version": FORMAT_VERSION, "charges": charges})
