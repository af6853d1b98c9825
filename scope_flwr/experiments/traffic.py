"""Count a client's uploads by running a real one, on random weights and made-up images."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.common import Parameters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from scope_flwr.algorithms.mixtures import IMAGES_A_COMPONENT
from scope_flwr.clients.site import Site
from scope_flwr.config import Settings
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.experiments.uploads import Uploads
from scope_flwr.federation.methods import client_class, strategy_class
from scope_flwr.models.opening import backbone_for_counting
from scope_flwr.protocol.message import Phase
from scope_flwr.store.site_state import SiteState
from scope_flwr.strategies.context import RunContext
from scope_flwr.training.batches import Images


def count_uploads(settings: Settings, classes: int) -> Uploads:
    """Return what one client uploads and computes with these settings and that many classes."""
    uploads = _run_once(settings, classes, full_size=False)
    if settings.comm:  # a mixture's work is not torch's, and is small
        one_batch = {
            "batch_size": 2,
            "mixture_weighting": False,
            "head_init": "random",
            "private_dropout": 0,
            "optimizer": "sgd",  # A step's own work is not that of an image.
        }
        uploads.flops = _run_once(settings.replace(**one_batch), classes, full_size=True).flops
    return uploads


def _run_once(settings: Settings, classes: int, full_size: bool) -> Uploads:
    # No upload depends on these, and they keep the count quick.
    quick: dict[str, Any] = {"local_epochs": 1, "local_steps": 1, "pretrain_epochs": 1}
    quick |= {"device": "cpu", "compile": "never", "precision": "float32", "late_sites": None}
    quick |= {"select_by": "last", "class_descriptions": None, "init_from": None}
    quick |= {"secure_aggregation": False}  # One site makes no secure sum.
    if settings.head_init == "text":  # which uploads no more than a random start
        quick["head_init"] = "random"
    settings = settings.replace(comm=min(settings.comm, 1), **quick)
    backbone, side = backbone_for_counting(settings, full_size)
    count = 2
    if settings.protocol == "unlabelled" and not full_size:  # enough for a mixture of full size
        components = settings.mixture_components or 2 * classes
        count = max(IMAGES_A_COMPONENT * components, settings.pca_dim)
    pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), dtype=np.uint8)
    labels = np.arange(count) % classes
    masks = np.zeros(pixels.shape[:3], np.uint8) if settings.is_dense else None
    labels = np.eye(classes, dtype=np.int64)[labels] if settings.task == MULTILABEL else labels
    images = Images(pixels, np.arange(count), labels, masks=masks)
    names = [str(number) for number in range(classes)]
    task = RunContext(settings, {"site": count}, names, backbone, (images,) * 3)
    strategy = strategy_class(settings)(task, lambda event: None)
    strategy.needed = lambda step: 1  # type: ignore[method-assign]  # There is only one site.
    uploads = Uploads()
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(
            "site",
            names,
            images,
            images.some(slice(0 if full_size else None)),
            SiteState(Path(scratch), "", "site"),
            count,
        )
        sites: Any = SimpleNamespace(all=lambda: {"site": SimpleNamespace(cid="site")})
        for number, step in enumerate(strategy.steps, 1):
            exchange = strategy.exchange(step)
            if full_size and exchange.phase is Phase.CLOSING:
                break
            for proxy, request in strategy.configure_fit(number, Parameters([], ""), sites):
                client = client_class(settings)(settings, site, backbone).to_client()
                # Attention's fused kernel would go uncounted.
                with (
                    sdpa_kernel(SDPBackend.MATH),
                    FlopCounterMode(display=False) if full_size else nullcontext() as counter,
                ):
                    result = client.fit(request)
                if counter and exchange.phase is Phase.ROUND:
                    uploads.flops += counter.get_total_flops() / count
                uploads.add(exchange, strategy.stage(step).uploads(step, "site"), count, settings)
                strategy.aggregate_fit(number, [(proxy, result)], [])
    return uploads
