"""diffusers' models with seeded random weights: the independent reference."""

import torch

TINY = {
    "cogvideox": (
        "AutoencoderKLCogVideoX",
        {
            "block_out_channels": (4, 8, 8, 8),
            "latent_channels": 4,
            "layers_per_block": 1,
            "norm_num_groups": 2,
        },
    ),
    "wan21": (
        "AutoencoderKLWan",
        {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1, "latents_mean": [0.1] * 4, "latents_std": [2.0] * 4},
    ),
    "wan22": (
        "AutoencoderKLWan",
        {
            "base_dim": 4,
            "decoder_base_dim": 6,
            "z_dim": 4,
            "num_res_blocks": 1,
            "latents_mean": [0.1] * 4,
            "latents_std": [2.0] * 4,
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 16,
        },
    ),
    "image": (
        "AutoencoderKL",
        {
            "block_out_channels": (4, 8, 8, 8),
            "down_block_types": ("DownEncoderBlock2D",) * 4,
            "up_block_types": ("UpDecoderBlock2D",) * 4,
            "latent_channels": 4,
            "norm_num_groups": 2,
        },
    ),
}
_LTX_LEVELS = {"latent_channels": 4, "patch_size": 2, "decoder_block_out_channels": (8, 16)}
_LTX_LEVELS |= {"decoder_layers_per_block": (1, 1, 1), "decoder_spatio_temporal_scaling": (True, True)}
_LTX_LEVELS |= {"upsample_residual": (True, True), "upsample_factor": (2, 2), "decoder_causal": False}
_LTX_LEVELS |= {"spatial_compression_ratio": 8, "temporal_compression_ratio": 4}
_LTX_FOLDING = {"layers_per_block": (1, 1, 1, 1), "spatio_temporal_scaling": (True,) * 3}
_LTX_FOLDING |= {"downsample_type": ("spatial", "temporal", "spatiotemporal")}
MORE_TINY = {
    "qwen": ("AutoencoderKLQwenImage", TINY["wan21"][1]),
    "flux2": ("AutoencoderKLFlux2", {**TINY["image"][1], "decoder_block_out_channels": (4, 4, 6, 8)}),
    "hunyuan1": ("AutoencoderKLHunyuanVideo", TINY["cogvideox"][1]),
    "hunyuan": (
        "AutoencoderKLHunyuanVideo15",
        {"block_out_channels": (4, 8, 16, 16), "latent_channels": 4, "layers_per_block": 1}
        | {"spatial_compression_ratio": 8},
    ),
    "ltx2": (
        "AutoencoderKLLTX2Video",
        {"block_out_channels": (8, 8, 16), "down_block_types": ("LTX2VideoDownBlock3D",) * 3}
        | {"decoder_inject_noise": (False,) * 3, **_LTX_LEVELS, **_LTX_FOLDING},
    ),
    # LTX-Video's three architectures. The second has noise, and the last two a timestep.
    "ltx090": (
        "AutoencoderKLLTXVideo",
        {"block_out_channels": (4, 6, 8), "down_block_types": ("LTXVideoDownBlock3D",) * 3, **_LTX_LEVELS}
        | {"layers_per_block": (1,) * 4, "spatio_temporal_scaling": (True, True, False)}
        | {"decoder_block_out_channels": (4, 8, 8), "decoder_layers_per_block": (1,) * 4}
        | {"decoder_spatio_temporal_scaling": (True, True, False), "decoder_inject_noise": (False,) * 4}
        | {"upsample_residual": (False,) * 3, "upsample_factor": (1,) * 3},
    ),
    "ltx091": (
        "AutoencoderKLLTXVideo",
        {"block_out_channels": (4, 6, 8), "down_block_types": ("LTXVideoDownBlock3D",) * 3, **_LTX_LEVELS}
        | {"layers_per_block": (1,) * 4, "spatio_temporal_scaling": (True, True, False)}
        | {"decoder_inject_noise": (True, True, False), "timestep_conditioning": True},
    ),
    "ltx095": (
        "AutoencoderKLLTXVideo",
        {"block_out_channels": (4, 8, 8, 16), "down_block_types": ("LTXVideo095DownBlock3D",) * 3}
        | {
            "decoder_inject_noise": (False,) * 3,
            "timestep_conditioning": True,
            **_LTX_LEVELS,
            **_LTX_FOLDING,
        },
    ),
}
MORE_TINY["ltx23"] = (  # three kinds of upsampler, with no shortcuts
    "AutoencoderKLLTX2Video",
    MORE_TINY["ltx2"][1]
    | {"decoder_block_out_channels": (8, 16, 16), "decoder_layers_per_block": (1,) * 4}
    | {"decoder_spatio_temporal_scaling": (True,) * 3, "decoder_inject_noise": (False,) * 4}
    | {"upsample_type": ("spatiotemporal", "temporal", "spatial"), "upsample_factor": (2, 2, 1)}
    | {"upsample_residual": (False,) * 3, "decoder_spatial_padding_mode": "zeros"},
)
WITH_ALPHA = {
    "qwen_rgba": ("AutoencoderKLQwenImage", {**TINY["wan21"][1], "input_channels": 4}),
    "qwen21": ("AutoencoderKLQwenImage21", {**TINY["wan21"][1], "decoder_base_dim": 6}),
}


def takes_four_axes(reference):
    """Qwen-Image 2.1 has 2-D weights too, but keeps Wan's axis of time."""
    return next(reference.encoder.parameters()).ndim == 4 and "temperal_downsample" not in reference.config


def random_diffusers_model(class_name, **config):
    import diffusers  # slow, and most ranks never need it

    torch.manual_seed(0)
    model = getattr(diffusers, class_name)(**config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start as the identity, which would hide a scale or bias that is dropped.
            if ("norm" in name and "conv" not in name) or "norm3" in name or "per_channel_scale" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for statistic in model.buffers():
            if statistic.is_floating_point():
                statistic.add_(torch.rand_like(statistic))
    return model


def tiny_diffusers_model(family, **overrides):
    class_name, config = (TINY | MORE_TINY | WITH_ALPHA)[family]
    return random_diffusers_model(class_name, **{**config, **overrides})


def relative_error(ours, reference):
    assert ours.shape == reference.shape, f"{tuple(ours.shape)} is not {tuple(reference.shape)}"
    return ((ours.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-30)).item()


class ExactRMSNorm(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps)


class ExactTimesteps(torch.nn.Module):
    def forward(self, timesteps):
        angles = torch.outer(timesteps, torch.logspace(0, -4, 129, dtype=torch.float64)[:-1])
        return torch.cat([angles.cos(), angles.sin()], dim=1)


# In place of the layers of diffusers that compute in float32 whatever they are given.
IN_FLOAT64 = {
    "RMSNorm": ExactRMSNorm,
    "Timesteps": ExactTimesteps,
    "WanUpsample": torch.nn.Upsample,
    "QwenImageUpsample": torch.nn.Upsample,
    "QwenImage21Upsample": torch.nn.Upsample,
}


def diffusers_in_float64(family):
    reference = tiny_diffusers_model(family).double()
    for module in reference.modules():
        module.__class__ = IN_FLOAT64.get(type(module).__name__, type(module))
    return reference


def shallow_diffusers_model(family, width):
    if family == "wan21":
        return tiny_diffusers_model(
            family, base_dim=width, dim_mult=[1, 2, 2], temperal_downsample=[True] * 2, scale_factor_spatial=4
        )
    blocks = {f"{way.lower()}_block_types": (f"CogVideoX{way}Block3D",) * 2 for way in ("Down", "Up")}
    return tiny_diffusers_model(
        family, block_out_channels=(width, 2 * width), temporal_compression_ratio=2, **blocks
    )
