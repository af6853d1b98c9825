"""Make a run folder ready to go on, with the few settings that may change."""

import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.config import Settings, read_arguments, resolve, unread_settings
from scope_flwr.config.schema import MAY_CHANGE
from scope_flwr.errors import ScopeError
from scope_flwr.runs.checkpoint import Checkpoints
from scope_flwr.runs.folder import RunFolder


def resumed_settings(folder: RunFolder, changes: Mapping[str, Any]) -> Settings:
    """The run's own settings with `changes`. Nothing is written."""
    if not folder.settings.is_file():
        study = (folder.path / "summary.json").is_file()
        hint = " To resume a study, repeat its `scope-flwr benchmark` command." if study else ""
        raise ScopeError(f"{folder.path} is not a run folder: it has no settings.yaml.{hint}")
    if "output_dir" in changes:
        raise ScopeError("A run goes on in its own folder. To go on elsewhere, copy that first.")
    stored = read_arguments([str(folder.settings)])
    before, after = resolve(stored), resolve({**stored, **changes})
    for key, value in after.as_dict().items():
        if key not in MAY_CHANGE and value != getattr(before, key):
            free = ", ".join(own for own in MAY_CHANGE if own != "output_dir")
            raise ScopeError(f"A run cannot go on with another {key}. These may change: {free}.")
    _check_newcomers(folder, before, after)
    if after.comm < before.comm:
        raise ScopeError(f"comm can only be raised: this run has comm={before.comm}.")
    return dataclasses.replace(after, output_dir=str(folder.path))


def is_complete(folder: RunFolder, settings: Settings) -> bool:
    """Whether resuming with `settings` would have nothing to do."""
    result = folder.result()
    if result is None or result.get("sites_without_model"):
        return False
    stored = resumed_settings(folder, {})
    return (settings.comm, settings.sites) == (stored.comm, stored.sites)


def reopen(folder: RunFolder, settings: Settings) -> None:
    with folder.locked():
        if result := folder.result():
            _keep_copy(folder, folder.path / "earlier" / f"comm-{result['rounds']}")
            folder.result_file.unlink()
        folder.clear_error()
        folder.write_settings(settings)


def _check_newcomers(folder: RunFolder, before: Settings, after: Settings) -> None:
    if (before.sites, before.late_sites) == (after.sites, after.late_sites):
        return
    # One that was named but never joined may be dropped again.
    checkpoint = Checkpoints(folder.checkpoints).load()
    joined = set(checkpoint.facts["clients"] if checkpoint else before.site_names)
    was_late, is_late = (set((own.late_sites or "").split("+")) - {""} for own in (before, after))
    counted = not was_late <= set(before.site_names)  # a number, whose draw would change
    kept = before.sites and not counted and joined <= set(after.site_names)
    takes_them = not unread_settings({"late_sites": None}, after)
    if not (kept and takes_them and is_late == set(after.site_names) - (joined - was_late)):
        raise ScopeError(
            "A run's sites cannot change, except that new ones may join a deployment of a method "
            "that takes late_sites: add each name to both sites= and late_sites=."
        )


def _keep_copy(folder: RunFolder, target: Path) -> None:
    """A finished run that goes on keeps what it had reached."""
    target.mkdir(parents=True, exist_ok=True)
    for path in (folder.settings, folder.model, folder.held_out, folder.result_file):
        if path.is_file():
            shutil.copyfile(path, target / path.name)
