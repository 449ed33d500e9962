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


def random_diffusers_model(class_name, **config):
    import diffusers  # slow, and most ranks never need it

    torch.manual_seed(0)
    model = getattr(diffusers, class_name)(**config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start as the identity, which would hide a scale or bias that is dropped.
            if "norm" in name and "conv" not in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tiny_diffusers_model(family, **overrides):
    class_name, config = TINY[family]
    return random_diffusers_model(class_name, **{**config, **overrides})


def relative_error(ours, reference):
    assert ours.shape == reference.shape, f"{tuple(ours.shape)} is not {tuple(reference.shape)}"
    return ((ours.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-30)).item()
