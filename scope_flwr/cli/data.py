"""`scope-flwr data`: what a data set holds, and everything that is wrong with it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from scope_flwr.api.output import console
from scope_flwr.api.terminal_table import print_table
from scope_flwr.cli.common import SettingArguments
from scope_flwr.config import read_arguments, resolve
from scope_flwr.errors import ScopeError

if TYPE_CHECKING:
    from scope_flwr.data.catalog import Catalog


def data(
    path: Annotated[
        str,
        typer.Argument(help="A folder, table, Parquet file, archive, hub id or data set name."),
    ],
    arguments: SettingArguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    data_dir: Annotated[
        str | None, typer.Option(help="Where the images of lists, a manifest or a named set are.")
    ] = None,
    group_pattern: Annotated[
        str | None, typer.Option(help="A regular expression that finds the group in a file name.")
    ] = None,
    preview: Annotated[
        Path | None,
        typer.Option(help="A new folder, for a few images of each class as the model sees them."),
    ] = None,
) -> None:
    """Count the images by domain and class, say how they were read, and report every problem."""
    from scope_flwr.api.previews import check_preview_folder, write_preview
    from scope_flwr.data.catalog import Catalog, Problem, note
    from scope_flwr.data.checks import check_images
    from scope_flwr.data.contrast import check_contrast
    from scope_flwr.data.images.intensity import Intensity
    from scope_flwr.data.survey import fit_intensity
    from scope_flwr.federation.plan import catalog_as_read, domains_apart

    options = {"dataset": path, "data_dir": data_dir, "group_pattern": group_pattern}
    settings = resolve(read_arguments(arguments or []) | {k: v for k, v in options.items() if v})
    if preview := preview and preview.expanduser():
        check_preview_folder(preview, settings.dataset)
    try:
        catalog = catalog_as_read(settings)
    except ScopeError as error:
        if not as_json:
            raise
        catalog = Catalog([], [], [], [Problem("error", "source", str(error))])
    unseen, unused = domains_apart(settings, catalog) if catalog.samples else ([], [])
    rule = Intensity.from_settings(settings).for_scans(catalog.has_scans)
    fitted = fit_intensity(catalog.samples, rule, unseen + unused)
    catalog.add(fitted.problems)
    if settings.check_contrast:
        catalog.add(check_contrast(catalog.samples, fitted.applied, unused))
    catalog.add(check_images(catalog, fitted.applied))
    if preview:
        written = write_preview(catalog, settings.image_size, fitted.applied, preview)
        catalog.add([note(f"Wrote {written:,} pictures to {preview}.")])
    if as_json:
        report = {
            "counts": catalog.counts(),
            "problems": [asdict(problem) for problem in catalog.problems],
            "read": catalog.notes,
            "splits": catalog.splits(),
            "groups": _groups(catalog),
            "unlabelled": sum(sample.label < 0 for sample in catalog.samples),
        }
        typer.echo(json.dumps(report, indent=2))
    else:
        _show(catalog)
    if any(problem.level == "error" for problem in catalog.problems):
        raise typer.Exit(1)


def _show(catalog: "Catalog") -> None:
    out, counts = console(), catalog.counts()
    columns = [counts[domain] for domain in catalog.domains]
    rows = [[_text(name), *(f"{of[name]:,}" for of in columns)] for name in catalog.classes]
    total = ["total", *(f"{sum(of.values()):,}" for of in columns)]
    if columns:
        print_table(out, ["class", *map(_text, catalog.domains)], [*rows, total], bold=[len(rows)])
    for text in catalog.notes:
        out.print(_text(text))
    for domain, splits in catalog.splits().items():
        if splits.keys() - {"none"}:
            listed = ", ".join(f"{name} {count:,}" for name, count in splits.items())
            out.print(_text(f"Splits of {domain}: {listed}."))
    out.print(
        f"{'Scans' if catalog.has_scans else 'Images'}: {len(catalog.samples):,}. "
        f"Domains: {len(catalog.domains)}. "
        f"Classes: {len(catalog.classes)}. Groups: {_groups(catalog) or 'none'}. "
        f"Problems: {len(catalog.problems) or 'none'}."
    )
    for problem in catalog.problems:
        colour = "red" if problem.level == "error" else "yellow"
        out.print(f"{problem.level}: {_text(problem.message)}", style=colour)


def _groups(catalog: "Catalog") -> int:
    return len({(sample.domain, sample.group) for sample in catalog.samples if sample.group})


def _text(name: str) -> str:
    """Show a name as it is, even one from a disk with another encoding."""
    return name.encode(errors="replace").decode()
