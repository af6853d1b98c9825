"""What a finished run's model flags as unfamiliar: `run=FOLDER other=IMAGES`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import scope_flwr
from scope_flwr.config import stored_settings
from scope_flwr.federation.plan import catalog_of, make_plan
from scope_flwr.files import read_mapping
from scope_flwr.store.folder import RunFolder

IMAGES = 200  # of each kind


def measure(given: Mapping[str, Any]) -> dict[str, Any]:
    folder, rng = RunFolder(Path(given["run"])), np.random.default_rng(0)
    settings, model = (
        stored_settings(read_mapping(folder.settings), None),
        scope_flwr.load(folder.path, adapt=True),  # the held-out images are a whole site's
    )
    with make_plan(settings, catalog_of(settings)) as plan:
        split = plan.split
        used = {index for client in split.clients for index in (*client.train, *client.val)}
        samples = enumerate(plan.dataset.catalog.samples)
        unused = [
            n for n, sample in samples if sample.domain != split.test_domain and n not in used
        ]
        own, held_out = (
            plan.images(rng.permutation(rows)[:IMAGES]) for rows in (unused, split.test)
        )
        own_pixels, answers = own.read(), model.predict(held_out.read())
    endings = (".jpg", ".png", ".webp")
    other = sorted(path for path in Path(given["other"]).rglob("*") if path.suffix in endings)
    shape = (IMAGES // 10, *own_pixels.shape[1:])
    kinds: dict[str, Any] = {
        "own_sites": own_pixels,
        "other": [other[n] for n in rng.permutation(len(other))[:IMAGES]],
        "noise": rng.integers(0, 256, shape, np.uint8),
        "blank": np.broadcast_to(rng.integers(0, 256, (shape[0], 1, 1, 3), np.uint8), shape),
    }
    found = {
        kind: [one.unfamiliar for one in model.predict(images)] for kind, images in kinds.items()
    }
    flags = np.array([one.unfamiliar for one in answers])
    right = np.array([model.classes.index(one.label) for one in answers]) == held_out.labels
    return {
        "held_out": split.test_domain,
        "flagged": {kind: np.mean(own) for kind, own in (found | {"held_out": flags}).items()},
        "accuracy": right.mean(),
        "accuracy_of_the_unflagged": None if flags.all() else right[~flags].mean(),
    }
