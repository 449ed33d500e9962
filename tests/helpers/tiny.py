"""Narrow tiny autoencoders, and what their authors' files compute, in plain PyTorch."""

import torch
import torch.nn.functional as F

from tests.helpers.models import random_model
from vae_modules.autoencoder import VideoAutoencoder

TAESD = {"widths": [4, 4, 4], "depths": [1, 2, 1], "latent_channels": 2}


def taesd(**params):
    return random_model("vae_modules.tiny_image.Taesd{}", TAESD | params)


def taehv(is_super=False, **params):
    torch.manual_seed(0)
    params = {"latent_channels": 2, **params}
    encoder = {"target": "vae_modules.tiny_video.TaehvEncoder", "params": params | {"width": 3}}
    decoder = {
        "target": "vae_modules.tiny_video.TaehvDecoder",
        "params": params | {"widths": [2, 3, 3, 4], "is_super": is_super},
    }
    return VideoAutoencoder(encoder, decoder).double().eval()


def diffusers_tiny(**options):
    from diffusers import AutoencoderTiny

    torch.manual_seed(0)
    sizes = {"encoder_block_out_channels": [4] * 3, "decoder_block_out_channels": [6] * 3}
    depths = {"num_encoder_blocks": [1, 2, 1], "num_decoder_blocks": [2, 1, 1]}
    model = AutoencoderTiny(**sizes | depths | options).double().eval()
    for parameter in model.parameters():
        parameter.data *= 2  # or little of the input would reach the output
    return model


def _conv(weights, name, x, stride=1):
    weight = weights[f"{name}.weight"]
    groups = x.shape[1] // weight.shape[1]
    return F.conv2d(x, weight, weights.get(f"{name}.bias"), stride, weight.shape[2] // 2, groups=groups)


def _blocks(weights, network, first, x):
    for number in range(first, first + 3):
        name = f"{network}.{number}.conv"
        hidden = _conv(weights, f"{name}.0", torch.cat([x, torch.cat([0 * x[:1], x[:-1]])], dim=1))
        if f"{name}.1.weight" in weights:
            x = x + _conv(weights, f"{name}.3", _conv(weights, f"{name}.1", hidden).relu())
        else:
            x = (x + _conv(weights, f"{name}.4", _conv(weights, f"{name}.2", hidden.relu()).relu())).relu()
    return x


def _mixed(weights, name, x):
    """Consecutive frames, side by side in the channels, become more or fewer."""
    grouped = x.reshape(-1, weights[f"{name}.conv.weight"].shape[1], *x.shape[2:])
    return _conv(weights, f"{name}.conv", grouped).reshape(-1, *x.shape[1:])


def plain_taehv_encode(weights, video, time, patch):
    """Of one video, with a TAEHV file's weights. The frames stand as the batch."""
    x = F.pixel_unshuffle(video[0].transpose(0, 1) / 2 + 0.5, patch)
    x = _conv(weights, "encoder.0", torch.cat([x, *[x[-1:]] * (-len(x) % time)])).relu()
    for number in (2, 7, 12):
        x = _conv(weights, f"encoder.{number + 1}", _mixed(weights, f"encoder.{number}", x), stride=2)
        x = _blocks(weights, "encoder", number + 2, x)
    return _conv(weights, "encoder.17", x).transpose(0, 1)[None]


def plain_taehv_decode(weights, latent, time, patch):
    x = latent[0].transpose(0, 1)
    if "decoder.0.weight" in weights:
        x = _conv(weights, "decoder.0", x)
        for number in (1, 8, 15):
            x = _conv(weights, f"decoder.{number + 3}", _blocks(weights, "decoder", number, x)).relu()
            x = _mixed(weights, f"decoder.{number + 6}", F.pixel_shuffle(x, 2))
    else:
        x = _conv(weights, "decoder.1", 3 * (x / 3).tanh()).relu()
        for number in (3, 9, 15):
            x = F.interpolate(_blocks(weights, "decoder", number, x), scale_factor=2)
            x = _conv(weights, f"decoder.{number + 5}", _mixed(weights, f"decoder.{number + 4}", x))
        x = x.relu()
    x = F.pixel_shuffle(_conv(weights, "decoder.22", x), patch).clamp(0, 1)
    return 2 * x[time - 1 :].transpose(0, 1)[None] - 1
