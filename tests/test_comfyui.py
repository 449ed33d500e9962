"""The node, called as ComfyUI's stock nodes call a VAE. Stubs stand in for its two modules."""

import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.paths import ROOT
from tests.helpers.reference import relative_error, tiny_diffusers_model
from vae_modules import load_vae

NODE = ROOT / "integrations" / "comfyui" / "__init__.py"


@pytest.fixture
def node(tmp_path, monkeypatch):
    folders = SimpleNamespace(
        get_filename_list=lambda kind: sorted(path.name for path in tmp_path.iterdir()),
        get_full_path=lambda kind, name: str(tmp_path / name),
    )
    management = SimpleNamespace(
        get_torch_device=lambda: torch.device("cpu"), free_memory=lambda size, device: None
    )
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "comfy", SimpleNamespace(model_management=management))
    with torch.inference_mode():
        yield SimpleNamespace(**runpy.run_path(str(NODE)))


def as_pictures(video):
    return (video.movedim(1, -1) / 2 + 0.5).clamp(0, 1)


def test_a_video_file_loads_and_serves_the_stock_nodes(node, tmp_path):
    reference, loader = tiny_diffusers_model("wan21"), node.NODE_CLASS_MAPPINGS["HaloVAELoader"]
    load_vae(reference).save_pretrained(tmp_path / "wan.safetensors")
    assert loader.INPUT_TYPES()["required"]["vae_name"] == (["wan.safetensors"],)
    (vae,) = getattr(loader(), loader.FUNCTION)(vae_name="wan.safetensors", memory_gib=0.5, dtype="float32")

    frames = torch.rand(10, 18, 24, 4)
    expected = reference.encode(2 * frames[:9, 1:17, :, :3].permute(3, 0, 1, 2)[None] - 1).latent_dist.mean
    latent = vae.encode(frames)
    assert relative_error(latent, expected) < 1e-4
    assert relative_error(vae.decode(latent), as_pictures(reference.decode(expected).sample)) < 1e-4
    tiles = {"tile_x": 1, "tile_y": 1, "overlap": 0, "tile_t": 2, "overlap_t": 1}
    assert torch.equal(vae.encode_tiled(frames, **tiles), latent)
    assert torch.equal(vae.decode_tiled(latent, **tiles), vae.decode(latent))
    assert (vae.temporal_compression_decode(), vae.spacial_compression_decode()) == (4, 8)


@pytest.mark.parametrize("family", ["image", "flux2"])
def test_an_image_vae_takes_a_batch_of_pictures(node, family):
    reference, pictures = tiny_diffusers_model(family), torch.rand(3, 16, 32, 3)
    vae, mean = (
        node.ExactVAE(load_vae(reference)),
        reference.encode(2 * pictures.movedim(-1, 1) - 1).latent_dist.mean,
    )
    expected = reference.bn(F.pixel_unshuffle(mean, 2)) if family == "flux2" else mean
    assert relative_error(vae.encode(pictures), expected) < 1e-4
    assert relative_error(vae.decode(expected), as_pictures(reference.decode(mean).sample)) < 1e-4
    assert vae.temporal_compression_decode() is None
    assert (vae.latent_channels, 16 // vae.spacial_compression_decode()) == expected.shape[1:3]


def test_ltxs_latents_are_normalised_as_comfyuis_are(node):
    reference, z = tiny_diffusers_model("ltx2"), torch.randn(1, 4, 3, 2, 2)
    raw = z * reference.latents_std.view(-1, 1, 1, 1) + reference.latents_mean.view(-1, 1, 1, 1)
    assert (
        relative_error(
            node.ExactVAE(load_vae(reference)).decode(z), as_pictures(reference.decode(raw).sample)
        )
        < 1e-4
    )


def test_an_unknown_scale_is_refused_only_where_comfyui_applies_it(node):
    ltx, image = (load_vae(tiny_diffusers_model(family)) for family in ("ltx2", "image"))
    ltx.latent_scale = image.latent_scale = LatentScale.unknown()
    with pytest.raises(UserError, match="unknown"):
        node.ExactVAE(ltx)
    assert node.ExactVAE(image).encode(torch.rand(1, 8, 8, 3)).isfinite().all()
