"""A virtual node's side of an exchange: build the site's client, and let it answer."""

import json
import os
import traceback

from flwr.common import FitIns, FitRes

from scope_flwr.config import Settings, stored_settings
from scope_flwr.errors import ScopeError, explain
from scope_flwr.federation import secure_node
from scope_flwr.federation.methods import client_class
from scope_flwr.federation.site_client import fit
from scope_flwr.flower.messages import failure
from scope_flwr.imports import load_torch
from scope_flwr.privacy.identity import Identity
from scope_flwr.privacy.site_sum import SiteSum
from scope_flwr.store.folder import RunFolder


def answer(ins: FitIns) -> FitRes:
    """Answer a request as the virtual site that it names. An error becomes a failure's cause.

    The request's settings are trusted, since its server is the user's own simulation. One that
    names no site only has the backbone loaded.
    """
    load_torch()  # Only here, so that importing this module is quick.
    from scope_flwr.federation.upload_check import checked
    from scope_flwr.simulation.virtual_sites import open_site

    address = json.loads(str(ins.config["address"]))
    try:
        settings = stored_settings(address["settings"], None)
        if not address["site"]:
            return _warm_up(settings)
        if settings.device == "auto" and not settings.parallel_clients:  # under `flwr run`
            _warn_of_a_hidden_gpu()
        folder, processes = RunFolder.of(settings), settings.parallel_clients or 1
        site = open_site(folder, address["run"], address["site"], processes)
        if not settings.secure_aggregation:
            return fit(settings, site, ins)
        site_sum = SiteSum(site.state.folder, site.state.run, site.name, Identity())
        return secure_node.answer(
            ins, settings, site_sum, lambda: checked(settings, site, ins, fit(settings, site, ins))
        )
    except (ScopeError, OSError) as error:
        return failure(str(error))
    except Exception as error:  # such as a mistake in a user's own client
        traceback.print_exc()
        return failure(explain(error))


def _warm_up(settings: Settings) -> FitRes:
    from scope_flwr.training.runtime import backbone_of

    client_class(settings)
    backbone_of(settings)
    return failure("No site was asked.")


def _warn_of_a_hidden_gpu() -> None:
    from scope_flwr.training.gpus import NVIDIA_DRIVER
    from scope_flwr.training.runtime import say_once

    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" and NVIDIA_DRIVER.exists():
        say_once(
            "Warning: this client was given no GPU, so it trains on the CPU. "
            "Add --federation-config 'client-resources-num-gpus=1' to `flwr run`."
        )
