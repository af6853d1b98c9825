import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as TF

from scope_flwr.training.augment import Augmentation, augment
from scope_flwr.training.batches import AHEAD, epoch_batches, prefetch, to_pixels

RAW = torch.randint(90, 150, (6, 12, 12, 3), generator=torch.Generator().manual_seed(0)).byte()


def augmented(*options):
    draws = Augmentation(*options).draw(len(RAW), np.random.default_rng(0))
    return augment(RAW, torch.tensor(draws))


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ((1, 0, 0, 0), lambda pixels: pixels),
        ((1, 1, 0, 0), TF.horizontal_flip),
        ((1, 0, 0, 1), lambda pixels: TF.rgb_to_grayscale(pixels, 3)),
    ],
)
def test_nothing_flip_and_greyscale_match_torchvision(options, reference):
    torch.testing.assert_close(augmented(*options), reference(to_pixels(RAW)), atol=1e-3, rtol=0)


def test_a_crop_and_a_colour_change_match_torchvision():
    brightness, contrast = 1.2, 0.7
    matrix = (brightness * contrast * np.eye(3)).flatten()
    draws = torch.tensor([[0.5, 0.5, -0.5, 0.5, *matrix, brightness * (1 - contrast)]] * 6).float()
    expected = TF.resized_crop(to_pixels(RAW), 6, 0, 6, 6, [12, 12])
    expected = TF.adjust_contrast(TF.adjust_brightness(expected, brightness), contrast)
    # At the crop's edge ours reads the neighbouring pixels, where torchvision repeats the last.
    inner = np.s_[..., 1:-1, 1:-1]
    torch.testing.assert_close(augment(RAW, draws)[inner], expected[inner], atol=2e-3, rtol=0)


def test_crops_have_the_stated_area_and_stay_inside():
    draws = Augmentation(0.7, 0.5, 0.4, 0.1).draw(2000, np.random.default_rng(0))
    size, centre = np.abs(draws[:, :2]), np.abs(draws[:, 2:4])
    assert (size.prod(1).min(), size.prod(1).max()) == pytest.approx((0.7, 1), abs=1e-3)
    assert (size + centre).max() <= 1 + 1e-6
    assert (draws[:, 0] < 0).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("count", "shape"), [(1, (1, 1)), (5, (1, 5)), (9, (2, 8)), (16, (2, 8))])
def test_an_epoch_has_every_image_in_batches_of_one_size(count, shape):
    batches = epoch_batches(count, 8, np.random.default_rng(0))
    assert batches.shape == shape and set(batches.flat) == set(range(count))
    assert all(len(set(batch)) == len(batch) for batch in batches)


def test_prefetching_keeps_the_order_and_holds_only_a_few_batches():
    read = []
    batches = prefetch(np.arange(50)[:, None], lambda b: read.append(b) or [b], torch.device("cpu"))
    for number, (batch,) in enumerate(batches):
        assert batch.item() == number and len(read) <= number + 1 + AHEAD
    assert len(read) == 50
