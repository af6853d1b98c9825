"""Four digit domains made from what scikit-learn and matplotlib ship."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from scope_flwr.config.groups.run import CLASSIFICATION, MULTILABEL, SEGMENTATION
from scope_flwr.data.cache import Cache, Hold, entry_key
from scope_flwr.seeding import derive_rng

PER_CLASS = 12
SIZE = 64
_VERSION = 1  # raise it when the drawing changes
_MAX_BYTES = 4_000_000
_FONTS = (
    *("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral"),
    *("DejaVuSerif-Italic", "DejaVuSans-Oblique"),
)
_BOLD_FONTS = ("DejaVuSans-Bold", "DejaVuSerif-Bold", "DejaVuSansMono-Bold", "STIXGeneralBol")

Key = tuple[str, int, int]  # the domain, the digit, and its number
Drawn = tuple[Image.Image, Image.Image]  # the image, and its ink


def open_demo(cache: Cache, task: str = CLASSIFICATION) -> Hold:
    """Hold a cache entry with the task's data in its folder `demo`."""
    key = entry_key("demo", [_VERSION, PER_CLASS, SIZE, *[task] * (task != CLASSIFICATION)])
    return cache.get(key, lambda entry: write_demo(entry / "demo", task), lambda: _MAX_BYTES)


def write_demo(folder: Path, task: str = CLASSIFICATION) -> None:
    """Draw the demo for `task` into `folder`.

    For segmentation, a digit's strokes are its mask. For findings, four digits share a canvas.
    """
    drawn = list(_digits())
    files = {
        f"{domain}/{digit}/{number:02}.png": pair[0] for (domain, digit, number), pair in drawn
    }
    if task == SEGMENTATION:
        files = {}
        for (domain, digit, number), (image, ink) in drawn:
            files[f"{domain}/images/{digit}-{number:02}.png"] = image
            files[f"{domain}/masks/{digit}-{number:02}.png"] = ink.point(lambda v: 255 * (v > 127))
    if task == MULTILABEL:
        files, rows = {}, ["path,labels,domain"]
        for domain, number, canvas, digits in _canvases({key: pair[0] for key, pair in drawn}):
            files[f"{domain}/{number:03}.png"] = canvas
            rows.append(f"{domain}/{number:03}.png,{'|'.join(map(str, digits))},{domain}")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "labels.csv").write_text("\n".join(rows))
    for name, image in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)


def _digits() -> Iterator[tuple[Key, Drawn]]:
    from sklearn.datasets import load_digits, load_sample_images

    digits = load_digits()
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    for digit in range(10):
        rng = derive_rng("demo", digit)
        written = rng.permutation(digits.images[digits.target == digit])
        for number in range(PER_CLASS):
            images = {
                "handwritten": (ink := _handwritten(written[number]), ink),
                "printed": _printed(digit, rng),
                "photo": _photo(written[PER_CLASS + number], photos[number % 2], rng),
                "outline": _outline(digit, rng),
            }
            yield from (((domain, digit, number), drawn) for domain, drawn in images.items())


def _canvases(images: dict[Key, Image.Image]) -> Iterator[tuple[str, int, Image.Image, list[int]]]:
    """Yield canvases of four digits from 0 to 4, each with its domain, number and digits."""
    for domain in sorted({key[0] for key in images}):
        rng = derive_rng("canvases", domain)
        for number in range(10 * PER_CLASS):
            canvas, digits = (
                Image.new("RGB", (2 * SIZE, 2 * SIZE)),
                rng.integers(5, size=4).tolist(),
            )
            for place, digit in enumerate(digits):
                image = images[domain, digit, int(rng.integers(PER_CLASS))]
                canvas.paste(image, (SIZE * (place % 2), SIZE * (place // 2)))
            yield domain, number, canvas.reduce(2), sorted(set(digits))


def _handwritten(ink: np.ndarray) -> Image.Image:
    """Enlarge an 8 x 8 digit with values up to 16 to light strokes on black."""
    small = Image.fromarray((ink * 255 / 16).astype(np.uint8))
    smooth = small.resize((44, 50), Image.Resampling.BICUBIC)
    sharp = smooth.point(lambda value: min(255, max(0, (value - 80) * 3)))
    return ImageOps.expand(sharp, ((SIZE - 44) // 2, (SIZE - 50) // 2))


def _photo(ink: np.ndarray, photo: Image.Image, rng: np.random.Generator) -> Drawn:
    left, top = (int(rng.integers(side - 2 * SIZE)) for side in photo.size)
    patch = photo.crop((left, top, left + 2 * SIZE, top + 2 * SIZE)).reduce(2)
    colour = (20, 20, 90) if np.asarray(patch).mean() > 128 else (255, 245, 160)
    patch.paste(colour, mask=(strokes := _handwritten(ink)))
    return patch, strokes


def _printed(digit: int, rng: np.random.Generator) -> Drawn:
    paper = Image.new("RGB", (SIZE, SIZE), tuple(rng.integers(225, 256, 3).tolist()))
    paper.paste(tuple(rng.integers(0, 70, 3).tolist()), mask=(ink := _glyph(digit, _FONTS, rng)))
    return paper, ink


def _outline(digit: int, rng: np.random.Generator) -> Drawn:
    board = Image.new("RGB", (SIZE, SIZE), (10, int(rng.integers(40, 90)), 150))
    board.paste((190, 255, 255), mask=(ink := _glyph(digit, _BOLD_FONTS, rng, hollow=True)))
    return board, ink


def _glyph(
    digit: int, fonts: tuple[str, ...], rng: np.random.Generator, *, hollow: bool = False
) -> Image.Image:
    import matplotlib

    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{rng.choice(fonts)}.ttf")
    font = ImageFont.truetype(path, int(rng.integers(46, 58)))
    mask = Image.new("L", (SIZE, SIZE))
    x, y = (SIZE / 2 + rng.uniform(-3, 3, 2)).tolist()
    ImageDraw.Draw(mask).text(
        (x, y),
        str(digit),
        fill=0 if hollow else 255,
        font=font,
        anchor="mm",
        stroke_width=2 if hollow else 0,
        stroke_fill=255,
    )
    return mask.rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC)
