"""`scope-flwr serve`: answer over HTTP, and show the site's page."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.cli.common import Device, MovedBackbone, OwnCode
from scope_flwr.serving.limits import Limits


def serve(
    site: Annotated[Path, typer.Argument(help="A folder that `adapt` wrote, a run or an export.")],
    host: Annotated[
        str, typer.Option(help="The address. Any but loopback needs a token and TLS.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port, or 0 for any free one.")] = 8000,
    token_file: Annotated[
        Path | None,
        typer.Option(help="A file with the token that callers must send. Or set SCOPE_FLWR_TOKEN."),
    ] = None,
    certificate: Annotated[Path | None, typer.Option(help="The TLS certificate, in PEM.")] = None,
    key: Annotated[Path | None, typer.Option(help="Its private key, in PEM.")] = None,
    max_megabytes: Annotated[float, typer.Option(help="Of one request.")] = Limits.megabytes,
    max_images: Annotated[int, typer.Option(help="In one request.")] = Limits.images,
    max_megapixels: Annotated[float, typer.Option(help="Of one image.")] = Limits.megapixels,
    device: Device = "auto",
    model: MovedBackbone = None,
    code: OwnCode = None,
) -> None:
    """Answer over HTTP, with a page for labelling images, checking the model and seeing drift."""
    from scope_flwr.serving import server

    token = os.environ.get("SCOPE_FLWR_TOKEN")
    if token_file:
        token = token_file.read_text(errors="replace").strip()

    def announce(address: str) -> None:
        console().print(f"Ready at {address}")
        console().print(f"Open that in a browser, or POST images to {address}/predict.")
        console().print("Ctrl-C stops the server.")

    with suppress(KeyboardInterrupt):
        server.serve(
            site,
            host=host,
            port=port,
            token=token,
            certificate=certificate,
            key=key,
            limits=Limits(max_megabytes, max_images, max_megapixels),
            device=device,
            model=model,
            code=code,
            on_ready=announce,
        )
