"""`scope-flwr deploy`: a federation of real machines."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.deployments import run_deployed, running_link
from scope_flwr.api.output import console, warn
from scope_flwr.api.progress import show_result
from scope_flwr.cli.common import SettingArguments
from scope_flwr.config import read_arguments, resolve
from scope_flwr.config.unread import unread_warnings
from scope_flwr.data.names import some
from scope_flwr.deploy import daemons
from scope_flwr.deploy.bundles import NODE_CONFIG, Bundle, write_bundles
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import cache_of
from scope_flwr.flower.processes import answers
from scope_flwr.runs.folder import RunFolder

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
    warn(unread_warnings(given, settings))
    output = RunFolder.of(settings)
    output.check_unused()
    run_deployed(folder, settings.replace(output_dir=str(output.path)), console(), resumed=False)
    show_result(output, output.result() or {}, console())


@app.command()
def stop(folder: Coordinator) -> None:
    """Stop the runs on the SuperLink, such as one whose `deploy run` was killed."""
    bundle = Bundle.open(folder, "coordinator")
    with daemons.connected(bundle, running_link(bundle)) as cli:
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
        if node and not answers("127.0.0.1", bundle.local_port):
            raise ScopeError("The SuperLink answers, but this site's SuperNode does not.")
    else:
        running_link(Bundle.open(folder, "coordinator"))
    console().print("The SuperLink answers.")
