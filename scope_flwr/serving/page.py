"""The page's files, and the calls that only the page makes. They are left out of OpenAPI."""

import asyncio
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from scope_flwr.data.masks.classes import number_of
from scope_flwr.errors import ScopeError
from scope_flwr.inference.predictions import Outline
from scope_flwr.local.site import LocalSite
from scope_flwr.serving.service import Service, for_json, png_text
from scope_flwr.serving.uploads import UploadedFile

_FILES = Path(__file__).parent / "static"


def add_page(app: FastAPI, service: Service, folder: Path) -> None:
    """Add the page at `/`. Its labelling and versions exist only if `service` has a site."""
    site, routes = service.site, APIRouter(include_in_schema=False)
    # The browser stores unsent labels under this, so they never reach another site on this port.
    made = site.versions()[0].made if site else None
    site_id = hashlib.sha256(json.dumps([str(folder), made]).encode()).hexdigest()[:16]

    @routes.get("/")
    def index() -> Response:
        return FileResponse(_FILES / "index.html")

    @routes.get("/page/state")
    def state() -> Response:
        predictor = service.predictor
        described = {
            "id": site_id,
            "name": folder.name,
            "task": predictor.task,
            "classes": predictor.classes,
            "most_megabytes": service.limits.megabytes,
            "is_site": bool(site),
            "entries": [entry._asdict() for entry in site.entries()] if site else [],
            "versions": [version._asdict() for version in site.versions()] if site else [],
            "has_new_labels": site.has_new_labels if site else False,
            "check": site.check() if site else None,
        }
        # Unlike FastAPI's encoder, this one can write a file's name that is not UTF-8.
        return Response(json.dumps(described), media_type="application/json")

    @routes.post("/page/explain")
    async def explain(request: Request, name: str | None = None) -> Any:
        async with service.intake.uploads(request, name) as uploads:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(service.decoders, _explained, service, uploads[0])

    if site:
        _add_site_routes(routes, site, site_id)
    app.include_router(routes)
    app.mount("/static", StaticFiles(directory=_FILES))


def _explained(service: Service, upload: UploadedFile) -> dict[str, Any]:
    """This passes by the queue, so that images which are only tried do not count as drift."""
    predictor, decoded = service.predictor, service.decode(upload)
    prediction = predictor.answers([decoded]).predictions[0]
    areas = None
    if isinstance(prediction, Outline):
        mask = prediction.mask
        areas = {name: float(np.mean(mask == number_of(name))) for name in predictor.classes}
    picture = png_text(predictor.heatmap(decoded))
    return {"prediction": for_json(prediction), "picture": picture, "areas": areas}


def _add_site_routes(routes: APIRouter, site: LocalSite, site_id: str) -> None:
    @routes.get("/page/entries/{entry}/picture")
    def picture(entry: int) -> Response:
        return Response(site.picture(entry), media_type="image/png")

    @routes.get("/page/entries/{entry}/guess")
    def guess(entry: int) -> dict[str, str | None]:
        return {"guess": site.guess(entry)}

    @routes.put("/page/entries/{entry}/label")
    def set_label(
        entry: int,
        label: Annotated[str, Body()],
        meant_for: Annotated[str, Body(alias="site")],
    ) -> None:
        if meant_for != site_id:
            raise HTTPException(409, "The server now serves another site. Reload the page.")
        try:
            site.entries()
        except ScopeError as error:  # The table is at fault, so the page is to keep the label.
            raise HTTPException(409, str(error)) from None
        site.set_label(entry, label)

    @routes.post("/page/update")
    def update(accuracy: Annotated[float | None, Body(embed=True)] = None) -> None:
        site.update(accuracy)

    @routes.post("/page/versions/{number}/use")
    def use_version(number: int) -> None:
        site.go_back(number)
