"""Write made-up images of lines one or two pixels wide, with masks: thin_lines FOLDER.

Each of four domains has its own colours and noise. Blots of the lines' colour are background.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE, IMAGES = 112, 40
# The background's colour, the lines' difference from it, and the noise.
STYLES = {
    "red": ((170, 80, 40), (-50, -35, -15), 4),
    "grey": ((130, 130, 130), (-45, -45, -45), 8),
    "green": ((90, 150, 100), (-30, -55, -30), 6),
    "night": ((40, 50, 80), (45, 45, 40), 5),
}


def drawn(style: str, rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """One random image of lines in this style, and its mask."""
    ground, ink, noise = STYLES[style]
    mask, blots = Image.new("L", (SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
    for _ in range(rng.integers(3, 7)):
        angles = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.25, 20).cumsum()
        steps = 5 * np.column_stack([np.cos(angles), np.sin(angles)])
        points = rng.uniform(10, SIDE - 10, 2) + steps.cumsum(axis=0)
        ImageDraw.Draw(mask).line(points.ravel().tolist(), fill=1, width=int(rng.integers(1, 3)))
    for x, y, radius in rng.uniform((0, 0, 3), (SIDE, SIDE, 8), (3, 3)):
        ImageDraw.Draw(blots).ellipse((x - radius, y - radius, x + radius, y + radius), fill=1)
    light = Image.fromarray(rng.normal(0, 18, (6, 6)).astype(np.float32)).resize((SIDE, SIDE))
    inked = np.maximum(np.asarray(mask), np.asarray(blots))[..., None] * np.array(ink)
    pixels = ground + inked + np.asarray(light)[..., None] + rng.normal(0, noise, (SIDE, SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask


def main(folder: Path) -> None:
    """Write the data set's images and masks into `folder`."""
    rng = np.random.default_rng(0)
    for style in STYLES:
        for number in range(IMAGES):
            for kind, image in zip(("images", "masks"), drawn(style, rng), strict=True):
                (folder / style / kind).mkdir(parents=True, exist_ok=True)
                image.save(folder / style / kind / f"{number}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
