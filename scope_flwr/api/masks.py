"""What `scope-flwr predict` writes for a segmentation: masks, a table of them, and overlays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console

from scope_flwr.api.output import warn
from scope_flwr.api.predictions import answered
from scope_flwr.data.images.decode import map_sources, open_image
from scope_flwr.data.masks.classes import number_of
from scope_flwr.data.options import ReadingOptions
from scope_flwr.errors import ScopeError
from scope_flwr.files import spreadsheet_text, write_atomically
from scope_flwr.inference import mask_pictures, table
from scope_flwr.inference.account import unfamiliar_warning
from scope_flwr.inference.picture_folder import picture_paths, save_picture
from scope_flwr.prediction import Predictor
from scope_flwr.tasks.segmentation import mask_at

TABLE_NAME = "masks.csv"


def write_masks(
    predictor: Predictor,
    paths: Sequence[Path],
    options: ReadingOptions,
    skip_bad: bool,
    folder: Path,
    overlays: Path | None,
    notes: Console,
) -> None:
    """Write each image's mask and a table of them into `folder`, and any overlays."""
    catalog, intensity, answers = answered(predictor, paths, options, skip_bad, notes)
    targets, flagged = picture_paths(catalog.samples, Path()), 0
    numbers = np.array(list(map(number_of, predictor.classes)), np.uint8)
    lines = [table.line(["path", "mask", *map(spreadsheet_text, predictor.classes), "unfamiliar"])]
    for part in answers:
        samples = [catalog.samples[row] for row in part.rows]
        images = map_sources(samples, lambda _, source: open_image(source, intensity))
        for n, (row, image) in enumerate(zip(part.rows, images, strict=True)):
            if isinstance(image, ScopeError):
                raise image
            indices = mask_at(part.probabilities[n], image.size)
            save_picture(mask_pictures.as_picture(numbers[indices]), folder / targets[row])
            if overlays:
                save_picture(
                    mask_pictures.overlay(image, numbers[indices]), overlays / targets[row]
                )
            shares = np.bincount(indices.ravel(), minlength=len(numbers)) / indices.size
            flag = None if part.unfamiliar is None else bool(part.unfamiliar[n])
            names = map(spreadsheet_text, (samples[n].name, str(targets[row])))
            lines.append(
                table.line([*names, *(f"{share:.6f}" for share in shares), table.FLAGS[flag]])
            )
            flagged += bool(flag)
    write_atomically(folder / TABLE_NAME, "".join(lines).encode(errors="surrogateescape"))
    warn(unfamiliar_warning(flagged, len(answers.images)))
    notes.print(f"Wrote {len(answers.images):,} masks and {TABLE_NAME} to {folder}")
    if overlays:
        notes.print(f"Wrote their overlays to {overlays}")
