"""`scope-flwr deploy`: a federation of real machines."""

import email.utils
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from scope_flwr import wire
from scope_flwr.api.deployments import evaluate_deployed, run_deployed
from scope_flwr.api.output import console, warn
from scope_flwr.api.progress import show_result
from scope_flwr.api.terminal_table import print_table
from scope_flwr.cli import membership
from scope_flwr.cli.common import Positive, Sensitivity, SettingArguments
from scope_flwr.cli.membership import Coordinator
from scope_flwr.config import read_arguments, resolve
from scope_flwr.config.unread import unread_warnings
from scope_flwr.data.names import some
from scope_flwr.deploy import daemons, policy
from scope_flwr.deploy.audit_summary import what_left
from scope_flwr.deploy.bundles import NODE_CONFIG, NODE_KEY, Bundle
from scope_flwr.deploy.logs import AUDIT_NAME, read_audit
from scope_flwr.deploy.membership import expiry_warnings, fingerprints
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.deploy.status import ask_statuses
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import cache_of
from scope_flwr.flower.processes import health
from scope_flwr.privacy.ledger import Ledger
from scope_flwr.store.folder import RunFolder

app = typer.Typer(no_args_is_help=True, help="Run a federation of real machines.")
for command in (
    membership.init,
    membership.key,
    membership.add_site,
    membership.remove_site,
    membership.renew,
):
    app.command()(command)

Site = Annotated[Path, typer.Argument(help="This site's folder.")]
State = Annotated[Path | None, typer.Option(help="The state folder, in place of node.toml's.")]


@app.command()
def link(
    folder: Coordinator,
    state: Annotated[Path | None, typer.Option(help="The folder for its log.")] = None,
    bind: Annotated[str | None, typer.Option(help="The address to listen at.")] = None,
) -> None:
    """Start the coordinator's SuperLink. Its public port serves the sites' nodes only."""
    bundle = Bundle.open(folder, "coordinator")
    warn(expiry_warnings(bundle))
    daemons.serve_link(bundle, (state or bundle.path / "state").absolute(), bind)


@app.command()
def node(
    folder: Site,
    data: Annotated[Path | None, typer.Option(help="The images, in place of node.toml's.")] = None,
    state: State = None,
) -> None:
    """Check this site's data, and start its node."""
    from scope_flwr.deploy.site_data import catalog_for_some_task, site_catalog

    bundle = Bundle.open(folder, "site")
    config = _node_config(bundle, data=data, state=state)
    config.check_names()
    bundle.check_own_key(config.name)
    if (key := bundle.path / NODE_KEY).stat().st_mode & 0o077:
        warn([f"Other users may be able to read {key}, and so pose as this site. Use chmod 600."])
    Path(config.state).mkdir(mode=0o700, parents=True, exist_ok=True)
    cache = cache_of(resolve({"cache_dir": f"{config.state}/cache"}))
    try:
        catalog = catalog_for_some_task(config, cache)
    except ScopeError as error:
        catalog = site_catalog(config, cache, config.form, labelled=False)
        warn([f"{error}\nAs they are, these images can serve only as unlabelled ones."])
    warn([*(problem.message for problem in catalog.problems), *expiry_warnings(bundle)])
    out = console()
    out.print(f"Site {config.name}: {len(catalog.samples):,} images; state in {config.state}")
    out.print(*catalog.notes, sep="\n")
    if catalog.classes:
        out.print(f"The server may be told these class names: {some(catalog.classes, 30)}")
    out.print("\n  ".join(["Its policy:", *policy.in_words(config)]))
    out.print(
        "\n  ".join(["The sites' keys, as it knows them:", *fingerprints(bundle.node_keys())])
    )
    daemons.serve_node(bundle, config)


@app.command()
def run(folder: Coordinator, arguments: SettingArguments = None) -> None:
    """Train on the sites. Run it on the coordinator's machine, while `link` is running."""
    bundle = Bundle.open(folder, "coordinator")
    given = read_arguments(arguments or [])
    settings = resolve(given | {"sites": given.get("sites") or "+".join(bundle.sites())})
    warn([*unread_warnings(given, settings), *expiry_warnings(bundle)])
    output = RunFolder.of(settings)
    output.check_unused()
    run_deployed(folder, settings.replace(output_dir=str(output.path)), console(), resumed=False)
    show_result(output, output.result() or {}, console())


@app.command()
def evaluate(
    folder: Coordinator,
    run_folder: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    sites: Annotated[str | None, typer.Option(help="Only these, as in a+b.")] = None,
    sensitivity: Sensitivity = None,
    positive: Positive = None,
) -> None:
    """Score a run's model at every site, a new one too. Their counts come as a secure sum."""
    from scope_flwr.api.evaluations import show_evaluation
    from scope_flwr.report import write_report

    finished = RunFolder(run_folder.expanduser().absolute())
    evaluation = evaluate_deployed(
        folder, finished, sites.split("+") if sites else [], sensitivity, positive
    )
    warn(evaluation.warnings)
    show_evaluation(evaluation, out := console())
    out.print(f"Wrote {write_report(finished.path)[0]} and evaluation.json")


@app.command()
def status(folder: Coordinator) -> None:
    """Show each site: whether it is connected, its stage, its progress and the time left."""
    bundle = Bundle.open(folder, "coordinator")
    warn(expiry_warnings(bundle))
    statuses = ask_statuses(daemons.operator_port(bundle))
    rows = [[site, *site_status.cells()] for site, site_status in statuses.items()]
    print_table(console(), ["Site", "Connection", "Stage", "Progress", "Time"], rows, words=[1, 2])


@app.command()
def stop(folder: Coordinator) -> None:
    """Stop the runs on the SuperLink, such as one whose `deploy run` was killed."""
    with daemons.connected(daemons.operator_port(Bundle.open(folder, "coordinator"))) as cli:
        console().print(f"Runs stopped: {cli.stop_all()}. Each can be resumed.")


@app.command()
def audit(folder: Site, state: State = None) -> None:
    """Sum up, run by run, what has left this site, and the privacy that it has spent."""
    config = _node_config(Bundle.open(folder, "site"), state=state)
    ledger, runs = Ledger(Path(config.state), delta=config.privacy_delta), defaultdict(list)
    for number, entry in enumerate(read_audit(Path(config.state)), start=1):
        if entry is None:
            warn([f"Line {number} of {AUDIT_NAME} cannot be read."])
        else:
            runs[entry.get("run", "")].append(entry)
    rows = []
    for name, entries in runs.items():
        arrays = [pair for entry in entries for pair in entry.get("arrays", {}).items()]
        masked = sum(record["bytes"] for key, record in arrays if key.startswith("masked/"))
        sizes = (sum(record["bytes"] for _, record in arrays) - masked, masked)
        refusals, spent = sum("refusal" in entry for entry in entries), ledger.spent(name)
        began, method = entries[0]["time"][:16].replace("T", " "), entries[0].get("method", "")
        counts = [str(len(entries) - refusals), str(refusals), *(f"{n / 1e6:.1f}" for n in sizes)]
        rows.append([began, name[:8], method, *counts, f"{spent:.2f}" if spent else "none"])
    head = ["Began", "Run", "Method", "Replies", "Refusals", "MB in clear", "MB masked", "ε"]
    print_table(out := console(), head, rows, words=[1, 2])
    plain = 0
    for name, entries in runs.items():
        out.print("\n  ".join([f"Run {name[:8] or 'unknown'}:", *what_left(entries)]))
        scored = any(
            record.get("arrays") and record["exchange"] == wire.EVALUATE for record in entries
        )
        plain += scored or (
            any(record.get("arrays") for record in entries) and not ledger.spent(name)
        )
    if spent := ledger.spent():
        out.print(f"Its private runs together spent ε = {spent:.2f} at δ = {ledger.delta:g}.")
    if plain:
        out.print(
            f"In {plain} of its runs, something left without differential privacy. No ε bounds "
            "what that shows."
        )


@app.command()
def ping(
    folder: Annotated[Path, typer.Argument(help="The coordinator's or a site's folder.")],
    node: Annotated[bool, typer.Option("--node", help="Check this site's node too.")] = False,
) -> None:
    """Check that the SuperLink answers, with the right certificate."""
    from scope_flwr.flower.private.node_auth import MOST_AHEAD, MOST_BEHIND

    is_site = node or (folder / NODE_CONFIG).exists()
    bundle = Bundle.open(folder, "site" if is_site else "coordinator")
    warn(expiry_warnings(bundle))
    headers = (
        health(bundle.host, bundle.port, bundle.authority)
        if is_site
        else daemons.link_health(bundle)
    )
    if headers is None:
        where = f"{bundle.host}, port {bundle.port}"
        raise ScopeError(f"No SuperLink with this federation's certificate answers at {where}.")
    # The header is in whole seconds, and up to two old.
    ahead = time.time() - email.utils.parsedate_to_datetime(headers["date"]).timestamp() - 1
    if is_site and not -MOST_BEHIND < ahead < MOST_AHEAD:
        how = f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'}"
        raise ScopeError(
            f"This machine's clock is about {how} the coordinator's, which refuses it."
        )
    if node and not daemons.node_is_running(bundle):
        raise ScopeError("The SuperLink answers, but this site's node is not running.")
    console().print("The SuperLink answers.")


def _node_config(bundle: Bundle, **places: Path | None) -> NodeConfig:
    given = {key: str(path.absolute()) for key, path in places.items() if path}
    return NodeConfig.read(bundle.path / NODE_CONFIG, given)
