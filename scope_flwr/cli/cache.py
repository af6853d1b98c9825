"""`scope-flwr cache`: where the decoded images are kept, and a way to remove them."""

from pathlib import Path
from typing import Annotated

import typer

from scope_flwr.api.output import console


def cache(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="Settings, such as cache_dir=FOLDER."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove what no run is using.")] = False,
) -> None:
    """Show the place and size of the image cache, or clear it."""
    from scope_flwr.config import load_settings
    from scope_flwr.data.cache import GB, Cache

    settings = load_settings(overrides or [])
    store = Cache(Path(settings.cache_dir), settings.cache_gb)
    out = console()
    if clear:
        out.print(f"Removed {store.clear() / GB:.3f} GB from {store.folder}.")
        if held := store.size:
            out.print(f"Kept {held / GB:.3f} GB that running jobs are using.")
    else:
        out.print(f"{store.folder} holds {store.size / GB:.3f} GB of at most {store.max_gb:g} GB.")
