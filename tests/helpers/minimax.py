"""Small MiniMax-H3 models in diffusers, and their results on our pixels."""

import torch

from tests.helpers.reference import random_diffusers_model

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1, 1)
TINY = {
    "latent_channels": 4,
    "block_out_channels": (4, 8),
    "layers_per_block": 1,
    "spatial_downsample_factors": (2, 2),
    "temporal_downsample_factors": (2, 2),
    "norm_num_groups": 2,
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 8,
    "latents_mean": [0.25] * 4,
    "latents_std": [2.0] * 4,
}
# What a single file must have, since it shows none of these.
PUBLISHED_SHAPE = {
    "block_out_channels": (32,) * 6,
    "spatial_downsample_factors": (2, 2, 2, 2, 1, 1),
    "temporal_downsample_factors": (1, 2, 2, 1, 1, 1),
    "norm_num_groups": 32,
    "decoder_attention_head_dim": 64,
}


def reference_of(**config):
    reference = random_diffusers_model("AutoencoderKLMiniMaxH3", **config).requires_grad_(False)
    for name, weight in reference.named_parameters():
        if "scale" in name or "register" in name:  # they start at zero, which would hide the blocks
            weight.normal_(std=0.5)
    rope = reference.decoder.rope  # whose buffer no file holds, so it must not stay perturbed
    rope.inv_freq = type(rope)(6 * len(rope.inv_freq)).inv_freq
    return reference


def their_moments(reference, x):
    return reference.encode(((x + 1) / 2 - MEAN) / STD).latent_dist.parameters


def their_pictures(reference, z):
    return 2 * (reference.decode(z).sample * STD + MEAN) - 1
