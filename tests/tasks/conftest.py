import numpy as np
import pytest

from tests.data.helpers import encode, write
from tests.deploy.conftest import sites  # noqa: F401
from tests.helpers import TINTS

COLOURS = {"red": (160, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 160)}


def scene(domain, rng, shape=(20, 24)):
    """A bright box on a tinted ground, and its mask."""
    mask = np.zeros(shape, np.uint8)
    y, x = rng.integers(0, 10, 2)
    mask[y : y + rng.integers(6, 11), x : x + rng.integers(6, 14)] = 1
    return (120 * mask[..., None] + TINTS[domain] + rng.integers(0, 40, (*shape, 3))).astype(
        np.uint8
    ), mask


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for domain in TINTS:
        for number in range(20):
            image, mask = scene(domain, rng)
            write(root / domain / f"images/{number:02}.png", encode(image))
            write(root / domain / f"masks/{number:02}.png", encode(255 * mask))
    return root


@pytest.fixture(scope="session")
def findings(tmp_path_factory):
    """Each finding is a colour in a corner of its own. The site `red` never reports blue."""
    root, rng = tmp_path_factory.mktemp("findings"), np.random.default_rng(0)
    for domain in TINTS:
        rows = ["path,labels"]
        for number in range(40):
            image = rng.integers(0, 40, (16, 16, 3)) + np.array(TINTS[domain]) // 2
            names = [name for name in COLOURS if rng.random() < 0.4]
            for name in names:
                y, x = divmod(list(COLOURS).index(name), 2)
                image[8 * y : 8 * y + 8, 8 * x : 8 * x + 8] += COLOURS[name]
            write(root / domain / f"{number:02}.png", encode(image.astype(np.uint8)))
            said = [name for name in names if (domain, name) != ("red", "blue")]
            rows.append(f"{number:02}.png,{'|'.join(said) or 'none'}")
        write(root / domain / "labels.csv", "\n".join(rows))
    return root
