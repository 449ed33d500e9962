"""An image VAE whose activations pass float16's range computes in float32, however float16 is asked for."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.sampling import frames_of, make_clip, run
from vae_modules import load_vae


@pytest.fixture(scope="module")
@torch.no_grad()
def reference():
    """As in SDXL's, the weights fit float16 and the activations between the blocks do not."""
    model = tiny_diffusers_model("image", scaling_factor=0.13025)
    for conv in (model.encoder.conv_in, model.decoder.conv_in):
        conv.weight *= 6e4 / conv.weight.abs().max()
    return model


def video():
    return torch.rand(1, 3, 1, 16, 16, generator=torch.Generator().manual_seed(0)) * 2 - 1


@torch.no_grad()
def assert_in_range(vae, reference, dtype=torch.float16):
    z, decoded = (
        vae.encode(video().half(), sample=False),
        vae.decode(20 * video()[:, :1].expand(1, 4, 1, 16, 16)),
    )
    assert z.dtype == decoded.dtype == vae.dtype == dtype
    assert relative_error(z[:, :, 0], reference.encode(video()[:, :, 0]).latent_dist.mean) < 2e-3
    assert (
        relative_error(decoded[:, :, 0], reference.decode(20 * video()[:, :1, 0].expand(1, 4, 16, 16)).sample)
        < 2e-3
    )


def test_every_cast_keeps_it_in_range(reference):
    assert (
        not copy.deepcopy(reference).half().encode(video()[:, :, 0].half()).latent_dist.mean.isfinite().all()
    )
    assert_in_range(load_vae(reference, torch.float16), reference)
    assert_in_range(load_vae(reference).half().cpu(), reference)
    assert_in_range(torch.nn.Sequential(load_vae(reference)).to("cpu", torch.float16)[0], reference)
    assert_in_range(load_vae(reference).half().float(), reference, torch.float32)
    assert load_vae(reference).half().bfloat16().last_layer.dtype == torch.bfloat16


def test_training_in_float16_does_too(reference):
    vae = load_vae(reference).train()
    with torch.autocast("cpu", torch.float16):
        _, reconstruction, _ = vae(video(), seeds=[0])
    torch.testing.assert_close(reconstruction, vae(video(), seeds=[0])[1])
    reconstruction.square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in vae.parameters())


def test_the_command_and_a_file_of_weights_alone_do_too(reference, tmp_path):
    vae, clip = load_vae(reference), make_clip(tmp_path / "in.mp4", frames=1)
    save_file(vae.state_dict(), tmp_path / "vae.safetensors")
    assert_in_range(load_vae(tmp_path / "vae.safetensors", torch.float16, config=vae.architecture), reference)
    reference.save_pretrained(tmp_path / "vae")
    flags = {"load": tmp_path / "vae", "dtype": "float16"}
    run(task="encode", input=clip, output=tmp_path / "z.safetensors", **flags)
    run(task="decode", input=tmp_path / "z.safetensors", output=tmp_path / "out.mp4", lossless=True, **flags)
    expected = reference(frames_of(clip).transpose(0, 1)).sample.transpose(0, 1).clamp(-1, 1)
    assert relative_error(frames_of(tmp_path / "out.mp4"), expected) < 0.02
    run(task="export", output=tmp_path / "half", **flags)
    exported = load_file(tmp_path / "half" / "diffusion_pytorch_model.safetensors")
    assert {weight.dtype for weight in exported.values()} == {torch.float16}


@pytest.mark.parametrize(
    ("config", "computes_in"),
    [
        ({"scaling_factor": 0.13025}, torch.float32),
        ({"scaling_factor": 0.13025, "force_upcast": False}, torch.float16),
        ({}, torch.float16),
        ({"force_upcast": True}, torch.float32),
    ],
)
def test_the_config_decides_and_stable_diffusions_stays_in_float16(config, computes_in, saved):
    _, folder = saved("image")
    stored = json.loads((folder / "config.json").read_text())
    del stored["force_upcast"], stored["scaling_factor"]
    (folder / "config.json").write_text(json.dumps(stored | config))
    assert load_vae(folder, torch.float16).last_layer.dtype == computes_in


def test_an_export_does_not_inherit_the_range_of_the_weights_that_it_replaces(reference, saved):
    _, folder = saved("image", scaling_factor=0.13025, force_upcast=False)
    vae = load_vae(reference)
    vae.source_config = {}  # as from a single file
    vae.save_pretrained(folder)
    assert type(reference).load_config(folder)["force_upcast"] is True
    assert_in_range(load_vae(folder, torch.float16), reference)
