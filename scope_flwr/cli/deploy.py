"""`scope-flwr deploy`: a federation of real machines."""

import dataclasses
import time
from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.algorithms.custom_rule import is_custom, load_rule
from scope_flwr.cli.common import SettingArguments, console, warn, warn_unread
from scope_flwr.cli.progress import watching
from scope_flwr.config import Settings, method_of, read_arguments, resolve
from scope_flwr.data.names import some
from scope_flwr.deploy import daemons
from scope_flwr.deploy.bundles import NODE_CONFIG, Bundle, remember_coordinator, write_bundles
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import cache_of, check_backbone
from scope_flwr.launch.flower_run import App
from scope_flwr.launch.processes import answers
from scope_flwr.runs.folder import RunFolder, RunIsBusy
from scope_flwr.runs.resume import reopen

LINK_SILENCE_SECONDS = 30

app = typer.Typer(no_args_is_help=True, help="Run a federation of real machines.")

Coordinator = Annotated[Path, typer.Argument(help="The coordinator's folder.")]


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="The new folder to write.")],
    sites: Annotated[str, typer.Option(help="The sites' names, as in a,b,c.")],
    host: Annotated[str, typer.Option(help="The name at which sites reach the coordinator.")],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The coordinator's port.")] = 8000,
) -> None:
    """Write the certificates, a bundle for each site, and the commands to run."""
    commands = write_bundles(folder, [name.strip() for name in sites.split(",")], host, port)
    console().print(f"Wrote {folder}.\n\n{commands}")


@app.command()
def link(
    folder: Coordinator,
    state: Annotated[Path | None, typer.Option(help="For Flower's database.")] = None,
    bind: Annotated[str | None, typer.Option(help="The address to listen at.")] = None,
) -> None:
    """Start the coordinator's SuperLink, and register the sites' keys."""
    bundle = Bundle.open(folder, "coordinator")
    daemons.serve_link(bundle, (state or bundle.path / "state").absolute(), bind)


@app.command()
def node(
    folder: Annotated[Path, typer.Argument(help="This site's folder.")],
    data: Annotated[Path | None, typer.Option(help="The images, in place of node.toml's.")] = None,
    state: Annotated[Path | None, typer.Option(help="The state folder, likewise.")] = None,
) -> None:
    """Check this site's data, and start its SuperNode."""
    from scope_flwr.deploy.site_data import site_catalog

    bundle = Bundle.open(folder, "site")
    given = {key: str(at.absolute()) for key, at in {"data": data, "state": state}.items() if at}
    config = NodeConfig.read(bundle.path / NODE_CONFIG, given)
    if config.model and not Path(config.model).exists():
        raise ScopeError(f"The node config's model, {config.model}, does not exist.")
    Path(config.state).mkdir(mode=0o700, parents=True, exist_ok=True)
    cache = cache_of(resolve({"cache_dir": f"{config.state}/cache"}))
    try:
        catalog = site_catalog(config, cache)
    except ScopeError as error:
        catalog = site_catalog(config, cache, labelled=False)
        warn([f"{error}\nAs they are, these images can serve only as unlabelled ones."])
    warn([problem.message for problem in catalog.problems])
    out = console()
    out.print(f"Site {config.name}: {len(catalog.samples):,} images; state in {config.state}")
    if catalog.classes:
        out.print(f"The server will be told these class names: {some(catalog.classes, 30)}")
    daemons.serve_node(bundle, config)


@app.command()
def run(folder: Coordinator, arguments: SettingArguments = None) -> None:
    """Train on the sites. Run it on the coordinator's machine, while `link` is running."""
    bundle = Bundle.open(folder, "coordinator")
    given = read_arguments(arguments or [])
    settings = resolve(given | {"sites": given.get("sites") or "+".join(bundle.sites())})
    warn_unread(given, settings)
    output = RunFolder.of(settings)
    output.check_unused()
    run_deployed(folder, dataclasses.replace(settings, output_dir=str(output.path)), resumed=False)


@app.command()
def stop(folder: Coordinator) -> None:
    """Stop the runs on the SuperLink, such as one whose `deploy run` was killed."""
    bundle = Bundle.open(folder, "coordinator")
    with daemons.connected(bundle, _running_link(bundle)) as cli:
        console().print(f"Runs stopped: {cli.stop_all()}. Each can be resumed.")


@app.command()
def ping(
    folder: Annotated[Path, typer.Argument(help="The coordinator's or a site's folder.")],
    node: Annotated[bool, typer.Option("--node", help="Check this site's SuperNode too.")] = False,
) -> None:
    """Check that the SuperLink answers, with the right certificate."""
    if node or (folder / NODE_CONFIG).exists():
        bundle = Bundle.open(folder, "site")
        if not answers(bundle.host, bundle.port, bundle.authority):
            where = f"{bundle.host}, port {bundle.port}"
            raise ScopeError(f"No SuperLink with this federation's certificate answers at {where}.")
        if node and not answers("127.0.0.1", bundle.facts["local_port"]):
            raise ScopeError("The SuperLink answers, but this site's SuperNode does not.")
    else:
        _running_link(Bundle.open(folder, "coordinator"))
    console().print("The SuperLink answers.")


def run_deployed(coordinator: Path, settings: Settings, resumed: bool) -> None:
    bundle, folder = Bundle.open(coordinator, "coordinator"), RunFolder.of(settings)
    known = bundle.sites()
    if not settings.sites or set(settings.site_names) - set(known):
        raise ScopeError(f"sites= must be among those that have a key: {', '.join(known)}.")
    host = _running_link(bundle)
    if is_custom(settings.agg_strategy):
        load_rule(settings.agg_strategy)
    if method_of(settings).get("pooled"):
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

    with daemons.connected(bundle, host) as cli, watching(folder, settings.comm) as watcher:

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


def _running_link(bundle: Bundle) -> str:
    if (host := daemons.local_host(bundle)) is None:
        raise ScopeError(
            f"No SuperLink of this federation answers at port {bundle.port}. "
            f"Start it with `scope-flwr deploy link {bundle.path}`."
        )
    return host
