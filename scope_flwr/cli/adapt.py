"""`scope-flwr adapt`: make a site's own model, teach it and check it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from scope_flwr.api.output import console
from scope_flwr.api.terminal_table import print_table
from scope_flwr.cli.common import Device, MovedBackbone, OwnCode, SkipBad
from scope_flwr.data.options import DEFAULT_OPTIONS, paths_and_options
from scope_flwr.errors import ScopeError
from scope_flwr.imports import load_torch

if TYPE_CHECKING:
    from scope_flwr.local.site import ImageToLabel, LocalSite


def adapt(
    received: Annotated[
        Path, typer.Argument(metavar="MODEL", help="The model that you received, or your site's.")
    ],
    images: Annotated[
        list[Path] | None,
        typer.Argument(help="The whole site's images. They need no labels.", show_default=False),
    ] = None,
    output: Annotated[Path | None, typer.Option(help="A new folder for the site's model.")] = None,
    labels: Annotated[
        list[Path] | None,
        typer.Option(help="A table with `path` and `label`, or a folder of class folders."),
    ] = None,
    accuracy: Annotated[
        float | None,
        typer.Option(help="Mark answers `unsure`, so that the rest reach this. 0 ends that."),
    ] = None,
    new_class: Annotated[
        list[str] | None, typer.Option(help="A new class, though its name is like a known one.")
    ] = None,
    go_back: Annotated[
        int | None, typer.Option(help="Make this earlier version the site's model again.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Also write model.onnx.")] = False,
    skip_bad_images: SkipBad = False,
    device: Device = "auto",
    model: MovedBackbone = None,
    code: OwnCode = None,
) -> None:
    """Make your site's own model from its images. Run it on that folder to teach it labels."""
    paths, options = paths_and_options(images or [])
    if go_back is not None and (paths or output or labels or new_class or accuracy is not None):
        raise ScopeError("--go-back goes alone, as in `scope-flwr adapt SITE --go-back 1`.")
    load_torch()
    from scope_flwr.api import sites
    from scope_flwr.local.site import LocalSite

    if go_back is None:
        reading = {
            key: one for key, one in vars(options).items() if one != getattr(DEFAULT_OPTIONS, key)
        }
        site = sites.adapt(
            received,
            paths,
            output,
            labels=labels,
            accuracy=accuracy,
            new_classes=new_class or (),
            onnx=onnx,
            skip_bad_images=skip_bad_images,
            device=device,
            model=model,
            code=code,
            **reading,
        )
    else:
        (site := LocalSite(received, device, code=code)).go_back(go_back)
        if onnx:
            site.add_onnx()
    _show(site, output or received, console())


def _show(site: "LocalSite", folder: Path, out: Console) -> None:
    from scope_flwr.report import local_sections, page

    model, local = site.model, site.model.description.local or {}
    out.print(f"{folder} holds this site's model, which knows {', '.join(model.classes)}.")
    for block in local_sections.blocks(local, model.task):
        if isinstance(block, page.Text):
            out.print(block.words)
        else:
            print_table(out, block.head, block.rows)
    if not (newest := site.versions()[-1]).is_current:
        out.print(
            f"Your labels are kept. `--go-back {newest.number}` returns to the newest version, and "
            f"`scope-flwr adapt {folder}` learns from them again."
        )
        return
    entries = site.entries()
    wanted = [f"`{purpose}`" for purpose in ("teach", "check") if _is_untouched(entries, purpose)]
    if wanted:
        out.print(
            f"Next, fill in the rows marked {' and then '.join(wanted)} in "
            f"{folder / 'to_label.csv'}, from the top. Then run `scope-flwr adapt {folder}`. "
            f"`scope-flwr serve {folder}` gives you a page for both."
        )


def _is_untouched(entries: "list[ImageToLabel]", purpose: str) -> bool:
    labels = [entry.label for entry in entries if entry.purpose == purpose]
    return bool(labels) and not any(labels)
