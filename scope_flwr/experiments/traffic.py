"""Count a client's uploads by running a real one, on random weights and made-up images."""

import dataclasses
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from scope_flwr import wire
from scope_flwr.algorithms.mixtures import IMAGES_A_COMPONENT
from scope_flwr.clients.base import Site
from scope_flwr.config import VIT, Settings
from scope_flwr.config.groups.run import MULTILABEL
from scope_flwr.federation.methods import client_class, strategy_class
from scope_flwr.models.backbone import random_backbone
from scope_flwr.models.backbones.facts import Facts
from scope_flwr.models.encoders import open_backbone
from scope_flwr.protocol.message import Exchange, Need, Phase
from scope_flwr.runs.site_state import SiteState
from scope_flwr.strategies.base import Reply, Task
from scope_flwr.training.batches import Images
from scope_flwr.wire import Packet

_PARTS = {"a": "experts", "b": "experts", "bias": "adapter biases"}


@dataclasses.dataclass
class Uploads:
    each_round: Counter[str] = dataclasses.field(default_factory=Counter)
    each_image: int = 0  # further values a round, for each training image
    setup: int = 0
    at_end: int = 0
    flops: float = 0  # of one pass over one training image
    needs: dict[str, Need | None] = dataclasses.field(default_factory=dict)  # by part


def count_uploads(settings: Settings, classes: int) -> Uploads:
    uploads = _run_once(settings, classes, full_size=False)
    if settings.comm:  # a mixture's work is not torch's, and is small
        one_batch = {
            "batch_size": 2,
            "mixture_weighting": False,
            "head_init": "random",
            "private_dropout": 0,
        }
        uploads.flops = _run_once(settings.replace(**one_batch), classes, full_size=True).flops
    return uploads


def _run_once(settings: Settings, classes: int, full_size: bool) -> Uploads:
    # No upload depends on these, and they keep the count quick.
    quick: dict[str, Any] = {"local_epochs": 1, "local_steps": 1, "pretrain_epochs": 1}
    quick |= {"device": "cpu", "compile": "never", "precision": "float32", "late_sites": None}
    quick |= {"class_descriptions": None, "init_from": None}
    if settings.head_init == "text":  # which uploads no more than a random start
        quick["head_init"] = "random"
    settings = settings.replace(comm=min(settings.comm, 1), **quick)
    if settings.network == VIT:
        backbone: Any = random_backbone(
            settings.model, settings.image_size if full_size else None, Facts.of(settings)
        )
        side = backbone.vit.patch_embed.img_size[0]
    else:
        backbone, side = (
            open_backbone(settings.network, settings.model, 0, pretrained=False),
            settings.image_size if full_size else 8,
        )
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
    task = Task(settings, {"site": count}, names, backbone, (images,) * 3)
    strategy = strategy_class(settings)(task, lambda event: None)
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
        for step in strategy.steps:
            strategy.prepare(step)
            if not strategy.participants(step) or (
                full_size and strategy.exchange(step).phase is Phase.CLOSING
            ):
                continue
            client = client_class(settings)(settings, site, backbone)
            exchange = strategy.exchange(step)
            # Attention's fused kernel would go uncounted.
            with (
                sdpa_kernel(SDPBackend.MATH),
                FlopCounterMode(display=False) if full_size else nullcontext() as counter,
            ):
                packet = exchange.reply.of(client.answer(step, strategy.request(step, "site")))
            if counter and exchange.phase is Phase.ROUND:
                uploads.flops += counter.get_total_flops() / count
            strategy.absorb(step, [Reply("site", count, packet)])
            _add(uploads, exchange, packet, count, settings.adapter == "lora")
    return uploads


def _add(uploads: Uploads, exchange: Exchange, packet: Packet, images: int, is_lora: bool) -> None:
    if exchange.phase is Phase.SETUP:
        uploads.setup += packet.values
    elif exchange.phase is Phase.CLOSING:
        uploads.at_end += packet.values
    else:
        for name, array in wire.flatten(packet.sections).items():
            declared = exchange.reply.parts().get(name.partition("/")[0])
            if declared and declared.per_image:
                uploads.each_image += array.size // images
            else:
                uploads.each_round[_part(name, is_lora)] += array.size
                uploads.needs[_part(name, is_lora)] = declared.need if declared else None


def _part(name: str, is_lora: bool) -> str:
    section, _, array = name.partition("/")
    owner, _, field = array.partition(".")
    if section != "model":
        return section
    if owner.startswith("block") and is_lora:
        return "adapters"
    return _PARTS.get(field, "routers") if owner.startswith("block") else owner.replace("_", " ")
