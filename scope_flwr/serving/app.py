"""The HTTP interface that other programs call."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

import scope_flwr
from scope_flwr.config.groups.run import CLASSIFICATION, SEGMENTATION
from scope_flwr.errors import ScopeError
from scope_flwr.files import PathLike
from scope_flwr.inference.predictions import Findings, Prediction
from scope_flwr.local.site import LocalSite
from scope_flwr.prediction import Predictor
from scope_flwr.serving.drift import Drift
from scope_flwr.serving.guard import Guard, check_token
from scope_flwr.serving.limits import Limits
from scope_flwr.serving.metrics import RequestCounter
from scope_flwr.serving.page import add_page
from scope_flwr.serving.service import EncodedOutline, Service

Answer = TypeVar("Answer")


class PredictReply(BaseModel, Generic[Answer]):
    """One prediction for each image, in the order in which they were sent."""

    predictions: list[Answer]
    images_changed: bool | None = Field(description="The last verdict of GET /drift.")


class Refusal(BaseModel):
    """Why a request was refused, in a sentence for a person."""

    detail: str


_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"images": {"type": "array", "items": _FILE}}}
_BODY = {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": _FORM}}
_REFUSALS = {
    400: "The request holds no image, or its form is malformed.",
    401: "The token is missing or wrong.",
    403: "The request came from another web page, or under another host name.",
    408: "The upload stalled.",
    413: "The request has too many bytes, images or pixels.",
    415: "The body is JSON.",
    422: "An image cannot be read. None of the request's images is answered.",
    503: "The server is busy. Try again after the seconds in Retry-After.",
}


def make_app(
    folder: PathLike,
    *,
    token: str | None = None,
    limits: Limits | None = None,
    device: str = "auto",
    model: PathLike | None = None,
    code: Any = None,
) -> FastAPI:
    """Load a model, and return the app that serves it and its page.

    Run it in one process, because the queue and the recent images are in that process's memory.
    The arguments are those of `scope_flwr.serving.server.serve`.
    """
    check_token(token)
    path = Path(folder).expanduser()
    opener = LocalSite if LocalSite.is_site(path) else Predictor.open

    def load() -> tuple[Service, str]:
        service = Service(opener(path, device=device, model=model, code=code), limits or Limits())
        return service, service.predictor.task

    # Each thread that computes keeps a team of OpenMP threads for life. While they outnumber the
    # cores, all of them sleep between operations, which slows a lone request by half.
    with ThreadPoolExecutor(1) as loader:
        service, task = loader.submit(load).result()
    answer_type = {CLASSIFICATION: Prediction, SEGMENTATION: EncodedOutline}.get(task, Findings)

    # FastAPI's own documentation pages are left out, because they load scripts from the internet.
    app = FastAPI(title="scope-flwr", version=scope_flwr.__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    app.add_middleware(Guard, token=token)
    app.add_middleware(RequestCounter, metrics=service.metrics)
    # This only tells OpenAPI of the token. The guard checks it.
    secured = [Depends(HTTPBearer(auto_error=False))] if token else []

    @app.exception_handler(ScopeError)
    async def refuse(request: Request, error: ScopeError) -> Response:
        return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, 422)

    @app.exception_handler(OSError)
    async def report_disk(request: Request, error: OSError) -> Response:
        reason = error.strerror or type(error).__name__
        return JSONResponse({"detail": f"The server cannot use the site's folder: {reason}."}, 500)

    @app.post(
        "/predict",
        response_model=PredictReply[answer_type],  # type: ignore[valid-type]
        responses={key: {"model": Refusal, "description": why} for key, why in _REFUSALS.items()},
        openapi_extra={"requestBody": {"required": True, "content": _BODY}},
        dependencies=secured,
    )
    async def predict(
        request: Request,
        name: Annotated[str | None, Query(description="The `path` of a lone image.")] = None,
    ) -> dict[str, Any]:
        """Answer one image file, or a multipart form of several. Each is answered alone."""
        async with service.intake.uploads(request, name) as uploads:
            predictions = await service.predict(uploads)
        return {"predictions": predictions, "images_changed": service.watch.latest.images_changed}

    @app.get("/drift", dependencies=secured)
    def drift() -> Drift:
        """Say whether the recent images have changed, as distinct from their mix of classes."""
        return service.watch.test(service.predictor)

    @app.get("/metrics", response_class=Response, dependencies=secured)
    def metrics() -> Response:
        """Give the server's figures in Prometheus's text format."""
        service.metrics.show_drift(drift())
        service.metrics.version.set(float("nan") if (n := service.version) is None else n)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Say that the model is loaded and the server answers. This needs no token."""
        return {"status": "ok"}

    add_page(app, service, path.resolve())
    return app
