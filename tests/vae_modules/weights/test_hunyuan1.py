"""Tencent's and ComfyUI's files of HunyuanVideo 1."""

import pytest
import torch
from safetensors.torch import save_file

from sgm.inference.latent_scale import LatentScale
from tests.helpers.publishers import in_original_names
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_result, assert_same_weights
from vae_modules import load_vae


@pytest.fixture
def reference():
    sizes = {"block_out_channels": (32, 32, 32, 64), "norm_num_groups": 32, "latent_channels": 16}
    return tiny_diffusers_model("hunyuan1", **sizes)


def test_tencents_folder_loads_and_an_export_has_its_names(reference, tmp_path):
    tensors = {f"vae.{key}": weight for key, weight in reference.state_dict().items()}
    torch.save({"state_dict": tensors}, tmp_path / "pytorch_model.pt")
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLCausal3D"}')
    loaded = load_vae(tmp_path)
    assert_same_result(loaded, reference)
    assert loaded.latent_scale == LatentScale(0.476986)
    loaded.save_pretrained(tmp_path / "exported.pt")
    torch.testing.assert_close(torch.load(tmp_path / "exported.pt"), reference.state_dict(), rtol=0, atol=0)


def test_comfyuis_file_loads(reference, tmp_path):
    vae = load_vae(reference)
    tensors = {
        key: weight[..., None, None, None] if weight.ndim == 2 else weight
        for key, weight in in_original_names(vae).items()
    }
    # Those of ComfyUI's model.
    assert tensors.keys() > {
        "encoder.down.3.block.0.nin_shortcut.conv.weight",
        "encoder.down.0.downsample.conv.conv.bias",
        "encoder.mid.attn_1.q.weight",
        "decoder.mid.attn_1.norm.bias",
        "decoder.up.3.upsample.conv.conv.weight",
        "decoder.norm_out.weight",
        "post_quant_conv.weight",
    }
    first = reference.decoder.up_blocks[0].resnets[1].conv1.conv.weight
    assert torch.equal(tensors["decoder.up.3.block.1.conv1.conv.weight"], first)
    save_file(tensors, tmp_path / "hunyuan_video_vae.safetensors")
    loaded = load_vae(tmp_path / "hunyuan_video_vae.safetensors")
    assert_same_weights(loaded, vae)
    assert loaded.latent_scale == LatentScale(0.476986)


def test_it_computes_in_float16_as_its_publisher_does(reference):
    assert load_vae(reference, torch.float16).last_layer.dtype == torch.float16
