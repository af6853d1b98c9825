"""Let a site's client answer a request. Simulated and deployed nodes both do it this way."""

from typing import TYPE_CHECKING

from flwr.common import FitIns, FitRes

from scope_flwr.config import Settings
from scope_flwr.federation.methods import client_class

if TYPE_CHECKING:
    from scope_flwr.clients.site import Site


def fit(settings: Settings, site: "Site", ins: FitIns) -> FitRes:
    """Build the method's client for `site`, and return its reply to `ins`, in the clear."""
    from scope_flwr.training.runtime import backbone_of  # torch takes seconds to import

    return client_class(settings)(settings, site, backbone_of(settings)).to_client().fit(ins)
