"""The bare backbone's features of cached images: computed once for all folds, seeds and heads."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import timm
import torch

from scope_flwr import activity
from scope_flwr.algorithms.layout import Layout
from scope_flwr.config import Settings
from scope_flwr.data.cache import Cache
from scope_flwr.data.feature_cache import FeatureFile
from scope_flwr.errors import ScopeError, SharedError
from scope_flwr.models.adapted_vit import frozen_encoder
from scope_flwr.models.backbones.kinds import Backbone, ViTBackbone
from scope_flwr.training.batches import Images, in_order, to_pixels
from scope_flwr.training.runtime import Runtime, explain_out_of_memory, say_once

RULES = 1  # Raise it with any change to what a backbone computes.
# On a CPU, a ViT's batch has about this many tokens, and at least this many images.
_CPU_TOKENS, _FEWEST_IMAGES = 1024, 4
_OTHERS_BATCH = 8  # The images in a CPU's batch for any other backbone.
_STEADY_ROWS = 16  # MKL rounds a product of fewer rows in a way that depends on their number.


class FrozenFeatures:
    """Reads a backbone's features from the cache, and computes those that it lacks."""

    def __init__(
        self, settings: Settings, backbone: Backbone, layout: Layout, runtime: Runtime
    ) -> None:
        self._settings, self._runtime = settings, runtime
        bare = dataclasses.replace(layout.without_adapters(), avg_tokens=False)
        self._encoder = frozen_encoder(backbone, bare, {}).to(runtime.device)
        self._cpu_batch, code = _OTHERS_BATCH, [backbone.code]
        if isinstance(backbone, ViTBackbone):
            self._cpu_batch = max(_FEWEST_IMAGES, _CPU_TOKENS // backbone.tokens)
            # This is what a config says and the weights do not, such as the activation.
            code = [repr(backbone.vit), backbone.vit.blocks[0].attn.num_heads]
        self._maker = [
            *(RULES, timm.__version__, torch.__version__, runtime.device.type, str(runtime.dtype)),
            *(settings.model, backbone.fingerprint, backbone.mean, backbone.std, *code),
            *(["halved"] if runtime.halving == "always" else []),
        ]

    def of(self, images: Images) -> torch.Tensor:
        """Return the features of cached images, as images × width on the device."""
        assert images.file, "only images from the cache can be recognised again"

        def compute(rows: np.ndarray) -> Iterator[np.ndarray]:
            on_cpu = self._runtime.device.type == "cpu"
            with (
                explain_out_of_memory("" if on_cpu else "test_batch_size"),
                activity.doing("computing features", len(rows)) as progress,
            ):
                for part in (self._on_cpu if on_cpu else self._on_gpu)(images.pixels, rows):
                    progress.done += len(part)
                    yield part

        cache = Cache(Path(self._settings.cache_dir), self._settings.cache_gb)
        sizes = (len(images.pixels), self._encoder.width)
        try:
            with closing(FeatureFile(cache, images.file, *sizes, self._maker)) as file:
                features = file.get(images.rows, compute)
        except SharedError:  # out of memory
            raise
        except (OSError, ScopeError) as error:
            say_once(f"Warning: the frozen features are not cached. {error}")
            features = np.concatenate(list(compute(images.rows)))
        return self._encoder.with_length(torch.from_numpy(features).to(self._runtime.device))

    def _on_gpu(self, pixels: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        images, size = Images(pixels, rows, rows), self._settings.test_batch_size
        return map(self._encode, in_order(images, size, self._runtime.device))

    def _on_cpu(self, pixels: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Each batch gets one thread, so an image's bytes do not depend on which run came first."""
        size, threads = self._cpu_batch, torch.get_num_threads()

        def encode(start: int) -> np.ndarray:
            torch.get_num_threads()  # torch sets a new thread's count at its first use
            torch.set_num_threads(1)
            part = rows[start : start + size]
            raw = np.asarray(pixels[np.resize(part, max(len(part), min(size, _STEADY_ROWS)))])
            return self._encode(to_pixels(torch.from_numpy(raw)))[: len(part)]

        pool = ThreadPoolExecutor(threads)  # Its threads keep full precision, as the cache needs.
        try:
            yield from pool.map(encode, range(0, len(rows), size))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)

    def _encode(self, pixels: torch.Tensor) -> np.ndarray:
        with torch.no_grad(), self._runtime.autocast():
            return self._encoder.unscaled(pixels).cpu().numpy()
