"""What a site has spent of its privacy, and on which unit. A charge is on disk before its work."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.data.options import DEFAULT_OPTIONS, ReadingOptions
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.files import check_version, read_mapping, write_json
from scope_flwr.privacy.accounting import Release, epsilon
from scope_flwr.privacy.units import Kind, Unit
from scope_flwr.store.recounting import recounted_charge
from scope_flwr.wire import Step

FORMAT_VERSION = 2
FILE_NAME = "privacy.json"

Charge = dict[str, Any]  # its run, step, release, unit and time, and whether its reply was sent


@dataclass(frozen=True)
class Ledger:
    """A site's record of every private release that it has made.

    Attributes:
        folder: The folder that holds the ledger's file.
        budget: The site's own limit on ε over all runs, if it has one.
        delta: The δ at which that limit and `spent` hold.
        form: How the site's images are read, which says what defines its groups.
    """

    folder: Path
    budget: float | None = None
    delta: float = 1e-5
    form: ReadingOptions = DEFAULT_OPTIONS

    def charges(self, run: str | None = None) -> list[Charge]:
        """Return the charges of one run, or of all runs, in their order."""
        try:
            stored = read_mapping(path := self.folder / FILE_NAME)
            check_version(path, stored, FORMAT_VERSION)
            charges = stored["charges"] if path.exists() else []
            if charges and stored["format_version"] == 1:
                charges = map(recounted_charge, charges)
            return [charge for charge in charges if run in (None, charge["run"])]
        except (ScopeError, KeyError, TypeError) as error:
            raise SharedError(f"Its ledger, {FILE_NAME}, cannot be read. Restore it.") from error

    def releases(self, run: str | None = None) -> list[Release]:
        """Return the releases that those charges were for."""
        return _releases(self.charges(run))

    def spent(self, run: str | None = None) -> float:
        """The ε of one run, or of all together. It holds for `unit(run)`."""
        return epsilon(self.releases(run), self.delta)

    def unit(self, run: str | None = None) -> Kind:
        """Return what `spent` protects: a "group" only if all charges were for the same groups."""
        units = {charge["unit"] and Unit(**charge["unit"]) for charge in self.charges(run)}
        only = units.pop() if len(units) == 1 else None
        return only.kind if only else "image"

    def check_room(self, run: str, planned: list[Release]) -> None:
        """Refuse a run that could not finish, before it spends anything more."""
        if to_come := planned[len(self.charges(run)) :]:
            self._check_budget(self.releases(), to_come)

    def check_unit(self, groups: np.ndarray | None) -> None:
        """A budget that was spent on groups is not spent on single images, which would void it."""
        earlier = {charge["unit"]["kind"] for charge in self.charges() if charge["unit"]}
        is_weaker = "group" in earlier and Unit.of(groups, self.form).kind == "image"
        if self.budget is not None and is_weaker:
            raise SharedError(
                "Its privacy_budget has been spent for each group, and now not all of its images "
                "have one. Give each its group again, in its data or its node config."
            )

    def charge(
        self,
        run: str,
        step: Step,
        release: Release,
        groups: np.ndarray | None,
        most: float,
        delta: float,
    ) -> None:
        """Write down the release that is about to be computed from images with these `groups`.

        Raise SharedError if that would pass the site's budget, or the run's own ε of `most` at
        its `delta`.
        """
        charges = self.charges()
        unsent = {"run": run, "step": list(step), "sent": False}
        entry = unsent | {"release": release._asdict()}
        entry["unit"] = Unit.of(groups, self.form)._asdict()
        # Work that was cut short left no trace outside, and is now done over.
        if _ends_with(charges, entry):
            return
        if _ends_with(charges, unsent | {"recounted": True}):
            charges.pop()
        # Recounted charges alone may pass the run's ε. It still goes on, and states its true total.
        of_run = [
            charge for charge in charges if charge["run"] == run and not charge.get("recounted")
        ]
        if epsilon([*_releases(of_run), release], delta) > most:
            raise SharedError(f"This request would take the run past its dp_epsilon={most:g}.")
        self.check_unit(groups)
        self._check_budget(_releases(charges), [release])
        self._write([*charges, entry | {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z")}])

    def mark_sent(self, run: str, step: Step) -> dict[str, Any] | None:
        """Call it before a reply leaves. Return the charge that was made for it, if that is new."""
        charges = self.charges()
        if not _ends_with(charges, {"run": run, "step": list(step), "sent": False}):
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

    def _write(self, charges: list[Charge]) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(self.folder / FILE_NAME, {"format_version": FORMAT_VERSION, "charges": charges})


def _releases(charges: list[Charge]) -> list[Release]:
    return [Release(**charge["release"]) for charge in charges]


def _ends_with(charges: list[Charge], fields: Charge) -> bool:
    return bool(charges) and charges[-1].items() >= fields.items()
