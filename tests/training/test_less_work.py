import numpy as np
import pytest
import torch

from scope_flwr.config import resolve
from scope_flwr.models.network import seeded
from scope_flwr.training.course import epoch_by_epoch
from tests.helpers import random_network, same, tensors


@pytest.mark.parametrize(
    ("images", "shape"), [(54, (2, 27)), (33, (2, 17)), (189, (6, 32)), (5, (1, 5))]
)
def test_a_small_site_trains_on_each_image_about_once(images, shape):
    (span,) = epoch_by_epoch(images, resolve({"batch_size": 32}), 1, "a").spans
    assert span.batches.shape == shape and len(np.unique(span.batches)) == images


@pytest.mark.parametrize(
    ("given", "shares"),
    [
        ({"comm": 3}, [0.5, 0.5, 1]),
        ({"comm": 1}, [1]),
        ({"comm": 3, "task": "segmentation"}, [1, 1, 1]),
        ({"comm": 3, "token_keep": 1}, [1, 1, 1]),
    ],
)
def test_the_last_rounds_see_whole_images(given, shares):
    settings = resolve({"token_keep": 0.5} | given)
    assert [
        epoch_by_epoch(9, settings, n + 1, "a").token_keep for n in range(len(shares))
    ] == shares


@pytest.mark.parametrize("given", [{"recipe": "paper"}, {"task": "multilabel"}])
def test_the_published_recipe_and_findings_are_not_thinned(given):
    assert epoch_by_epoch(9, resolve({"comm": 3} | given), 1, "a").token_keep == 1


def test_thinning_keeps_the_class_token_and_distinct_patches_with_their_positions(tiny):
    vit, pixels = random_network(resolve(tiny | {"image_size": 64})).vit, torch.rand(2, 3, 64, 64)
    whole = vit.embed(pixels)
    with seeded(0), vit.thinned(0.25):
        thin = vit.embed(pixels)
    matches = (thin[:, :, None] == whole[:, None]).all(dim=3).nonzero()[:, 2].view(2, 17)
    assert matches[:, 0].tolist() == [0, 0] and all(len(set(row.tolist())) == 17 for row in matches)
    assert matches[0].tolist() != matches[1].tolist()
    assert torch.equal(vit.embed(pixels), whole)


def test_an_image_of_few_patches_is_never_thinned(tiny):
    vit = random_network(resolve(tiny)).vit
    with vit.thinned(0.5):
        assert vit.embed(torch.rand(1, 3, 16, 16)).shape[1] == 1 + 4


def test_it_changes_a_run_that_has_enough_patches(run):
    given = {"image_size": 64, "max_per_class": 2, "select_by": "last", "adapter_blocks": "5"}
    assert not same(tensors(run(**given)), tensors(run(**given, token_keep=1)))
