"""Let a site's client answer a request. Simulated and deployed nodes both do it this way."""

from typing import TYPE_CHECKING

from flwr.common import Code, FitIns, FitRes, Status

from scope_flwr.config import Settings
from scope_flwr.federation.methods import client_class
from scope_flwr.flower.parameters import to_arrays, to_parameters

if TYPE_CHECKING:
    from scope_flwr.clients.site import Site


def fit(settings: Settings, site: "Site", ins: FitIns) -> FitRes:
    """Build the method's client for `site`, and return its reply to `ins`, in the clear."""
    from scope_flwr.training.runtime import backbone_of  # torch takes seconds to import

    client = client_class(settings)(settings, site, backbone_of(settings))
    arrays, images, header = client.fit(to_arrays(ins.parameters), ins.config)
    return FitRes(Status(Code.OK, "Success"), to_parameters(arrays), images, header)
