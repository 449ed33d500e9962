"""The fast paths' accuracy on real video through trained weights, whose activations are not noise-like."""

import itertools

import pytest
import torch

from benchmarks.footage import excerpt, real_clip
from sgm.data import ClipDataset, load_batches
from tests.helpers.reference import random_diffusers_model, relative_error
from vae_modules import load_vae


def train(vae, steps, rate, size):
    clips = ClipDataset([real_clip("bikes")], num_frames=5, size=size, short_sides=[96], cache_bytes=2**28)
    optimizer = torch.optim.Adam(vae.parameters(), rate)
    for x, _ in itertools.islice(load_batches(clips, 0, 2), steps):
        _, reconstruction, terms = vae(x)
        optimizer.zero_grad()
        ((reconstruction - x.to(vae.device)).abs().mean() + 1e-6 * terms["kl_loss"]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("device", "widths", "steps", "rate", "size"),
    [
        pytest.param("cpu", (64, 64, 64, 64), 60, 1e-3, 16, marks=pytest.mark.full),
        pytest.param("cuda", (128, 256, 256, 512), 100, 1e-4, 64, marks=pytest.mark.gpu),
    ],
)
def test_trained_weights_on_real_video_match_diffusers(device, widths, steps, rate, size, tmp_path):
    depth = 1 if device == "cpu" else 3
    reference = random_diffusers_model(
        "AutoencoderKLCogVideoX", block_out_channels=widths, layers_per_block=depth
    )
    vae, x = (
        load_vae(reference, device=device),
        excerpt(real_clip("carphone_pristine"))[:, :, :9, :64, :64].to(device),
    )
    untrained = relative_error(vae(x)[1], x)
    train(vae.train(), steps, rate, size)
    assert relative_error(vae(x)[1], x) < 0.7 * untrained
    vae.save_pretrained(tmp_path / "trained")

    reference = type(reference).from_pretrained(tmp_path / "trained").to(device)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        moments = reference.encode(x).latent_dist.parameters
        z = moments[:, :16]
        expected = reference.decode(z).sample
        for ours in (load_vae(reference, device=each) for each in {device, "cpu"}):
            assert relative_error(ours.encode(x, unregularized=True)[0].to(device), moments) < 1e-4
            assert (ours.decode(z).to(device) - expected).abs().max() < 1e-4
        if device == "cpu":
            z = z[:, :, :1, :2, :2]  # some CPUs only emulate diffusers' bfloat16
            expected = reference.decode(z).sample
        ours = load_vae(reference, torch.bfloat16, device).decode(z)
        theirs = reference.bfloat16().decode(z.bfloat16()).sample
        assert relative_error(ours, expected) <= 1.5 * relative_error(theirs, expected)
