"""Train on a federation of real machines, from the coordinator's."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from scope_flwr.api.progress import watching
from scope_flwr.config import Settings, method_of
from scope_flwr.deploy import daemons
from scope_flwr.deploy.bundles import Bundle, remember_coordinator
from scope_flwr.deploy.status import ask_statuses, in_a_line
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_method, check_start
from scope_flwr.federation.plan import check_backbone
from scope_flwr.files import read_mapping
from scope_flwr.flower.flower_run import App, FlowerCli
from scope_flwr.flower.processes import health
from scope_flwr.store import evaluation_file
from scope_flwr.store.evaluation_file import Evaluation
from scope_flwr.store.folder import RunFolder, RunIsBusy
from scope_flwr.store.resume import reopen

LINK_SILENCE_SECONDS = 30
QUIET_SECONDS = 20  # after which it says what the sites are doing


def run_deployed(
    coordinator: Path,
    settings: Settings,
    out: Console,
    resumed: bool,
    on_poll: Callable[[], None] = lambda: None,
) -> None:
    """Submit a run to the coordinator's SuperLink, and show its progress until it ends.

    Args:
        coordinator: The coordinator's folder, as `deploy init` wrote it.
        settings: The run's settings, which name its sites and its folder.
        out: Where the progress is shown.
        resumed: Whether the run has begun before, and goes on from its checkpoint.
        on_poll: Called several times a second, for example to pass new events on.
    """
    bundle, folder = Bundle.open(coordinator, "coordinator"), RunFolder.of(settings)
    known = bundle.sites()
    if not settings.sites or set(settings.site_names) - set(known):
        raise ScopeError(f"sites= must be among those that have a key: {', '.join(known)}.")
    port = daemons.operator_port(bundle)
    check_method(settings)
    if method_of(settings).pooled:
        raise ScopeError(f"method={settings.method} pools the images, so it is only simulated.")
    fingerprint = check_backbone(settings)
    if resumed:
        try:
            reopen(folder, settings)
        except RunIsBusy as error:
            raise ScopeError(f"{error} `scope-flwr deploy stop {bundle.path}` ends it.") from None
    else:
        check_start(settings, fingerprint)
        folder.begin(settings)
    remember_coordinator(folder, bundle)
    with daemons.connected(port) as cli, watching(folder, settings.comm, out) as watcher:
        link = _LinkWatch(port, settings.site_names)

        def is_over() -> bool:
            over = folder.result() is not None or folder.error() is not None
            watcher.show_news()
            on_poll()
            if time.monotonic() - watcher.last_shown > QUIET_SECONDS:
                watcher.show(link.sites())
            return over

        config = {"resume": str(folder.path)}
        with _stopping(cli, port):
            cli.run(App("scope_flwr.server_app:app", config), folder.log, is_over, link.is_alive)


def evaluate_deployed(
    coordinator: Path,
    folder: RunFolder,
    sites: list[str],
    sensitivity: float | None,
    positive: str | None,
) -> Evaluation:
    """Score a finished run's model at `sites`, or at all sites if that is empty.

    `sensitivity` and `positive` set a threshold for two classes. The outcome is also written to the
    run's evaluation.json, and an earlier one moves to earlier/.
    """
    from scope_flwr.deploy.evaluation import SiteEvaluation

    bundle = Bundle.open(coordinator, "coordinator")
    if set(sites) - set(known := bundle.sites()):
        raise ScopeError(f"--sites must be among those that have a key: {', '.join(known)}.")
    SiteEvaluation(folder, sites := sites or known, sensitivity, positive)
    port = daemons.operator_port(bundle)
    with (
        folder.locked(),
        tempfile.TemporaryDirectory(prefix=".", dir=folder.path) as scratch,
        daemons.connected(port) as cli,
    ):
        outcome = Path(scratch, evaluation_file.FILE_NAME)
        order = json.dumps([str(folder.path), str(outcome), sites, sensitivity, positive])
        app = App("scope_flwr.server_app:evaluation_app", {"order": order})
        with _stopping(cli, port):
            cli.run(app, folder.log, outcome.exists, _LinkWatch(port, sites).is_alive)
        if cause := read_mapping(outcome).get("error"):
            raise ScopeError(cause)
        if (target := folder.path / evaluation_file.FILE_NAME).exists():
            (earlier := folder.path / "earlier").mkdir(exist_ok=True)
            stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(target.stat().st_mtime))
            target.replace(earlier / f"evaluation-{stamp}.json")
        return Evaluation.read(outcome.replace(target))


@contextmanager
def _stopping(cli: FlowerCli, port: int) -> Iterator[None]:
    """The SuperLink goes on after this command, and must not go on with its run."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, ScopeError):
        if health("127.0.0.1", port) is not None:
            cli.stop()
        raise


class _LinkWatch:
    def __init__(self, port: int, sites: list[str]) -> None:
        self._port, self._sites, self._heard = port, sites, time.monotonic()

    def is_alive(self) -> bool:
        if time.monotonic() - self._heard > 2 and health("127.0.0.1", self._port) is not None:
            self._heard = time.monotonic()
        return time.monotonic() - self._heard < LINK_SILENCE_SECONDS

    def sites(self) -> str:
        try:
            statuses = ask_statuses(self._port)
        except ScopeError:
            return "the SuperLink does not answer"
        return in_a_line({site: status for site, status in statuses.items() if site in self._sites})
