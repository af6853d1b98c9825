import pytest
import torch

from scope_flwr.algorithms.layout import decoder_shapes
from scope_flwr.models.decoder import Decoder


def inputs():
    torch.manual_seed(0)
    return torch.randn(2, 2, 2, 12), torch.rand(2, 3, 28, 28)


@pytest.fixture(params=["light", "deep"])
def decoder(request):
    return Decoder(decoder_shapes(12, 8, 3, request.param == "deep"))


def test_a_new_decoder_adds_nothing_at_the_images_size(decoder):
    assert torch.equal(decoder(*inputs()), torch.zeros(2, 3, 28, 28))


def test_an_image_and_its_negative_are_outlined_alike(decoder):
    features, pixels = inputs()
    torch.nn.init.normal_(decoder["out"].weight)
    logits = decoder(features, pixels)
    torch.testing.assert_close(decoder(features, 1 - pixels), logits, atol=1e-3, rtol=0)
    assert not torch.allclose(decoder(features, pixels.flip(0)), logits, atol=1e-2)
