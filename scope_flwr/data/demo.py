"""Four digit domains made from what scikit-learn and matplotlib ship."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from scope_flwr.data.cache import Cache, Hold, entry_key
from scope_flwr.seeding import derive_rng

PER_CLASS = 12
SIZE = 64
_VERSION = 1  # raise it when the drawing changes
_MAX_BYTES = 2_000_000
_FONTS = (
    *("DejaVuSans", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral"),
    *("DejaVuSerif-Italic", "DejaVuSans-Oblique"),
)
_BOLD_FONTS = ("DejaVuSans-Bold", "DejaVuSerif-Bold", "DejaVuSansMono-Bold", "STIXGeneralBol")


def open_demo(cache: Cache) -> Hold:
    """Hold a cache entry whose `demo` folder is laid out as <domain>/<class>/<image>."""
    key = entry_key("demo", [_VERSION, PER_CLASS, SIZE])
    return cache.get(key, lambda entry: write_demo(entry / "demo"), lambda: _MAX_BYTES)


def write_demo(folder: Path) -> None:
    from sklearn.datasets import load_digits, load_sample_images

    digits = load_digits()
    photos = [Image.fromarray(photo) for photo in load_sample_images().images]
    for digit in range(10):
        rng = derive_rng("demo", digit)
        written = rng.permutation(digits.images[digits.target == digit])
        for number in range(PER_CLASS):
            images = {
                "handwritten": _handwritten(written[number]),
                "printed": _printed(digit, rng),
                "photo": _photo(written[PER_CLASS + number], photos[number % 2], rng),
                "outline": _outline(digit, rng),
            }
            for domain, image in images.items():
                path = folder / domain / str(digit) / f"{number:02}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                image.save(path)


def _handwritten(ink: np.ndarray) -> Image.Image:
    """Enlarge an 8 x 8 digit with values up to 16 to light strokes on black."""
    small = Image.fromarray((ink * 255 / 16).astype(np.uint8))
    smooth = small.resize((44, 50), Image.Resampling.BICUBIC)
    sharp = smooth.point(lambda value: min(255, max(0, (value - 80) * 3)))
    return ImageOps.expand(sharp, ((SIZE - 44) // 2, (SIZE - 50) // 2))


def _photo(ink: np.ndarray, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    left, top = (int(rng.integers(side - 2 * SIZE)) for side in photo.size)
    patch = photo.crop((left, top, left + 2 * SIZE, top + 2 * SIZE)).reduce(2)
    colour = (20, 20, 90) if np.asarray(patch).mean() > 128 else (255, 245, 160)
    patch.paste(colour, mask=_handwritten(ink))
    return patch


def _printed(digit: int, rng: np.random.Generator) -> Image.Image:
    paper = Image.new("RGB", (SIZE, SIZE), tuple(rng.integers(225, 256, 3).tolist()))
    paper.paste(tuple(rng.integers(0, 70, 3).tolist()), mask=_glyph(digit, _FONTS, rng))
    return paper


def _outline(digit: int, rng: np.random.Generator) -> Image.Image:
    board = Image.new("RGB", (SIZE, SIZE), (10, int(rng.integers(40, 90)), 150))
    board.paste((190, 255, 255), mask=_glyph(digit, _BOLD_FONTS, rng, hollow=True))
    return board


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
