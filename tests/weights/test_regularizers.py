"""A user's regulariser is applied on every path."""

import pytest
import torch

from tests.core.models import assert_same, cogvideox, noise
from vae_modules.regularizers import DiagonalGaussianRegularizer


def quantised(z):
    return (4 * z).round() / 4


class Quantiser(torch.nn.Module):
    def forward(self, moments, seeds=None, start=0):
        return quantised(moments.chunk(2, dim=1)[0]), {}


class NoisyQuantiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gaussian = DiagonalGaussianRegularizer()

    def forward(self, moments, seeds=None, start=0):
        z, terms = self.gaussian(moments, seeds, start)
        return quantised(z), terms


@pytest.mark.parametrize(
    ("regularizer", "of_mean"),
    [(DiagonalGaussianRegularizer, torch.clone), (Quantiser, quantised), (NoisyQuantiser, quantised)],
)
@torch.no_grad()
def test_the_deterministic_latent_is_the_regularisers(regularizer, of_mean):
    vae, x = cogvideox(), noise(1, 3, 17, 8, 8)
    vae.regularizer = regularizer()
    expected = of_mean(vae.encode(x, unregularized=True)[0][:, :2])
    sampled, generator = vae.encode(x, seeds=[1]), torch.get_rng_state()

    assert torch.equal(vae.encode(x, sample=False), expected)
    assert_same(torch.cat(list(vae.encode_stream(x.split(4, dim=2), sample=False)), dim=2), expected)
    latents = []
    frames = list(vae.reconstruct_stream(x.split(4, dim=2), latents.append))
    assert_same(torch.cat(latents, dim=2), expected)
    assert_same(torch.cat(frames, dim=2), vae.decode(expected))

    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(vae.encode(x, seeds=[1]), sampled)
