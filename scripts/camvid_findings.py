"""`python -m scripts.camvid_findings CAMVID OUT.csv`: a multi-label task, derived from the
masks.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from PIL import Image

# Sky, building and road are in nearly every frame.
FINDINGS = {
    2: "pole",
    4: "pavement",
    5: "tree",
    6: "sign",
    7: "fence",
    8: "car",
    9: "pedestrian",
    10: "bicyclist",
}
LEAST_SHARE = 0.01  # of a frame's pixels


def main(data: Path, output: Path) -> None:
    """Write the table of findings for the CamVid frames in `data`."""
    with output.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", "domain", *FINDINGS.values()])
        for image in sorted(data.absolute().glob("*/images/*")):
            mask = np.asarray(Image.open(image.parents[1] / "masks" / f"{image.stem}.png"))
            present = (int((mask == value).mean() >= LEAST_SHARE) for value in FINDINGS)
            table.writerow([image, image.parents[1].name, *present])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
