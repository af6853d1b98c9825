"""A site's check of its own upload. Under a secure sum, nobody else can tell that it is faulty."""

import numpy as np
from flwr.common import FitIns, FitRes, parameters_to_ndarrays

from scope_flwr import wire
from scope_flwr.clients.site import Site
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import CLASSIFICATION
from scope_flwr.config.protection import is_plain_method
from scope_flwr.errors import SharedError
from scope_flwr.privacy.head_check import noisy_head_check
from scope_flwr.protocol.checks import Refused
from scope_flwr.protocol.common import HeadRequest
from scope_flwr.protocol.sizes import Bounds, check_sizes, most_steps
from scope_flwr.training.learner import shared_learner
from scope_flwr.training.runtime import backbone_of
from scope_flwr.training.scale import scale_of


def checked(settings: Settings, site: Site, ins: FitIns, result: FitRes) -> FitRes:
    """Return the reply to `ins`, or raise a SharedError if its numbers cannot be right."""
    sections = wire.unpack(parameters_to_ndarrays(result.parameters), result.metrics).sections
    # NaN has a message of its own, from the server or from the secure sum.
    if not sections or not all(
        np.isfinite(array).all() for array in wire.flatten(sections).values()
    ):
        return result
    request = HeadRequest.of(wire.unpack(parameters_to_ndarrays(ins.parameters), ins.config))
    images, backbone = len(site.train), backbone_of(settings)
    weights = np.array(request.class_weights or [1.0])
    is_exact = request.class_weights and settings.task == CLASSIFICATION
    network = shared_learner(settings, len(site.classes), backbone).network
    bounds = Bounds(
        images=images,
        head_weight=weights[site.train.labels].sum() if is_exact else images * max(1, *weights),
        start=network.start | request.model,
        steps=most_steps(settings, images),
        scale=scale_of(settings, backbone),
        is_plain=is_plain_method(settings),
        is_noisy_head=noisy_head_check(settings, [images]),
    )
    try:
        check_sizes(request.fields["step"][0], sections, bounds, settings)
    except Refused as reason:
        raise SharedError(f"It withheld its reply: {reason}.") from None
    return result
