"""Fit a tiny autoencoder to a teacher's latent, as its authors' releases are fitted to theirs."""

from collections.abc import Callable

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.cp_enc_dec import ContextParallelEncoder3D
from vae_modules.image_vae import Flux2Encoder
from vae_modules.tiny import scale_param
from vae_modules.tiny_video import STEPS
from vae_modules.weights.family import Params
from vae_modules.weights.tiny import Taehv, Taesd

TARGETS = {"taesd": Taesd.decoder_target, "taehv": Taehv.decoder_target}
"""The decoder for each name that `args.student` takes."""

_SANA_SPACE = 32
_COGVIDEOX_SCALES = (LatentScale(1.15258426), LatentScale(0.7))  # of the 2B model, and of the 5B ones


def fitted_params(teacher: VideoAutoencoder, target: str, given: Params) -> Params:
    """The params of a tiny decoder for `teacher`: those `given`, and for the rest, those that fit it.

    Raises:
        UserError: If no such decoder has the teacher's compression, or the latent scale is unknown.
    """
    if teacher.upscale > 1:
        raise UserError(
            "The teacher's decoder upscales, which no reader of a tiny one expects. Take a narrowed student."
        )
    teacher.latent_scale.require_known("A tiny decoder reads its diffusion model's latents, so it")
    encoder, decoder = _LAYOUTS[target](teacher)
    channels = {"latent_channels": teacher.latent_channels, "image_channels": teacher.encoder.in_channels}
    scale = {"latent_scale": scale_param(_readers_scale(teacher))}
    own_encoder = channels | (given.get("student_encoder") or encoder) | scale
    return channels | decoder | given | scale | {"student_encoder": own_encoder}


def _readers_scale(teacher: VideoAutoencoder) -> LatentScale:
    """What readers of the tiny model apply to the teacher's latents. `taecvx` alone takes them unscaled."""
    scale = teacher.latent_scale
    is_cogvideox = isinstance(teacher.encoder, ContextParallelEncoder3D) and scale in _COGVIDEOX_SCALES
    return LatentScale() if is_cogvideox else scale


def _taesd(teacher: VideoAutoencoder) -> tuple[Params, Params]:
    space = teacher.space_factor
    if teacher.time_factor != 1:
        raise UserError(
            f"TAESD decodes each frame from a latent of its own, and the teacher compresses time "
            f"{teacher.time_factor} times. Take taehv."
        )
    if space.bit_count() != 1:
        raise UserError(f"TAESD doubles the size at each level, and the teacher compresses it {space} times.")
    steps = space.bit_length() - 1
    params = {
        "widths": [64] * (1 + steps),
        "depths": [1] + [3] * steps,
        "pools": isinstance(teacher.encoder, Flux2Encoder),
    }
    if space == _SANA_SPACE:
        return {"stem": 32}, params | {"widths": [64, 64, 64, 64, 128, 256]}
    return params, params


def _taehv(teacher: VideoAutoencoder) -> tuple[Params, Params]:
    time = teacher.time_factor
    space = teacher.space_factor
    most = 2**STEPS
    if space % most or most % time:
        raise UserError(
            f"TAEHV compresses time 1, 2, 4 or {most} times and each side by a multiple of {most}, and the "
            f"teacher's compression is {time}x{space}x{space}. Take a narrowed or a compact student."
        )
    params = {"time_factor": time, "patch_size": space // most}
    return params, params


_LAYOUTS: dict[str, Callable[[VideoAutoencoder], tuple[Params, Params]]] = {
    Taesd.decoder_target: _taesd,
    Taehv.decoder_target: _taehv,
}
