"""A node's side of secure aggregation. Every reply of such a run leaves through `answer`."""

import json
from collections.abc import Callable

from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)

from scope_flwr import wire
from scope_flwr.config import Settings
from scope_flwr.config.protection import FEWEST_SITES
from scope_flwr.federation.methods import client_class
from scope_flwr.privacy import summands
from scope_flwr.privacy.site_sum import SiteSum
from scope_flwr.protocol import common, private, secure
from scope_flwr.protocol.common import Request
from scope_flwr.protocol.evaluation import SiteCounts
from scope_flwr.protocol.message import Message
from scope_flwr.wire import Packet, Step


def answer(ins: FitIns, settings: Settings, site: SiteSum, work: Callable[[], FitRes]) -> FitRes:
    """Answer one stage of a secure sum. `work` gives the reply as it would be in the clear.

    Of that reply, only the masked sum and the few fields of `summands.IN_CLEAR` leave.
    """
    step = Step(*json.loads(str(ins.config["fields"]))["step"])
    sent_order = ins.config.get(secure.KEY)
    order = secure.Order.model_validate_json(str(sent_order)) if sent_order else None
    reply, images = Packet(fields={"site": site.site, "step": step}), 0
    if order is None or order.stage == "mask":
        result = work()
        plain = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics)
        reply.fields, images = summands.in_clear(plain.fields) | reply.fields, result.num_examples
        if order:
            request = Request.of(wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config))
            upload = _reply_type(settings, step).of(plain)
            vector, masked = site.mask(step, order, secure.topics(step, request), upload, images)
            reply.sections["masked"] = {"vector": vector}
            reply.fields[secure.KEY] = masked.model_dump()
    elif order.stage == "keys":
        in_a_round = settings.sites_a_round(len(settings.site_names))
        # An evaluation's sum is of just the sites that keep their own scores to themselves.
        fewest = FEWEST_SITES if step.kind == wire.EVALUATE else max(FEWEST_SITES, in_a_round)
        reply.fields[secure.KEY] = site.advertise(step, order, fewest).model_dump()
    else:
        stage = site.share if order.stage == "share" else site.open
        reply.fields[secure.KEY] = stage(step, order).model_dump()
    arrays, header = wire.pack(reply)
    return FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), images, header)


def _reply_type(settings: Settings, step: Step) -> type[Message]:
    """The type that says which sections of the reply may go into the sum."""
    if step.kind == wire.TRAIN:
        return client_class(settings).training.reply
    if step.kind == wire.EVALUATE:
        return SiteCounts
    shared = (common.CENSUS, common.COUNT, common.HEAD, private.HEAD, common.ASSESS)
    return next((one.reply for one in shared if one.kind == step.kind), common.Answer)
