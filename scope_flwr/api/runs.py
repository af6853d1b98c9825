"""Start a run, or go on with one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console

from scope_flwr.api.output import console, warn
from scope_flwr.api.progress import show_result
from scope_flwr.config import Settings, resolve
from scope_flwr.config.arguments import chooses, with_files
from scope_flwr.config.unread import unread_warnings
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike
from scope_flwr.simulation.runner import Runner
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import is_complete, resumed_settings
from scope_flwr.tracking.callbacks import Callback, Callbacks
from scope_flwr.tracking.tracker import RunTracker


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    folder: Path
    result: dict[str, Any] = field(repr=False)  # the content of result.json

    def __fspath__(self) -> str:
        return str(self.folder)


def run(
    *files: PathLike, quiet: bool = False, callbacks: Sequence[Callback | str] = (), **settings: Any
) -> Run:
    """Simulate one federation on Flower and Ray, and score it.

    `settings` are those of docs/settings.md, and win over any YAML `files`. `quiet` hides the
    progress, but no warning. With `choose_by`, it first chooses among the settings that are lists.
    Each of `callbacks` is called with every event of the run, as docs/tracking.md describes.
    """
    return start_run(with_files(files, settings), console(quiet=quiet), Callbacks(callbacks))


def resume(
    run_folder: PathLike,
    *files: PathLike,
    coordinator: PathLike | None = None,
    quiet: bool = False,
    callbacks: Sequence[Callback | str] = (),
    **changes: Any,
) -> Run:
    """Go on with a run from its last checkpoint. `comm=N` trains a finished run further.

    `coordinator` is a deployment's coordinator folder, if that has moved. `quiet` and `callbacks`
    are as for `run`.
    """
    given, out = with_files(files, changes), console(quiet=quiet)
    return resume_run(run_folder, given, coordinator, out, Callbacks(callbacks))


def start_run(given: Mapping[str, Any], out: Console, callbacks: Callbacks) -> Run:
    """Do what `run` and `scope-flwr run` share, for the settings that the user has `given`."""
    if chooses(given):
        from scope_flwr.api.choices import choose_for_a_run

        settings = choose_for_a_run(given, out)
    else:
        settings = resolve(given)
        warn(unread_warnings(given, settings))
    if settings.sites:
        raise ScopeError("sites= names a real federation. Start it with `scope-flwr deploy run`.")
    folder = RunFolder.of(settings)
    folder.check_unused()
    settings = settings.replace(output_dir=str(folder.path))
    with RunTracker(callbacks, settings) as tracker:
        _simulate(settings, out, tracker.poll, resumed=False)
    return _finished(folder, out)


def resume_run(
    run_folder: PathLike,
    changes: Mapping[str, Any],
    coordinator: PathLike | None,
    out: Console,
    callbacks: Callbacks,
) -> Run:
    """Do what `resume` and `scope-flwr resume` share."""
    folder = RunFolder(Path(run_folder).expanduser().absolute())
    settings = resumed_settings(folder, changes)
    if is_complete(folder, settings, with_model=False) and not folder.has_whole_model():
        from scope_flwr.federation.coordinator import rebuild_model

        if rebuild_model(folder, settings):
            out.print("The model was missing or damaged, and has been rebuilt from the checkpoint.")
    with RunTracker(callbacks, settings) as tracker:
        if is_complete(folder, settings):
            out.print("This run is finished. Raise comm to train on.")
        elif settings.sites:
            from scope_flwr.api.deployments import run_deployed
            from scope_flwr.deploy.bundles import coordinator_of

            bundle = Path(coordinator or coordinator_of(folder))
            run_deployed(bundle, settings, out, resumed=True, on_poll=tracker.poll)
        else:
            _simulate(settings, out, tracker.poll, resumed=True)
    return _finished(folder, out)


def _finished(folder: RunFolder, out: Console) -> Run:
    result = folder.result()
    assert result is not None
    show_result(folder, result, out)
    return Run(folder.path, result)


def _simulate(settings: Settings, out: Console, on_poll: Callable[[], None], resumed: bool) -> None:
    out.print(f"Checking the data ({settings.dataset}) and the network ({settings.network_name})")
    with Runner([settings]) as runner:
        from scope_flwr.api.launching import launch  # The runner is importing too by now.

        launch(settings, runner, out, on_poll, resumed)
