"""The server's figures for Prometheus. No label of theirs comes from a request."""

import time
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from scope_flwr.serving.drift import Drift, labels_of

_OF_DRIFT = {
    "images": "How many recent images the drift test has.",
    "score": "The recent images' distance from the baseline. The alarm is at 1.",
    "images_changed": "1 if the recent images are unlike the baseline.",
    "mix_changed": "1 if the recent mix of classes is unlike the baseline's.",
}


class Metrics:
    """The figures of one app, in a registry of its own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "scope", "registry": self.registry}
        self.requests = Counter("requests", "Requests to /predict.", ["status"], **ours)
        self.seconds = Histogram("request_seconds", "The time of a request to /predict.", **ours)
        self.in_progress = Gauge("requests_in_progress", "Requests that hold images.", **ours)
        self.version = Gauge("model_version", "The version of the site's model in use.", **ours)
        sizes = (1, 2, 4, 8, 16, 32, 64)
        self._batches = Histogram("batch_images", "Images in a pass.", buckets=sizes, **ours)
        self._model_seconds = Counter("model_seconds", "Time spent in the model.", **ours)
        self._answers = Counter("answers", "Answers, by class or finding.", ["label"], **ours)
        self._flagged = Counter("flagged", "Answers that carry a flag.", ["flag"], **ours)
        self._drift = {key: Gauge(f"drift_{key}", text, **ours) for key, text in _OF_DRIFT.items()}

    def count_batch(self, predictions: Sequence[Any], seconds: float) -> None:
        """Record one pass of the model."""
        self._batches.observe(len(predictions))
        self._model_seconds.inc(seconds)
        for label in (label for one in predictions for label in labels_of(one)):
            self._answers.labels(label).inc()
        for flag in ("unsure", "unfamiliar"):
            self._flagged.labels(flag).inc(sum(bool(getattr(p, flag, 0)) for p in predictions))

    def show_drift(self, drift: Drift) -> None:
        """Set the drift's gauges. An unknown value is NaN, so that it never reads as calm."""
        for key, gauge in self._drift.items():
            value = getattr(drift, key)
            gauge.set(float("nan") if value is None else value)


class RequestCounter:
    """Middleware that counts and times each request to /predict, the refused ones too."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").endswith("/predict"):
            return await self.app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            self.metrics.requests.labels(status).inc()
            self.metrics.seconds.observe(time.perf_counter() - start)
