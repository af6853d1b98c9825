"""The launcher's ServerApp. It does runs in turn, so that they share Ray and its backbones."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    from scope_flwr.config import stored_settings
    from scope_flwr.federation.plan import catalog_of
    from scope_flwr.federation.simulation import simulate
    from scope_flwr.federation.virtual_link import VirtualNodes
    from scope_flwr.runs.folder import RunFolder, RunIsBusy

    runs = json.loads(Path(str(context.run_config["runs"])).read_bytes())
    nodes, catalog = VirtualNodes.of(grid), None
    for settings in (stored_settings(values, None) for values in runs):
        folder = RunFolder.of(settings)
        try:
            catalog = catalog or catalog_of(settings)
            simulate(settings, nodes, catalog, begun=folder.settings.exists())
        except Exception as error:
            if folder.error() is None and not isinstance(error, RunIsBusy):
                folder.fail(error)
            raise  # a worker may be dead or still busy, so the rest gets a new federation
