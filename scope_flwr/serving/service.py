"""The model at work: from a request's uploads to its answers."""

import asyncio
import base64
import io
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from PIL import Image

from scope_flwr.inference.mask_pictures import as_picture
from scope_flwr.inference.predictions import Outline
from scope_flwr.local.site import LocalSite
from scope_flwr.prediction import Decoded, Predictor
from scope_flwr.serving.batching import Batcher
from scope_flwr.serving.drift import DriftWatch
from scope_flwr.serving.limits import Limits
from scope_flwr.serving.metrics import Metrics
from scope_flwr.serving.uploads import Intake, UploadedFile, check_pixels

_MOST_DECODERS = 4  # Each holds one image at its full size.


@dataclass(frozen=True)
class EncodedOutline:
    """A prediction of task=segmentation. `mask` is a PNG of class numbers, in base64."""

    path: str | None
    mask: str
    unfamiliar: bool | None


class Service:
    """What the routes share: the model, the room for requests, the queue and the figures.

    Args:
        source: A site, whose model may change while it is served, or a fixed model.
        limits: The sizes beyond which a request is refused.
    """

    def __init__(self, source: LocalSite | Predictor, limits: Limits) -> None:
        self._source, self.limits = source, limits
        self.site = source if isinstance(source, LocalSite) else None
        self.intake, self.metrics = Intake(limits), Metrics()
        self.metrics.in_progress.set_function(lambda: self.intake.requests)
        self.decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_DECODERS), "decoder")
        self._batcher = Batcher(self._answer_batch, limits.batch)
        self.watch = DriftWatch()

    @property
    def predictor(self) -> Predictor:
        """The model that is in use now."""
        return self._source.model if isinstance(self._source, LocalSite) else self._source

    @property
    def version(self) -> int | None:
        """The number of the site's version that is in use, or None for a fixed model."""
        versions = self.site.versions() if self.site else []
        return next((version.number for version in versions if version.is_current), None)

    async def predict(self, uploads: list[UploadedFile]) -> list[Any]:
        """Return a prediction for each upload, or raise for the first that cannot be read."""
        loop = asyncio.get_running_loop()
        decoded = [await loop.run_in_executor(self.decoders, self.decode, one) for one in uploads]
        predictions = await asyncio.wrap_future(self._batcher.submit(decoded))
        if isinstance(predictions[0], Outline):
            return await loop.run_in_executor(self.decoders, list, map(for_json, predictions))
        return predictions

    def decode(self, upload: UploadedFile) -> Decoded:
        """Read one upload as the model takes it, within the limit on pixels."""
        data = bytes(upload.data)
        check_pixels(data, upload.name or "The image", self.limits)
        return self.predictor.decode(data, upload.name)

    def _answer_batch(self, decoded: list[Decoded]) -> list[Any]:
        predictor, start = self.predictor, time.perf_counter()
        answered = predictor.answers(decoded)
        self.metrics.count_batch(answered.predictions, time.perf_counter() - start)
        self.watch.add(answered, predictor)
        return answered.predictions


def for_json(prediction: Any) -> Any:
    """The prediction itself, or for a mask one that JSON can carry."""
    if not isinstance(prediction, Outline):
        return prediction
    mask = png_text(as_picture(prediction.mask))
    return EncodedOutline(prediction.path, mask, prediction.unfamiliar)


def png_text(picture: Image.Image) -> str:
    """The picture as a PNG file, in base64."""
    picture.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
