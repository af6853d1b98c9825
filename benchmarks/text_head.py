"""What the class names add to the closed-form head, with each domain held out in turn.

python -m benchmarks.text_head FOLDER IMAGES_A_CLASS FEATURES.npz, for FOLDER/<domain>/<class>/*.
The features are computed once, and kept in that file.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from scope_flwr.algorithms import ridge, text_prior
from scope_flwr.config.descriptions import sentences
from scope_flwr.data.images.intensity import Intensity
from scope_flwr.data.scans.views import decode_views
from scope_flwr.models.backbone import load_backbone
from scope_flwr.models.backbones.kinds import Backbone

MODEL, SIZE, DRAWS = "google/siglip-base-patch16-224", 224, 5
PER_IMAGE = Intensity(per_image=True)


@torch.no_grad()
def save_features(backbone: Backbone, folder: Path, most: int, file: Path) -> None:
    rng, rows = np.random.default_rng(0), []
    domains = sorted(path for path in folder.iterdir() if path.is_dir())
    classes = sorted(path.name for path in domains[0].iterdir())
    for number, domain in enumerate(domains):
        for label, name in enumerate(classes):
            for path in rng.permutation(sorted(map(str, (domain / name).iterdir())))[:most]:
                pixels = decode_views(Image.open(path), SIZE, PER_IMAGE).pixels / 255
                normalised = torch.tensor((pixels - backbone.mean) / backbone.std).float()
                rows.append((backbone.module(normalised.permute(2, 0, 1)[None])[0], number, label))
    z, d, y = map(np.array, zip(*rows, strict=True))
    np.savez(file, z=z, d=d, y=y, classes=classes)


def scores(data: dict[str, np.ndarray], text: np.ndarray, sites: int, each: int) -> list[float]:
    """The balanced accuracy of the names, the plain head, the shrunk one, and with wrong names."""
    z, d, y, classes, found = data["z"], data["d"], data["y"], range(len(text)), []
    for rng in map(np.random.default_rng, range(DRAWS)):
        for held_out in np.unique(d):
            sources = rng.permutation(np.setdiff1d(d, held_out))[:sites]
            groups = [np.flatnonzero((d == s) & (y == k)) for s in sources for k in classes]
            train = np.concatenate([rng.permutation(group)[:each] for group in groups])
            weights = ridge.class_weights(np.bincount(y[train]))
            sums = [ridge.statistics(z[train], y[train], weights)]
            heads = [(text, np.zeros(len(text))), ridge.solve(sums)]
            heads += [text_prior.solve(sums, own) for own in (text, np.roll(text, 1, axis=0))]
            right = [(z @ weight.T + bias).argmax(axis=1) == y for weight, bias in heads]
            tests = [(d == held_out) & (y == k) for k in classes]
            found.append([np.mean([own[test].mean() for test in tests]) for own in right])
    return (100 * np.mean(found, axis=0)).round(1).tolist()


if __name__ == "__main__":
    most, file, backbone = int(sys.argv[2]), Path(sys.argv[3]), load_backbone(MODEL, SIZE)
    if not file.exists():
        save_features(backbone, Path(sys.argv[1]), most, file)
    data = dict(np.load(file))
    assert backbone.text
    text = backbone.text.class_weights(sentences(None, data["classes"].tolist()))
    print("sites, images a class and site: names alone, plain head, with names, with wrong names")
    for sites, each in ((1, 1), (3, 1), (3, most)):
        print(f"{sites}, {each}:", *scores(data, text, sites, each))
