"""Tell the latent scale of an image VAE's file. Several models with scales of their own share its shapes."""

import re
from collections.abc import Mapping

import torch

from sgm.inference.latent_scale import LatentScale
from sgm.io.digests import weights_digest
from sgm.io.tensor_files import Tensors
from vae_modules.image_vae import STABLE_DIFFUSION_FACTOR
from vae_modules.weights.shapes import read_statistics

_STABLE_DIFFUSION = LatentScale(STABLE_DIFFUSION_FACTOR)
_SDXL = LatentScale(0.13025)
_SD3 = LatentScale(1.5305, 0.0609)
_FLUX = LatentScale(0.3611, 0.1159)
_PLAYGROUND_FACTOR = 0.5
_PLAYGROUND_STATISTICS = ("edm_mean", "edm_std")

# Keys of the other models in a whole checkpoint. The first match decides.
_SCALE_BY_KEY = {
    r"(model\.diffusion_model\.)?joint_blocks\.": _SD3,
    r"(model\.diffusion_model\.)?double_blocks\.": _FLUX,
    r"conditioner\.embedders\.1\.model\.": _SDXL,
    r"low_scale_model\.|model\.diffusion_model\.label_emb\.weight": LatentScale.unknown(),  # an upscaler
    r"cond_stage_model\.(model|transformer\.(text_model|embeddings))\.": _STABLE_DIFFUSION,
}
_SCALE_BY_MODELSPEC = {"Flux.1-AE": _FLUX}

# Of each release in float32, in float16, and in float16 made from bfloat16. Other copies equal one of these.
_SCALE_BY_FINGERPRINT = {
    # stabilityai/sd-vae-ft-mse
    **dict.fromkeys(("a00e5f51dcf05467", "5e7579979952d526", "5de44d1f73decff9"), _STABLE_DIFFUSION),
    # stabilityai/sdxl-vae
    **dict.fromkeys(("adadf808f8ed24ca", "0749caa908a30daf", "b200090c1378ca7f"), _SDXL),
}


def recognise_scale(vae: Tensors, others: Tensors, metadata: Mapping[str, str]) -> LatentScale:
    """Return the scale that a file shows, or an unknown one.

    Args:
        vae: The VAE's weights, in any naming.
        others: The rest of a whole checkpoint. Its diffusion model decides, whichever VAE is beside it.
        metadata: The text in the file's header.
    """
    if _PLAYGROUND_STATISTICS[0] in others:
        flat = {name: others[name].flatten() for name in _PLAYGROUND_STATISTICS if name in others}
        mean, std = read_statistics(flat, _PLAYGROUND_STATISTICS, vae["decoder.conv_in.weight"].shape[1])
        return LatentScale(_PLAYGROUND_FACTOR, mean=mean, std=std)
    for pattern, scale in _SCALE_BY_KEY.items():
        if any(re.match(pattern, key) for key in others):
            return scale
    stated = _SCALE_BY_MODELSPEC.get(metadata.get("modelspec.architecture", ""))
    return stated or _SCALE_BY_FINGERPRINT.get(fingerprint(vae), LatentScale.unknown())


def unguessed_scale(recorded: LatentScale, vae: Tensors, has_stated_factor: bool) -> LatentScale:
    """Return the scale of a run of format 1, which took any bare file for Stable Diffusion's or Flux's."""
    if has_stated_factor:  # which left the guessed shift
        return _SD3 if recorded == LatentScale(_SD3.scaling_factor, _FLUX.shift_factor) else recorded
    return recognise_scale(vae, {}, {}) if recorded in (_STABLE_DIFFUSION, _FLUX) else recorded


def fingerprint(vae: Tensors) -> str:
    """Return a digest of the encoder's values in bfloat16, which depends on no name, shape or order."""
    encoder = {
        name: weight.detach() for name, weight in vae.items() if name.startswith(("encoder.", "quant_conv."))
    }
    in_order = sorted(encoder, key=lambda name: weights_digest({name: encoder[name]}, torch.bfloat16))
    return weights_digest({name: encoder[name] for name in in_order}, torch.bfloat16)
