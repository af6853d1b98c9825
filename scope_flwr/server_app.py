"""Flower's ServerApp."""

import sys
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # Imported here, so that Ray starts while torch loads.
    from scope_flwr.config import resolve
    from scope_flwr.deploy.server import deploy
    from scope_flwr.federation.plan import catalog_of
    from scope_flwr.federation.simulation import fit_to_nodes, simulate
    from scope_flwr.federation.virtual_link import VirtualNodes
    from scope_flwr.runs.folder import RunFolder
    from scope_flwr.runs.resume import is_complete, reopen, resumed_settings

    given = {key: value for key, value in context.run_config.items() if value != ""}
    if launched_in := given.pop("launched_in", None):  # where a user's own rule may be
        sys.path.append(str(launched_in))
    if resumed := given.pop("resume", None):
        folder = RunFolder(Path(str(resumed)).absolute())
        settings = resumed_settings(folder, given)
        if is_complete(folder, settings):
            print(f"The run in {folder.path} is finished. Raise comm to train on.")
            return
        reopen(folder, settings)
    else:
        settings = resolve(given)
    if settings.sites:
        deploy(settings, grid, begun=bool(resumed))
    else:
        catalog, nodes = catalog_of(settings), VirtualNodes.of(grid)
        settings = fit_to_nodes(settings, catalog, len(nodes.ids))
        simulate(settings, nodes, catalog, begun=bool(resumed))
