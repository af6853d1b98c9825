"""The launcher's side of one simulated run."""

from collections.abc import Callable

from rich.console import Console

from scope_flwr.api.output import warn
from scope_flwr.api.progress import watching
from scope_flwr.config import VIT, Settings
from scope_flwr.federation.methods import check_method, check_start
from scope_flwr.federation.plan import catalog_of, check_backbone, count_clients, make_plan
from scope_flwr.models.weight_files import find_weights
from scope_flwr.simulation.resources import find_machines, require_ray, share
from scope_flwr.simulation.runner import Runner
from scope_flwr.simulation.simulations import Simulations
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.resume import last_checkpoint, reopen


def launch(
    settings: Settings, runner: Runner, out: Console, on_poll: Callable[[], None], resumed: bool
) -> None:
    """Check the run, and show its progress while `runner` does it. `on_poll` is called often."""
    folder = RunFolder.of(settings)
    catalog = catalog_of(settings)
    require_ray()
    if settings.network == VIT and not settings.backbone:
        find_weights(settings.model)
    nodes = max(count_clients(settings, catalog), 1)
    shares = share(settings, nodes, find_machines(settings.device))
    runner.start_workers(shares)
    with make_plan(settings, catalog) as plan:
        if (fingerprint := runner.fingerprint()) is None:
            check_method(settings)
            fingerprint = check_backbone(settings)
        if not resumed:
            check_start(settings, fingerprint)
        out.print(*plan.notes, sep="\n")
        warn(plan.warnings)
        clients = plan.split.clients
        images = sum(len(client.train) for client in clients)
        out.print(f"{len(clients)} clients with {images:,} images; {shares.describe()}")
        if resumed:
            with folder.locked():
                if checkpoint := last_checkpoint(folder):
                    checkpoint.check(fingerprint, plan.dataset.fingerprint)
            reopen(folder, settings)
        else:
            folder.begin(settings)
        with watching(folder, settings.comm, out) as watcher:

            def poll(_: RunFolder) -> None:
                watcher.show_news()
                on_poll()

            simulations = Simulations([settings], shares, folder.log)
            simulations.on_poll = poll
            simulations.on_restart = watcher.console.print
            simulations.run(runner)
