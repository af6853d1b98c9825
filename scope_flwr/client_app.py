"""The ClientApp that `flwr run` loads, on a simulated node or on a real one."""

import sys

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from scope_flwr.deploy import node as real_node
from scope_flwr.flower.messages import replied
from scope_flwr.simulation import node as virtual_node

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Answer one of the server's messages. Every exchange is sent as a `train` message."""
    if _is_virtual(context):
        return replied(message, virtual_node.answer)
    return replied(message, lambda ins: real_node.answer(ins, context.node_config))


def _is_virtual(context: Context) -> bool:
    """Whether this is a simulated node, which uses the files and the code that its server names.

    A real node must never do that. Flower's guides give real nodes a num-partitions too, so that
    key alone proves nothing.
    """
    in_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return in_ray and "num-partitions" in context.node_config
