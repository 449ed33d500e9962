"""Tencent's file of HunyuanVideo 1.5."""

import torch
from safetensors.torch import save_file

from sgm.inference.latent_scale import LatentScale
from tests.helpers.publishers import (
    in_original_names,
)
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae


def test_tencents_file_loads(tmp_path):
    reference = tiny_diffusers_model("hunyuan")
    tensors = in_original_names(load_vae(reference))
    # Those of diffusers' conversion script.
    assert tensors.keys() > {
        "encoder.down.1.block.0.conv1.conv.weight",
        "encoder.down.0.downsample.conv.conv.bias",
        "encoder.mid.attn_1.q.weight",
        "decoder.mid.attn_1.proj_out.bias",
        "decoder.mid.block_2.norm2.gamma",
        "decoder.up.0.upsample.conv.conv.weight",
        "decoder.norm_out.gamma",
    }
    assert torch.equal(
        tensors["decoder.up.2.block.1.norm1.gamma"], reference.decoder.up_blocks[2].resnets[1].norm1.gamma
    )
    save_file(tensors, tmp_path / "diffusion_pytorch_model.safetensors")
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLConv3D"}')
    loaded = load_vae(tmp_path / "diffusion_pytorch_model.safetensors")
    assert_same_result(loaded, reference)
    assert loaded.latent_scale == LatentScale(1.03682)
