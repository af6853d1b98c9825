"""`python -m scope_flwr.deploy.resident BUNDLE CONFIG`: a site's node.

It stays up between messages, and so keeps torch, the backbone and the images loaded. Whatever app
a run was submitted with, only the installed `node.answer` ever sees its messages.
"""

import json
import os
import signal
import sys
from pathlib import Path

from flwr.app import Message

from scope_flwr.deploy import node
from scope_flwr.deploy.bundles import NODE_KEY, Bundle, address
from scope_flwr.deploy.node_config import NodeConfig
from scope_flwr.flower.fleet import FleetNode
from scope_flwr.flower.messages import replied
from scope_flwr.imports import load_torch
from scope_flwr.privacy.identity import read_private_key
from scope_flwr.training.runtime import gpu_failure


def serve(bundle: Bundle, config: NodeConfig) -> None:
    """Answer the coordinator's requests. Return only if the GPU fails, to be started again."""

    def answer(message: Message) -> Message:
        return replied(message, lambda ins: node.answer_as(ins, config, bundle))

    def can_go_on() -> bool:
        if cause := gpu_failure():
            node.log(config, f"Its GPU has failed, and only a new process can use it: {cause}")
        return not cause

    key = read_private_key(bundle.path / NODE_KEY)
    link = address(bundle.host, bundle.port)
    fleet = FleetNode(link, bundle.authority, key, lambda text: node.log(config, text))
    fleet.serve(answer, can_go_on)


if __name__ == "__main__":
    os.umask(0o077)  # its state folder may have been there before, and open to all
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that it signs off
    load_torch("scope_flwr.clients.fedavg")  # This is done before a coordinator waits for it.
    given = json.loads(Path(sys.argv[2]).read_bytes())
    serve(Bundle.open(Path(sys.argv[1]), "site"), NodeConfig.of(given, Path.cwd()))
