"""The ServerApps that Flower loads: one trains, and one evaluates at a deployment's sites."""

import json
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from scope_flwr.wrapping import say

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Do the run that the run config describes, or resume the one in its `resume` folder."""
    # Imported here, so that Ray starts while torch loads.
    from scope_flwr.config import resolve
    from scope_flwr.deploy.server import deploy
    from scope_flwr.simulation.run import simulate
    from scope_flwr.simulation.virtual_link import VirtualNodes
    from scope_flwr.store.folder import RunFolder
    from scope_flwr.store.resume import is_complete, reopen, resumed_settings

    given = {key: value for key, value in context.run_config.items() if value != ""}
    if resumed := given.pop("resume", None):
        folder = RunFolder(Path(str(resumed)).absolute())
        settings = resumed_settings(folder, given)
        if is_complete(folder, settings):
            say(f"The run in {folder.path} is finished. Raise comm to train on.", folder.path)
            return
        reopen(folder, settings)
    else:
        settings = resolve(given)
    if settings.sites:
        deploy(settings, grid, begun=bool(resumed))
    else:
        simulate(settings, VirtualNodes.of(grid), begun=bool(resumed))


evaluation_app = ServerApp()


@evaluation_app.main()
def evaluate(grid: Grid, context: Context) -> None:
    """Write the evaluation, or why there is none, to the file that `deploy evaluate` waits for."""
    from scope_flwr.deploy.evaluation import SiteEvaluation
    from scope_flwr.errors import ScopeError
    from scope_flwr.files import write_json
    from scope_flwr.flower.messages import Mailbox
    from scope_flwr.store.folder import RunFolder

    folder, outcome, *options = json.loads(str(context.run_config["order"]))
    try:
        content = SiteEvaluation(RunFolder(Path(folder)), *options).do(Mailbox(grid, 0.5)).as_json()
    except ScopeError as error:
        content = {"error": str(error)}
    write_json(Path(outcome), content, flat_lists=True)
