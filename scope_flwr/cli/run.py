"""`scope-flwr run` and `scope-flwr resume`: check, size and launch one run."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.algorithms.custom_rule import is_custom, load_rule
from scope_flwr.cli.common import SettingArguments, console, warn, warn_unread
from scope_flwr.cli.deploy import run_deployed
from scope_flwr.cli.progress import show_result, watching
from scope_flwr.config import Settings, read_arguments, resolve
from scope_flwr.deploy.bundles import coordinator_of
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import catalog_of, check_backbone, make_plan
from scope_flwr.launch.resources import find_machines, share
from scope_flwr.launch.simulations import Simulations
from scope_flwr.launch.superlink import superlink
from scope_flwr.runs.checkpoint import Checkpoints
from scope_flwr.runs.folder import RunFolder
from scope_flwr.runs.resume import is_complete, reopen, resumed_settings


def run(arguments: SettingArguments = None) -> None:
    """Simulate one federation on Flower and Ray, and score it."""
    settings = resolve(given := read_arguments(arguments or []))
    warn_unread(given, settings)
    if settings.sites:
        raise ScopeError("sites= names a real federation. Start it with `scope-flwr deploy run`.")
    folder = RunFolder.of(settings)
    folder.check_unused()
    _simulate(dataclasses.replace(settings, output_dir=str(folder.path)), resumed=False)


def resume(
    run_folder: Annotated[Path, typer.Argument(help="The folder of a run.")],
    arguments: SettingArguments = None,
    coordinator: Annotated[
        Path | None, typer.Option(help="A deployment's coordinator folder, if it has moved.")
    ] = None,
) -> None:
    """Go on with a run from its last checkpoint. comm=N trains a finished run further."""
    folder = RunFolder(run_folder.absolute())
    settings = resumed_settings(folder, read_arguments(arguments or []))
    if (result := folder.result()) and is_complete(folder, settings):
        console().print("This run is finished. Raise comm to train on.")
        show_result(folder, result)
    elif settings.sites:
        run_deployed(coordinator or coordinator_of(folder), settings, resumed=True)
    else:
        _simulate(settings, resumed=True)


def _simulate(settings: Settings, resumed: bool) -> None:
    folder, out = RunFolder.of(settings), console()
    if is_custom(settings.agg_strategy):
        load_rule(settings.agg_strategy)
    out.print(f"Checking the data ({settings.dataset}) and the network ({settings.network_name})")
    catalog = catalog_of(settings)
    with superlink([settings]) as link:  # it starts up while the rest is checked
        fingerprint = check_backbone(settings)
        with make_plan(settings, catalog) as plan:
            warn(plan.warnings)
            clients = plan.split.clients
            shares = share(settings, len(clients), find_machines())
            images = sum(len(client.train) for client in clients)
            out.print(f"{len(clients)} clients with {images:,} images; {shares.describe()}")
            if resumed:
                with folder.locked():
                    if checkpoint := Checkpoints(folder.checkpoints).load():
                        checkpoint.check(fingerprint, plan.dataset.fingerprint)
                reopen(folder, settings)
            else:
                folder.begin(settings)
            with watching(folder, settings.comm) as watcher:
                simulations = Simulations([settings], len(clients), shares, folder.log)
                simulations.on_poll = watcher.show_news
                simulations.on_restart = watcher.console.print
                simulations.run(link)
