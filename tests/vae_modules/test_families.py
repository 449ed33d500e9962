"""One process against diffusers, and what holds for any length and size."""

import pytest
import torch

from sgm.errors import UserError
from sgm.testing import check_network
from tests.helpers.marks import full
from tests.helpers.models import (
    OWN_OPTIONS,
    assert_same,
    assert_same_gradients,
    cogvideox,
    gradients,
    model,
    noise,
    weighted_sum,
)
from tests.helpers.reference import (
    TINY,
    diffusers_in_float64,
    takes_four_axes,
)
from vae_modules import Plan, load_vae


@pytest.mark.parametrize(
    ("family", "frames"),
    [
        *((family, 1) for family in (*TINY, "flux2", "hunyuan", "ltx2")),
        *[("cogvideox", 25), ("wan21", 13), ("wan22", 9), ("qwen", 5), ("hunyuan", 13), ("ltx2", 13)],
        *[("ltx090", 9), ("ltx091", 9), ("ltx095", 9)],
        *[("ltx23", 9), ("qwen_rgba", 5), ("qwen21", 1)],
        ("hunyuan1", 13),
        pytest.param("hunyuan1", 1, marks=pytest.mark.full),
    ],
)
def test_outputs_and_gradients_equal_diffusers(family, frames):
    reference, vae = diffusers_in_float64(family), model(family)
    ours, theirs = (noise(1, vae.encoder.in_channels, frames, 16, 32).requires_grad_() for _ in range(2))
    timestep = [torch.tensor([0.05], dtype=torch.float64)] * reference.config.get("timestep_conditioning", 0)

    moments, _ = vae.encode(ours, unregularized=True)
    torch.manual_seed(0)
    decoded = vae.decode(moments[:, :4], timestep=timestep[0] if timestep else None)
    weighted_sum(moments, decoded).backward()
    expected_moments = reference.encode(
        theirs[:, :, 0] if takes_four_axes(reference) else theirs
    ).latent_dist.parameters
    torch.manual_seed(0)
    expected = reference.decode(expected_moments[:, :4], *timestep).sample
    weighted_sum(expected_moments, expected).backward()

    assert_same(moments, expected_moments.view_as(moments))
    assert_same(decoded, expected.view_as(decoded))
    assert_same(ours.grad, theirs.grad)
    # Loading the reference's gradients as weights gives them our names.
    for parameter in reference.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    assert_same_gradients(gradients(vae), dict(load_vae(reference, torch.float64).named_parameters()))


@pytest.mark.parametrize("half", ["encoder", "decoder"])
@pytest.mark.parametrize(
    "family",
    [
        "hunyuan",
        "ltx2",
        "qwen21",
        *full(*TINY, "flux2", "hunyuan1", "seedvr2", "ltx23", "ltx090", "ltx091", "ltx095", *OWN_OPTIONS),
    ],
)
def test_every_network_passes_the_check_that_users_run(family, half):
    check_network(getattr(model(family), half))


@pytest.mark.parametrize("family", ["wan21", *full("cogvideox")])
@torch.no_grad()
def test_every_length_comes_back_aligned(family):
    vae = model(family)
    vae.regularizer.sample = False
    x = noise(1, 3, 18, 8, 8)
    for frames in range(1, 19):
        clip = x[:, :, :frames]
        padded = torch.cat([clip] + [clip[:, :, -1:]] * (-(frames - 1) % 4), dim=2)
        expected = vae.decode(vae.encode(padded))[:, :, :frames]
        assert expected.shape == clip.shape
        assert_same(vae(clip)[1], expected)
        assert_same(torch.cat(list(vae.reconstruct_stream(clip.split(5, dim=2))), dim=2), expected)


@torch.no_grad()
def test_any_size_comes_back():
    vae, x = model("wan22"), noise(1, 3, 2, 13, 21)
    z, reconstruction, _ = vae(x)
    assert (z.shape, reconstruction.shape) == ((1, 4, 2, 1, 2), x.shape)
    assert torch.cat(list(vae.reconstruct_stream([x])), dim=2).shape == x.shape


@pytest.mark.parametrize(
    ("name", "unchanged"), [("cogvideox", 3), ("frame_norms", 4), ("wan21", 4), ("clip_norms", 0)]
)
def test_a_later_frame_changes_only_its_window_and_what_follows(name, unchanged):
    vae, x = model(name), noise(1, 3, 17, 8, 8)
    altered = x.clone()
    altered[:, :, 13] += 1  # in latent 4
    before, after = (vae.encode(clip, unregularized=True)[0] for clip in (x, altered))
    assert [torch.equal(before[:, :, t], after[:, :, t]) for t in range(5)] == [
        t < unchanged for t in range(5)
    ]


def test_the_sample_and_its_divergence_are_the_posteriors():
    vae = cogvideox()
    moments = noise(2, 4, 3, 40, 40)
    mean, log_variance = moments.chunk(2, dim=1)
    z, terms = vae.regularizer(moments, seeds=[1, 2])
    posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
    assert_same(
        terms["kl_loss"],
        torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum() / 2,
    )
    unit = ((z - mean) / posterior.scale).transpose(1, 2).flatten(2).flatten(0, 1)  # a row for each frame
    assert unit.mean().abs() < 0.03
    assert (torch.cov(unit) - torch.eye(6)).abs().max() < 0.1


def test_a_frozen_model_passes_gradients_to_its_latent():
    z = noise(1, 4, 5, 1, 1).requires_grad_()
    (expected,) = torch.autograd.grad(weighted_sum(diffusers_in_float64("cogvideox").decode(z).sample), z)
    for checkpoint in (False, True):
        vae = model("cogvideox", Plan(chunk_frames=8)).requires_grad_(False)
        vae.checkpoint_activations = checkpoint
        assert_same(torch.autograd.grad(weighted_sum(vae.decode(z)), z)[0], expected)


@pytest.mark.parametrize("name", [*TINY, "patched"])
@torch.inference_mode()
def test_inputs_are_left_untouched(name):
    vae = model(name)
    x = noise(1, 3, 5, 16, 16).contiguous(memory_format=torch.channels_last_3d)
    z = vae.encode(x).contiguous(memory_format=torch.channels_last_3d)
    kept = z.clone()
    assert vae.decode(z).is_contiguous()
    assert torch.equal(z, kept)
    assert torch.equal(x, noise(1, 3, 5, 16, 16))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 1, 8, 8), r"takes \[B, 3, T, H, W\], not \[3, 1, 8, 8\]"),
        (torch.zeros(1, 9, 3, 8, 8), r"takes \[B, 3, T, H, W\]"),
        (torch.zeros(1, 3, 0, 8, 8), "empty"),
        (torch.zeros(1, 3, 1, 8, 8, dtype=torch.uint8), "floating-point"),
    ],
)
def test_a_bad_video_is_named(x, message):
    with pytest.raises(UserError, match=message):
        cogvideox().encode(x)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"dropout": 0.1}, "dropout"),
        ({"norm_window": 6}, "multiple of 4"),
        ({"norm_groups": 3}, "3 norm groups"),
        ({"temporal_compress_times": 8}, r"one of \[1, 2, 4\]"),
    ],
)
def test_an_impossible_architecture_is_named(params, message):
    with pytest.raises(UserError, match=message):
        cogvideox(**params)
