"""FSQ, and that it or a user's regulariser is applied on every path."""

import itertools

import pytest
import torch

from sgm.errors import UserError
from tests.helpers.models import assert_same, cogvideox, noise
from tests.helpers.weights import Quantiser, quantised
from vae_modules import load_vae
from vae_modules.regularizers import DiagonalGaussianRegularizer, FSQRegularizer

FSQ = "vae_modules.regularizers.FSQRegularizer"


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


def fsq_model(double_z=True, levels=(8, 5)):
    config = cogvideox().architecture
    config["params"]["encoder_config"]["params"]["double_z"] = double_z
    config["params"]["regularizer_config"] = {"target": FSQ, "params": {"levels": list(levels)}}
    return load_vae(None, torch.float64, config=config)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("levels", [[8, 5, 3], [2, 2], [256, 255]])
def test_tokens_number_every_code_once(levels, dtype):
    fsq = FSQRegularizer(levels)
    values = [[(digit - count // 2) / (count // 2) for digit in range(count)] for count in levels]
    codes = torch.tensor([code[::-1] for code in itertools.product(*values[::-1])], dtype=torch.float64)
    codes, tokens = codes.T[None, :, None, None].to(dtype), torch.arange(fsq.codebook_size).view(1, 1, 1, -1)
    assert torch.equal(fsq.from_tokens(tokens, dtype), codes)
    assert torch.equal(fsq.to_tokens(codes), tokens)


def test_fsq_reaches_every_code_and_passes_gradients_straight_through():
    fsq, x = FSQRegularizer([8, 5, 2]), (2 * noise(1, 3, 4, 32, 32)).requires_grad_()
    z, terms = fsq(x)
    assert fsq.to_tokens(z).unique().tolist() == list(range(80)) and not terms
    assert torch.equal(fsq.from_tokens(fsq.to_tokens(z), z.dtype), z)
    assert torch.equal(z[:, 1], (2 * x[:, 1].tanh()).round() / 2)
    z.sum().backward()
    assert_same(x.grad[:, 1], 1 - x[:, 1].detach().tanh().square())


@pytest.mark.parametrize("double_z", [True, False])
@torch.no_grad()
def test_fsq_is_applied_on_every_path(double_z):
    vae, x = fsq_model(double_z), noise(1, 3, 17, 8, 8)
    moments = vae.encode(x, unregularized=True)[0]
    expected, streamed = FSQRegularizer([8, 5])(moments[:, :2])[0], []
    frames = list(vae.reconstruct_stream(x.split(4, dim=2), streamed.append))
    chunks = list(vae.encode_stream(x.split(4, dim=2)))
    for z in (
        vae.encode(x),
        vae(x)[0],
        vae.regularize(moments),
        torch.cat(streamed, 2),
        torch.cat(chunks, 2),
    ):
        assert torch.equal(z, expected)
    assert_same(torch.cat(frames, dim=2), vae.decode(expected))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FSQRegularizer([8, 1]), "from 2 to 256"),
        (lambda: FSQRegularizer(8), "such as"),
        (lambda: FSQRegularizer([256] * 8), "64-bit"),
        (lambda: fsq_model(levels=[8, 5, 5]), "3 levels, but the decoder takes 2"),
        (lambda: cogvideox(double_z=False), "DiagonalGaussianRegularizer needs 4"),
        (lambda: FSQRegularizer([8, 5]).from_tokens(torch.full((1, 1, 1, 1), 40)), "token 40.*0 to 39"),
        (lambda: FSQRegularizer([8, 5]).from_tokens(torch.zeros(1, 1, 1, 1)), "must be integers"),
        (lambda: FSQRegularizer([8, 5]).to_tokens(torch.zeros(1, 3, 1, 1, 1)), r"must be \[B, 2,"),
    ],
)
def test_mistakes_with_fsq_are_named(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()
