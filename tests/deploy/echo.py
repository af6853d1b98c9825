"""A node and a server that only echo, on the real transport. Neither imports torch.

`python -m tests.deploy.echo BUNDLE` is the node. Each request names a fault, which the node
commits once.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import httpx
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from flwr.serverapp import ServerApp

from scope_flwr.config import resolve
from scope_flwr.deploy.asking import ask
from scope_flwr.deploy.bundles import Bundle, address
from scope_flwr.flower.fleet import FleetNode
from scope_flwr.flower.messages import Mailbox, replied
from scope_flwr.privacy.identity import read_private_key

# What becomes of the node, at which of its calls.
FAULTS = {
    "none": ("", ""),
    "a chunk's answer is lost": ("deaf", "push-object"),
    "an announcement's answer is lost": ("deaf", "push-messages"),
    "none, but the next": ("deaf", "pull-messages"),
    "a request is lost": ("", ""),
    "killed at work": ("killed", "push-messages"),
    "killed in mid-upload": ("killed", "push-object"),
    "stopped at work": ("stopped", "push-messages"),
}

server = ServerApp()


@server.main()
def main(grid, context):
    """Write what came of each fault."""
    mailbox, found = Mailbox(grid, 0.5), {}
    (node,) = mailbox.nodes()
    for fault in context.run_config["faults"].split("+"):
        sent, notes = os.urandom(context.run_config["bytes"]), []
        ins, started = FitIns(Parameters([sent], ""), {"fault": fault}), time.monotonic()
        result = ask(mailbox, node, "a", ins, resolve({}), notes.append)
        found[fault] = {
            "echoed": result.parameters.tensors == [sent[::-1]],
            "notes": notes,
            "seconds": round(time.monotonic() - started, 1),
        }
    Path(context.run_config["output"]).write_text(json.dumps(found))


def serve(bundle):
    due, send = [], httpx.Client.send

    def faulty(client, request, **options):
        if not (due and request.url.path.endswith(due[0][1])):
            return send(client, request, **options)
        if due[0][0] != "deaf":
            os.kill(os.getpid(), signal.SIGKILL if due.pop()[0] == "killed" else signal.SIGTERM)
        response = send(client, request, **options)
        if not response.content:  # no request was waiting
            return response
        due.clear()
        raise httpx.ReadError("cut")

    def echo(ins):
        if not (done := bundle.path / ins.config["fault"]).exists():
            done.touch()
            due[:] = filter(all, [FAULTS[done.name]])
        tensors = [tensor[::-1] for tensor in ins.parameters.tensors]
        return FitRes(Status(Code.OK, ""), Parameters(tensors, ""), 1, {})

    httpx.Client.send = faulty
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    key, link = read_private_key(bundle.path / "node.key"), address(bundle.host, bundle.port)
    node = FleetNode(link, bundle.authority, key, lambda text: print(text, flush=True))
    node.serve(lambda message: replied(message, echo), lambda: True)


if __name__ == "__main__":
    serve(Bundle.open(Path(sys.argv[1]), "site"))
