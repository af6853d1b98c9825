"""Make a run folder ready to go on, with the few settings that may change."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from scope_flwr.config import Settings, resolve
from scope_flwr.config.arguments import read_file
from scope_flwr.config.extensions import code_named_by
from scope_flwr.config.registry import changeable_settings, our_settings
from scope_flwr.errors import ScopeError
from scope_flwr.files import read_mapping
from scope_flwr.migrations import settings_to_resume
from scope_flwr.store import evaluation_file
from scope_flwr.store.checkpoint import Checkpoint, Checkpoints
from scope_flwr.store.folder import RunFolder


def resumed_settings(folder: RunFolder, changes: Mapping[str, Any]) -> Settings:
    """A stored run's settings with `changes`, if it may go on with them. Nothing is written."""
    if not folder.settings.is_file():
        study = (folder.path / "summary.json").is_file()
        hint = " To resume a study, repeat its `scope-flwr benchmark` command." if study else ""
        raise ScopeError(f"{folder.path} is not a run folder: it has no settings.yaml.{hint}")
    if "output_dir" in changes:
        raise ScopeError("A run goes on in its own folder. To go on elsewhere, copy that first.")
    stored = _with_moved_code(_whole_settings(folder), changes)
    before, after = resolve(stored), resolve({**stored, **changes})
    free = [key for key in changeable_settings(before) if key != "output_dir"]
    for key, value in after.as_dict().items():
        if key not in free and value != before.as_dict().get(key):
            raise ScopeError(
                f"A run cannot go on with another {key}. It can train for more rounds, on another "
                f"machine, or with moved files. For a new run with its other settings, use "
                f"`scope-flwr run {folder.settings} {key}=...`."
            )
    _check_newcomers(folder, before, after)
    if after.comm < before.comm:
        raise ScopeError(f"comm can only be raised: this run has comm={before.comm}.")
    if after.dp_epsilon and after.comm > before.comm:
        raise ScopeError(
            f"This run's noise is set to spend dp_epsilon={after.dp_epsilon:g} in {before.comm} "
            f"rounds. To spend more, start a new run with init_from={folder.path}."
        )
    return after.replace(output_dir=str(folder.path))


def is_complete(folder: RunFolder, settings: Settings, with_model: bool = True) -> bool:
    """Whether resuming with `settings` would have nothing to do."""
    result = folder.result()
    if result is None or result.get("sites_without_model"):
        return False
    if lacking := {"selected_round", "validation", "rounds", "upload_values"} - result.keys():
        raise folder.damaged_result(f"it lacks {min(lacking)}")
    folder.check_history()
    stored = read_mapping(folder.settings)
    unchanged = (settings.comm, settings.sites) == (stored["comm"], stored["sites"])
    return unchanged and (not with_model or folder.has_whole_models())


def last_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """The run's checkpoint, or None if it was cut short before it had done anything.

    Raises:
        ScopeError: If the run got further than that, and its checkpoint or history is lost.
    """
    checkpoint = Checkpoints(folder.checkpoints).load()
    if checkpoint:
        folder.check_history(checkpoint.metrics_bytes)
        return checkpoint
    traces = [folder.result_file, folder.model, *folder.path.glob("sites/*/*")]
    traces += folder.checkpoints.glob("round-*")
    if any(path.exists() for path in traces) or any(e["event"] != "note" for e in folder.events()):
        raise ScopeError(
            f"The checkpoint in {folder.checkpoints} is gone, so the run cannot go on, and it is "
            "left as it is. Restore that folder, or repeat the run in a new one with "
            f"`scope-flwr run {folder.settings}`."
        )
    return None


def reopen(folder: RunFolder, settings: Settings) -> None:
    """Make the folder ready to go on with `settings`. A finished run's result moves to earlier/."""
    with folder.locked():
        last_checkpoint(folder)
        if result := folder.result():
            _keep_copy(folder, folder.path / "earlier" / f"comm-{result['rounds']}")
            folder.result_file.unlink()
            (folder.path / evaluation_file.FILE_NAME).unlink(missing_ok=True)  # of the old model
        folder.clear_error()
        folder.write_settings(settings)


def _whole_settings(folder: RunFolder) -> dict[str, Any]:
    """The stored settings. A damaged file is refused, or a lost key would get its default."""
    values, traits = read_file(folder.settings), folder.traits()
    stored = settings_to_resume(values, traits.reads if traits else None)
    missing = {*our_settings(), *(traits.reads if traits else ())} - stored.keys()
    if missing or not folder.settings.read_bytes().endswith(b"\n"):
        cause = f"it lacks {min(missing)}" if missing else "its last line is cut short"
        raise ScopeError(f"{folder.settings} is damaged: {cause}. Restore it to go on.")
    return stored


def _with_moved_code(stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` may say where a method's or a component's file is now. Its name stays the same."""

    def short(reference: Any) -> str:  # Both `rules:median` and `FOLDER/rules.py:median` give one.
        return Path(str(reference)).name.replace(".py:", ":")

    moved = {
        stored[key]: str(changes[key])
        for key in code_named_by(stored)
        if key in changes and short(changes[key]) == short(stored[key])
    }
    return stored | {key: moved.get(stored[key], stored[key]) for key in code_named_by(stored)}


def _check_newcomers(folder: RunFolder, before: Settings, after: Settings) -> None:
    if (before.sites, before.late_sites) == (after.sites, after.late_sites):
        return
    # One that was named but never joined may be dropped again.
    checkpoint = Checkpoints(folder.checkpoints).load()
    joined = set(checkpoint.federation["clients"] if checkpoint else before.site_names)
    was_late, is_late = (set((one.late_sites or "").split("+")) - {""} for one in (before, after))
    counted = not was_late <= set(before.site_names)  # a number, whose draw would change
    kept = before.sites and not counted and joined <= set(after.site_names)
    takes_them = "late_sites" in after.traits.reads
    if not (kept and takes_them and is_late == set(after.site_names) - (joined - was_late)):
        raise ScopeError(
            "A run's sites cannot change, except that new ones may join a deployment of a method "
            "that takes late_sites: add each name to both sites= and late_sites=."
        )


def _keep_copy(folder: RunFolder, target: Path) -> None:
    """A finished run that goes on keeps what it had reached."""
    target.mkdir(parents=True, exist_ok=True)
    evaluation = folder.path / evaluation_file.FILE_NAME
    for path in (folder.settings, folder.model, folder.held_out, folder.result_file, evaluation):
        if path.is_file() and (path != folder.model or folder.has_whole_model()):
            shutil.copyfile(path, target / path.name)
