"""`python -m scope_flwr.deploy.link BUNDLE STATE BIND`: the coordinator's SuperLink.

It has two ports: the public one behind the gate, and one on loopback for its operator.
"""

import asyncio
import logging
import os
import sys
from pathlib import Path

import uvicorn

from scope_flwr.deploy import status
from scope_flwr.deploy.bundles import SERVER_CERTIFICATE, SERVER_KEY, Bundle, address
from scope_flwr.deploy.connections import Connections
from scope_flwr.deploy.gate import Gate, Members
from scope_flwr.deploy.logs import log_line
from scope_flwr.flower import hosting
from scope_flwr.flower.private.link_state import LinkState
from scope_flwr.flower.private.superlink import superlink_app
from scope_flwr.flower.processes import free_port
from scope_flwr.wrapping import say

LOG_NAME = "link.log"
WATCH_SECONDS = 0.5


async def serve(bundle: Bundle, state: Path, bind: str) -> None:
    """Serve both ports, and keep up with changes to the sites' keys and to the certificate."""

    def log(text: str) -> None:
        log_line(state / LOG_NAME, text)
        say(text)

    app = superlink_app(port := free_port())
    os.environ[status.PORT_VARIABLE] = str(port)  # the server of each run inherits it
    flower = LinkState(app)

    async def sites() -> dict[str, status.SiteStatus]:
        return members.statuses()

    members = Members(bundle.path / "nodes", flower.register, log)
    members.refresh()
    app.get(status.PATH)(sites)
    files = {
        "ssl_certfile": bundle.path / SERVER_CERTIFICATE,
        "ssl_keyfile": bundle.path / SERVER_KEY,
    }
    gate = Gate(app, members, connections := Connections(flower), port)
    public = hosting.server(gate, bind, bundle.port, lifespan="off", **files)
    operators = hosting.operators_server(app, port)
    servers = [asyncio.create_task(operators.serve())]
    # The public port names the operator's, so it comes second.
    await _until_started(operators, servers[0])
    servers.append(asyncio.create_task(public.serve()))
    await _until_started(public, servers[1])
    log(f"Ready at {address(bundle.host, bundle.port)} for {', '.join(bundle.sites())}.")

    certificate = files["ssl_certfile"].read_bytes()
    while not any(task.done() for task in servers):
        await asyncio.sleep(WATCH_SECONDS)
        connections.withdraw_from_the_silent()
        try:
            members.refresh()
            if certificate != (certificate := files["ssl_certfile"].read_bytes()):
                assert public.config.ssl
                public.config.ssl.load_cert_chain(files["ssl_certfile"], files["ssl_keyfile"])
                log("The renewed certificate is in use.")
        except OSError as error:
            log(f"Warning: {error}")
    public.should_exit = operators.should_exit = True  # Cancelling one would print a traceback.
    await asyncio.gather(*servers)


async def _until_started(server: uvicorn.Server, task: asyncio.Task[None]) -> None:
    while not (server.started or task.done()):
        await asyncio.sleep(0.02)


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.WARNING)  # it would name every message
    asyncio.run(
        serve(Bundle.open(Path(sys.argv[1]), "coordinator"), Path(sys.argv[2]), sys.argv[3])
    )
