"""Named loss terms, and the ones that ship."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sgm.errors import UserError
from sgm.training.losses import AutoencoderLoss, LossContext
from sgm.training.precision import MixedPrecision
from sgm.training.settings import DeepSpeedSettings
from sgm.training.terms import RMSELoss, ScaleEquivarianceLoss, TemporalDifferenceLoss, WaveletLoss
from tests.helpers.models import assert_same, cogvideox, noise

TERMS = "sgm.training.terms"
CLIPS, OTHER = noise(2, 3, 5, 16, 24), noise(2, 3, 5, 16, 24, seed=1)


def context(model=None, step=0, latent=None):
    return LossContext(model, MixedPrecision(DeepSpeedSettings(), torch.device("cpu")), step, latent)


def test_the_temporal_term_sees_flicker_alone_and_passes_images():
    term, flicker = TemporalDifferenceLoss(), torch.tensor([0, 1, 0, 1, 0]).view(5, 1, 1)
    assert term(CLIPS, CLIPS + OTHER[:, :, :1], context()).item() == pytest.approx(0)
    assert term(CLIPS, CLIPS + 0.3 * flicker, context()).item() == pytest.approx(0.3)
    image = OTHER[:, :, :1].clone().requires_grad_()
    value = term(CLIPS[:, :, :1], image, context())
    assert value == 0 and not torch.autograd.grad(value, image)[0].any()


@pytest.mark.parametrize("shape", [(5, 16, 24), (1, 7, 9)])
def test_the_wavelet_term_equals_a_bank_of_haar_filters(shape):
    clips, other = noise(2, 3, *shape), noise(2, 3, *shape, seed=1)
    taps = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / 2**0.5
    bank = torch.stack([torch.einsum("t,h,w->thw", *axes) for axes in itertools.product(taps, repeat=3)])
    smooth, errors = torch.stack([clips, other]).reshape(-1, 1, *shape), []
    for _ in range(2):
        padding = [side for length in smooth.shape[:1:-1] for side in (length % 2, 0)]
        bands = F.conv3d(F.pad(smooth, padding, "replicate"), bank[:, None], stride=2)
        smooth = bands[:, :1]
        errors.append(F.l1_loss(*bands[:, 1:].chunk(2)))
    assert_same(WaveletLoss(2)(clips, other, context()), sum(errors) / 2)


@pytest.mark.parametrize(("step", "factor"), [(0, 2), (1, 4), (2, 2)])
def test_scale_equivariance_decodes_the_shrunken_latent(step, factor):
    vae, clips = cogvideox(), noise(1, 3, 4, 18, 35)  # no size is a whole number of latents
    latent = vae.encode(clips, sample=False)
    value = ScaleEquivarianceLoss()(clips, None, context(vae, step, latent))
    decoded = vae.decode(F.avg_pool3d(latent[..., :4, :8], (1, factor, factor)))[:, :, :4]
    expected = F.l1_loss(decoded, F.avg_pool3d(clips[..., :16, :32], (1, factor, factor)))
    assert_same(value, expected)
    assert_same(*(torch.autograd.grad(each, latent)[0] for each in (value, expected)))
    with pytest.raises(UserError, match="needs frames of at least 32x32"):
        ScaleEquivarianceLoss([8])(clips, None, context(vae, step, latent))


def test_rmse_counts_each_clip_by_its_own_root():
    errors = torch.tensor([0.1, 0.9]).view(2, 1, 1, 1, 1)
    assert RMSELoss()(CLIPS + errors, CLIPS).item() == pytest.approx(0.5, abs=1e-3)


def latent_size():
    return lambda clips, reconstruction, context: context.latent.abs().mean()


def per_clip():
    return lambda clips, reconstruction, context: clips.mean((1, 2, 3, 4))


def test_terms_are_weighted_in_the_loss_and_logged_without_their_weights():
    terms = {
        "motion": {"weight": "0.5", "target": f"{TERMS}.TemporalDifferenceLoss"},
        "size": {"target": f"{__name__}.latent_size"},
        "dropped": None,
    }
    total, logged = AutoencoderLoss(terms=terms, pixel_weight=2)(CLIPS, OTHER, {}, context(latent=OTHER))
    expected = {
        "pixel": F.l1_loss(CLIPS, OTHER),
        "motion": F.l1_loss(CLIPS.diff(dim=2), OTHER.diff(dim=2)),
        "size": OTHER.abs().mean(),
    }
    torch.testing.assert_close(logged, expected)
    assert_same(total, 2 * expected["pixel"] + 0.5 * expected["motion"] + expected["size"])


@pytest.mark.parametrize(
    ("name", "block", "message"),
    [
        ("loss", {}, "cannot be named loss"),
        ("train", {}, "cannot be named train"),
        ("a.b", {}, "only letters"),
        ("a", {"weight": -1}, r"terms\.a\.weight is -1"),
        ("a", {"weight": "much"}, r"terms\.a\.weight must be a number"),
        ("a", {"target": "torch.nn.MSELoss"}, "goes in pixel_config"),
        ("a", {"target": f"{__name__}.per_clip"}, r"a returned \[2\]"),
    ],
)
def test_a_faulty_term_is_named(name, block, message):
    with pytest.raises(UserError, match=message):
        AutoencoderLoss(terms={name: {"target": f"{TERMS}.WaveletLoss", **block}})(
            CLIPS, OTHER, {}, context()
        )
