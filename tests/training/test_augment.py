import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage

from scope_flwr.config import resolve
from scope_flwr.config.library import conf
from scope_flwr.config.policies import Policy
from scope_flwr.errors import ScopeError
from scope_flwr.federation.methods import check_method
from scope_flwr.store.model_file import load_model
from scope_flwr.training.augment import Augmentation, augment
from scope_flwr.training.batches import Images, to_pixels
from scope_flwr.training.colour_cue import TO_YIQ, colour_cue
from scope_flwr.training.image_changes import Optics, Stain, Texture
from tests.helpers import ROOT, same, tensors

POLICIES = list(conf("augment"))
NOISE = np.random.default_rng(0).integers(60, 200, (60, 16, 16, 3), dtype=np.uint8)
LABELS = np.arange(60) % 3
OWN = """
def darker(images, masks=None):
    return images / 2 if masks is None else (images.flip(3), masks.flip(2))
def smaller(images):
    return images[:, :, 1:]
def forgetful(images, masks):
    return images
number = 3
"""


def images_of(raw, labels=LABELS):
    return Images(raw, np.arange(len(raw)), labels)


def applied(raw, targets=None, site=None, **given):
    augmentation = Augmentation.of(resolve(given), site)
    draws = torch.tensor(augmentation.draw(len(raw), np.random.default_rng(0)))
    targets = torch.zeros(len(raw)) if targets is None else torch.tensor(targets)
    return augmentation(torch.tensor(raw), draws, targets)


def with_dots():
    """The class is the colour of a small dot, on a background of any grey."""
    raw = NOISE[..., :1].repeat(3, axis=3)
    raw[:, 7:9, 7:9] = 255 * np.eye(3, dtype=np.uint8)[LABELS, None, None]
    return raw


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_gives_seeded_pixels_in_range(name):
    first, second = (applied(NOISE, site=images_of(NOISE), augment=name)[0] for _ in range(2))
    assert torch.equal(first, second) and 0 <= first.min() < first.max() <= 1
    assert torch.allclose(first, to_pixels(torch.tensor(NOISE)), atol=1e-3) == (name == "none")


@pytest.mark.parametrize("name", POLICIES)
def test_the_four_keys_turn_everything_off_but_a_microscopes_turns(name):
    off = {"crop_min_area": 1, "flip_prob": 0, "color_jitter": 0, "greyscale_prob": 0}
    pixels = applied(NOISE, site=images_of(NOISE), augment=name, **off)[0]
    is_plain = torch.allclose(pixels, to_pixels(torch.tensor(NOISE)), atol=1e-3)
    assert is_plain == (name != "microscopy")


@pytest.mark.parametrize(
    ("name", "flips"), [("general", False), ("radiology", False), ("photos", True)]
)
def test_only_some_policies_swap_left_and_right(name, flips):
    masks = np.zeros((200, 16, 16), np.int64)
    masks[:, :, 8:] = 1
    found = applied(np.zeros((200, 16, 16, 3), np.uint8), masks, augment=name)[1].float()
    assert (found[:, :, :8].mean((1, 2)) > found[:, :, 8:].mean((1, 2))).any() == flips


@pytest.mark.parametrize("name", POLICIES)
def test_masks_move_with_their_images(name):
    masks = np.random.default_rng(0).integers(0, 2, (12, 4, 4)).repeat(16, 1).repeat(16, 2)
    raw = (255 * masks[..., None]).repeat(3, axis=3).astype(np.uint8)
    pixels, moved = applied(raw, masks, augment=name, color_jitter=0)
    assert ((pixels[:, 0] > 0.5) == moved).float().mean() > 0.995


def test_a_quarter_turn_by_hand():
    raw = torch.tensor(NOISE[:1])
    draws = torch.tensor([[1, 1, 0, 0, *np.eye(3).ravel(), 0, np.pi / 2]]).float()
    torch.testing.assert_close(augment(raw, draws), to_pixels(raw).rot90(1, (2, 3)))


def test_a_stain_of_twice_the_density_squares_the_light():
    drawn = torch.tensor([[*(2 * np.eye(3)).ravel(), 0, 0, 0]]).float()
    found = Stain(1).apply(torch.full((1, 3, 2, 2), 0.49), drawn)
    torch.testing.assert_close(found, torch.full_like(found, 0.5**2 * 1.02 - 0.02))


def test_a_full_blur_is_two_box_filters():
    pixels = to_pixels(torch.tensor(NOISE[:1]))
    expected = ndimage.uniform_filter(pixels, (1, 1, 3, 3))
    expected = ndimage.uniform_filter(expected, (1, 1, 3, 3)) ** 2
    found = Optics(1).apply(pixels, torch.tensor([[1.0, 2]]))
    np.testing.assert_allclose(found[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-5)


def test_an_images_texture_owes_nothing_to_the_others_in_its_batch():
    pixels, change = to_pixels(torch.tensor(NOISE[:4])), Texture(1)
    drawn = torch.tensor(change.draw(4, np.random.default_rng(0))).float()
    together = change.apply(pixels, drawn)
    torch.testing.assert_close(change.apply(pixels[2:3], drawn[2:3]), together[2:3])
    assert (together - pixels).abs().mean() > 0.02


def test_radiographs_stay_grey():
    pixels = applied(NOISE[..., :1].repeat(3, axis=3), augment="radiology")[0]
    assert pixels.std(dim=1).max() < 2e-3


def test_the_cue_is_high_only_where_colour_tells_the_class():
    grey = (NOISE[..., :1] + 25 * LABELS[:, None, None, None]).repeat(3, axis=3).astype(np.uint8)
    assert colour_cue(images_of(with_dots())) > 0.95
    assert colour_cue(images_of(NOISE)) < 0.2 and colour_cue(images_of(grey)) < 0.05
    assert colour_cue(images_of(NOISE, np.zeros(60, int))) == 0


@pytest.mark.parametrize("tells", [True, False])
def test_the_default_keeps_hues_where_they_tell_the_class(tells):
    red = np.broadcast_to(np.array([200, 60, 60], np.uint8), (300, 16, 16, 3)).copy()
    site = images_of(with_dots() if tells else NOISE[..., :1].repeat(3, axis=3))
    chroma = applied(red, site=site)[0].mean((2, 3)).numpy() @ TO_YIQ[1:].T
    turned = np.angle((chroma @ [1, 1j]) / (TO_YIQ[1:] @ red[0, 0, 0] @ [1, 1j]), deg=True)
    assert (np.abs(turned).max() < 45) == tells


def test_what_a_user_gives_wins_over_the_policy():
    settings = resolve({"augment": "microscopy", "flip_prob": 0, "color_jitter": 0.025})
    assert (settings.flip_prob, settings.crop_min_area) == (0, 0.4)
    usual = Policy.of(resolve({"augment": "microscopy"}))
    assert Policy.of(settings) == dataclasses.replace(usual, stain=0.5, optics=0.5)


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OWN)
    return tmp_path / "mine.py"


def test_a_users_function_is_all_that_augments(own):
    plain = to_pixels(torch.tensor(NOISE))
    pixels = applied(NOISE, augment="mine.py:darker")[0]
    torch.testing.assert_close(pixels, plain / 2, atol=1e-3, rtol=0)
    masks = NOISE[..., 0].astype(np.int64)
    assert applied(NOISE, masks, augment="mine.py:darker")[1].tolist() == masks[..., ::-1].tolist()


def test_it_trains_and_its_model_needs_neither_the_file_nor_its_path(own, run):
    folder = run(augment="mine.py:darker", select_by="last")
    assert not same(tensors(folder), tensors(run(augment="none", select_by="last")))
    own.unlink()
    assert load_model(folder.model)[1].run_settings().augment == "mine.py:darker"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("microscope", "Did you mean 'microscopy'"),
        ("absent.py:darker", "absent.py"),
        ("mine.py:lighter", "has no 'lighter'"),
        ("mine.py:number", "is not a function"),
        ("no_such_module:darker", "cannot be imported"),
    ],
)
def test_a_wrong_name_is_refused_before_the_run(own, name, message):
    with pytest.raises(ScopeError, match=message):
        check_method(resolve({"augment": name}))


def test_a_wrong_answer_is_named(own):
    with pytest.raises(ScopeError, match=r"not a torch.float32 tensor of shape \(60, 3, 15, 16\)"):
        applied(NOISE, augment="mine.py:smaller")
    with pytest.raises(ScopeError, match=r"must return \(images, masks\)"):
        applied(NOISE, NOISE[..., 0], augment="mine.py:forgetful")


@pytest.mark.parametrize("name", ["mine.py:darker", "os:abort"])
def test_a_deployed_site_imports_nothing_that_a_run_names(own, name):
    with pytest.raises(ScopeError, match="runs only what it has installed"):
        resolve({"augment": name, "sites": "a+b+c"})


def test_an_installed_one_goes_by_its_name_in_a_deployment(own, monkeypatch):
    (package := own.with_name("mine-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[scope_flwr.augmentations]\ndusk = mine:darker\n")
    monkeypatch.syspath_prepend(own.parent)
    assert applied(NOISE, augment="dusk", sites="a+b+c")[0].max() < 0.4


def test_the_example_hides_a_square_of_its_settings_size_in_images_and_masks_alike():
    given = {"augment": f"{ROOT}/examples/extensions/augmentation.py:Cutout"}
    pixels, masks = applied(
        0 * NOISE, 0 * NOISE[..., 0].astype(np.int64), cutout_side=0.25, **given
    )
    assert torch.equal(pixels[:, 0] == 0.5, masks == 255)
    assert (masks == 255).sum(dim=(1, 2)).tolist() == [4 * 4] * 60
    with pytest.raises(ScopeError, match="cutout_side"):
        resolve(given | {"cutout_side": 2})


def test_a_sites_cue_is_measured_once_but_not_taken_for_another_sites(tmp_path):
    np.save(tmp_path / "pixels.npy", np.concatenate([with_dots(), NOISE]))
    dots, noise = (
        Images.cached(tmp_path / "pixels.npy", np.arange(60) + n, LABELS) for n in (0, 60)
    )
    assert colour_cue(dots) > 0.9 > 0.3 > colour_cue(noise)
    assert colour_cue(dataclasses.replace(dots, pixels=None)) > 0.9
