"""Flower's ClientApp."""

import sys

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.compat.common.recorddict_compat import fitres_to_recorddict, recorddict_to_fitins

from scope_flwr.deploy import node as real_node
from scope_flwr.federation import node as virtual_node

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    ins = recorddict_to_fitins(message.content, keep_input=True)
    if _is_virtual(context):
        result = virtual_node.answer(ins)
    else:
        result = real_node.answer(ins, context.node_config)
    return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)


def _is_virtual(context: Context) -> bool:
    """A virtual node reads and writes where its server says, which a real one must never do.

    Flower's guides give real nodes a num-partitions too, so that key alone proves nothing.
    """
    in_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return in_ray and "num-partitions" in context.node_config
