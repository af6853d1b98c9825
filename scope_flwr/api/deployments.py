"""Train on a federation of real machines, from the coordinator's."""

import time
from pathlib import Path

from rich.console import Console

from scope_flwr.api.progress import watching
from scope_flwr.config import Settings, method_of
from scope_flwr.deploy import daemons
from scope_flwr.deploy.bundles import Bundle, remember_coordinator
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_method
from scope_flwr.federation.plan import check_backbone
from scope_flwr.flower.flower_run import App
from scope_flwr.flower.processes import answers
from scope_flwr.runs.folder import RunFolder, RunIsBusy
from scope_flwr.runs.resume import reopen

LINK_SILENCE_SECONDS = 30


def run_deployed(coordinator: Path, settings: Settings, out: Console, resumed: bool) -> None:
    bundle, folder = Bundle.open(coordinator, "coordinator"), RunFolder.of(settings)
    known = bundle.sites()
    if not settings.sites or set(settings.site_names) - set(known):
        raise ScopeError(f"sites= must be among those that have a key: {', '.join(known)}.")
    host = running_link(bundle)
    check_method(settings)
    if method_of(settings).pooled:
        raise ScopeError(f"method={settings.method} pools the images, so it is only simulated.")
    check_backbone(settings)
    if resumed:
        try:
            reopen(folder, settings)
        except RunIsBusy as error:
            raise ScopeError(f"{error} `scope-flwr deploy stop {bundle.path}` ends it.") from None
    else:
        folder.begin(settings)
    remember_coordinator(folder, bundle)
    heard = time.monotonic()

    def alive() -> bool:
        nonlocal heard
        if time.monotonic() - heard > 2 and answers(host, bundle.port, bundle.authority):
            heard = time.monotonic()
        return time.monotonic() - heard < LINK_SILENCE_SECONDS

    with daemons.connected(bundle, host) as cli, watching(folder, settings.comm, out) as watcher:

        def is_over() -> bool:
            over = folder.result() is not None or folder.error() is not None
            watcher.show_news()
            return over

        try:
            config = {"resume": str(folder.path), "launched_in": str(Path.cwd())}
            cli.run(App("scope_flwr.server_app:app", config), [], folder.log, is_over, alive)
        except (KeyboardInterrupt, SystemExit, ScopeError):
            if answers(host, bundle.port, bundle.authority):
                cli.stop()
            raise


def running_link(bundle: Bundle) -> str:
    if (host := daemons.local_host(bundle)) is None:
        raise ScopeError(
            f"No SuperLink of this federation answers at port {bundle.port}. "
            f"Start it with `scope-flwr deploy link {bundle.path}`."
        )
    return host
