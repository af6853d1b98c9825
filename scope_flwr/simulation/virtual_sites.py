"""How a virtual client finds its images: the server lists each site's rows of the image cache."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from scope_flwr.algorithms import Arrays
from scope_flwr.clients.site import Site
from scope_flwr.errors import ScopeError
from scope_flwr.federation.plan import Plan
from scope_flwr.store import tensor_file
from scope_flwr.store.folder import RunFolder
from scope_flwr.store.site_state import SAMPLE_FILE, SiteState
from scope_flwr.training.batches import Images

Features = dict[int, np.ndarray]  # by the images' rows in the cache

FORMAT_VERSION = 2

_MOST_TAKEN = 10_000
_ADVICE = "On a Ray cluster, output_dir and cache_dir must be folders that every node shares."


def write_sites(folder: RunFolder, plan: Plan, run: str, withhold: bool) -> None:
    """Store what the sites train and validate on: no test image, and no label they lack.

    They `withhold` their small classes' statistics where they stand for a deployment's sites.
    """
    arrays = {}
    for index, client in enumerate(plan.split.clients):
        for part, images in {
            "train": plan.images(client.train),
            "val": plan.images(client.val),
        }.items():
            arrays[f"{index}/{part}"] = images.rows
            arrays[f"{index}/{part}/labels"] = (
                np.full_like(images.labels, -1) if plan.server else images.labels
            )
        if (groups := plan.dataset.group_numbers(client.train)) is not None:
            arrays[f"{index}/groups"] = groups
    header = {
        "run": run,
        "withhold": withhold,
        "images": str(plan.dataset.images_path),
        "masks": None
        if plan.server or not plan.dataset.masks_path
        else str(plan.dataset.masks_path),
        "classes": plan.split.classes,
        "sites": [client.name for client in plan.split.clients],
    }
    tensor_file.write(folder.splits, "splits", FORMAT_VERSION, arrays, header)


def open_site(folder: RunFolder, run: str, name: str, processes: int) -> Site:
    """Build the site `name` from what `write_sites` stored for the run with the id `run`.

    `processes` is the number of workers that share the sites' training.
    """
    if not folder.splits.is_file():
        raise ScopeError(f"This node cannot see {folder.splits}. {_ADVICE}")
    # A resumed run writes the file again, perhaps with the images in another place.
    arrays, header, everyone = _read_sites(folder.splits, run, folder.splits.stat().st_mtime_ns)
    index = header["sites"].index(name)
    file, masks = Path(header["images"]), header["masks"] and Path(header["masks"])
    train, val = (
        Images.cached(file, arrays[f"{index}/{part}"], arrays[f"{index}/{part}/labels"], masks)
        for part in ("train", "val")
    )
    return Site(
        name=name,
        classes=header["classes"],
        train=train,
        val=val,
        state=SiteState(folder.site_path(index, name), run, name),
        process_images=everyone // processes,
        groups=arrays.get(f"{index}/groups"),
        withholds=header["withhold"],
    )


def take_samples(folder: RunFolder, run: str, names: list[str], rounds: int) -> Features:
    """Remove the features that the sites kept as the run closed, and return the first sites'."""
    known: Features = {}
    for index, name in enumerate(names):
        state = SiteState(folder.site_path(index, name), run, name)
        known |= state.sample(rounds) if len(known) < _MOST_TAKEN else {}
        (state.folder / SAMPLE_FILE).unlink(missing_ok=True)
    return known


@functools.lru_cache(maxsize=1)
def _read_sites(path: Path, run: str, written: int) -> tuple[Arrays, dict[str, Any], int]:
    """The file's arrays and header, and the number of all the sites' training images."""
    arrays, header = tensor_file.read(path, "splits", FORMAT_VERSION)
    if header["run"] != run or not Path(header["images"]).is_file():
        raise ScopeError(f"This node cannot see the run's images, {header['images']}. {_ADVICE}")
    return arrays, header, sum(len(one) for key, one in arrays.items() if key.endswith("/train"))
