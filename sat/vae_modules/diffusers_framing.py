"""How diffusers' classes lay an input that is not a whole number of latents on those latents."""

from dataclasses import replace
from fractions import Fraction

from sgm.errors import UserError
from sgm.inference.workload import steps_of
from sgm.layers import Conv, Network, Stage
from sgm.parallel.region import Framing, Scale
from sgm.parallel.windows import CLIP
from sgm.volumes.boxes import Shape, ceil_div
from vae_modules.cp_enc_dec import ContextParallelDecoder3D, ContextParallelEncoder3D
from vae_modules.wan import QwenImage21Decoder, QwenImage21Encoder, WanEncoder

_TIME, _HEIGHT, _WIDTH = range(3)
_UNITS = ("frames", "rows", "columns")


def diffusers_framing(network: Network, size: Shape) -> tuple[int, Framing]:
    """Return how many frames of a `[T, H, W]` input diffusers reads, and the framing that gives its result.

    Raises:
        UserError: If diffusers has no result for this size.
    """
    frames, height, width = size
    if isinstance(network, ContextParallelEncoder3D | ContextParallelDecoder3D):
        framing = _in_batches(network, frames)
    elif isinstance(network, QwenImage21Encoder | QwenImage21Decoder):
        _require_still(network, frames)
        frames, framing = 1, Framing()
    elif network.window == CLIP and (spare := frames - network.in_scale.trimmed(frames)):
        scale = network.in_scale  # no latent reads the spare frames, but every norm does
        framing = Framing(length=scale.complete_latents(frames), spare=Fraction(spare, scale.time))
    elif network.tiles:
        framing = Framing()
        frames = _in_clips(network, frames)
    else:
        if not isinstance(network, WanEncoder):  # which drops spare frames before any layer sees them
            _lengths(network, _TIME, frames)
        framing = Framing()
        frames = network.in_scale.trimmed(frames)  # no latent depends on the rest
    excess = _excess(network, _HEIGHT, height), _excess(network, _WIDTH, width)
    return frames, replace(framing, excess=excess)


def output_size(network: Network, size: Shape) -> Shape:
    """Return the `[T, H, W]` of diffusers' result. The size may be symbolic, which a `Fraction` cannot be."""
    before, after = network.in_scale, network.out_scale
    frames = 1 + (size[_TIME] - 1) // before.time * after.time  # `Scale` would branch on a symbol
    if isinstance(network, ContextParallelDecoder3D):
        frames += (1 - size[_TIME] % 2) * (after.time - 1)
    if isinstance(network, QwenImage21Encoder):
        frames = 1
    if network.tiles:
        read = _in_clips(network, size[_TIME])
        frames = (network.timeline.frames if network.tiles.looks_ahead else network.timeline.latents)(read)
    return frames, *(_lengths(network, axis, size[axis])[1] * after.space for axis in (_HEIGHT, _WIDTH))


def _require_still(network: Network, frames: int) -> None:
    """Qwen-Image 2.1 fails on a second step in time. As in Wan, its encoder drops up to 3 spare frames."""
    if frames > (4 if isinstance(network, QwenImage21Encoder) else 1):
        raise UserError(
            f"This VAE is for stills, and cannot take {frames} frames in diffusers. Put the frames in the "
            "batch, or use `load_vae`, which takes each frame by itself."
        )


def _in_clips(network: Network, frames: int) -> int:
    """The frames that MiniMax-H3 reads. Its encoder drops the last latents, and with them any real frames."""
    assert network.tiles is not None
    timeline = network.timeline
    if not network.tiles.looks_ahead:
        return timeline.kept(frames)
    if frames <= timeline.tail:
        raise UserError(f"This VAE cannot decode {frames} latent frames in diffusers. `load_vae` can.")
    return frames


def _in_batches(network: Network, frames: int) -> Framing:
    """CogVideoX runs a norm window at a time, and gives the first of them the frames that are left over.

    Each resampling treats frame 0 as a cell of its own only if that first batch is odd.
    """
    assert network.window.latents is not None
    factor = network.in_scale.time
    batch = network.window.latents * factor
    first = min(frames, batch + frames % batch)
    latents = ceil_div(first, factor)
    if isinstance(network, ContextParallelEncoder3D):
        own = first - (latents - 1) * factor
    else:
        factor = network.out_scale.time
        own = 1 if first % 2 else factor
    # A clip within one window is framed as usual where it can be, so that it shares its recordings.
    leading = latents - network.window.latents if frames >= batch else 1
    return Framing(first_share=Fraction(own, factor) if own > 1 else 0, leading=leading)


def _excess(network: Network, axis: int, side: int) -> Fraction | int:
    """Return the part of a side that lies beyond diffusers' last latent, in latents."""
    space = network.in_scale.space
    if side % space == 0:
        return 0
    lengths = _lengths(network, axis, side)
    excess = Fraction(side, space) - lengths[1]
    if any(length != lengths[1] * scale + int(excess * scale) for scale, length in lengths.items()):
        raise _refusal(network, axis, side)  # some layers round up, and others down
    return excess


def _lengths(network: Network, axis: int, length: int) -> dict[int, int]:
    """Return an axis's length at each resolution through which the network shrinks it."""
    lengths = {_factor(network.in_scale, axis): length}
    for step in steps_of(network):
        before, after = _factor(step.input.scale, axis), _factor(step.output.scale, axis)
        if before > after and before in lengths:
            lengths[after] = _shrunk(step.stage, axis, lengths[before], before // after)
            if lengths[after] == 0:
                raise _refusal(network, axis, length)
    return lengths


def _shrunk(stage: Stage, axis: int, length: int, factor: int) -> int:
    """Return the length after a stage, or 0 if it folds cells and the last is not whole."""
    for layer in stage.modules():
        if isinstance(layer, Conv) and layer.reaches[axis].stride > 1:
            return layer.reaches[axis].output_length(length)
    alone = 1 if axis == _TIME else 0
    return 0 if (length - alone) % factor else alone + (length - alone) // factor


def _factor(scale: Scale, axis: int) -> int:
    return scale.time if axis == _TIME else scale.space


def _refusal(network: Network, axis: int, length: int) -> UserError:
    rest = " plus 1" if axis == _TIME else ""
    return UserError(
        f"This VAE cannot encode {length} {_UNITS[axis]} in diffusers. Crop or pad the input to a multiple "
        f"of {_factor(network.in_scale, axis)}{rest}, or use `load_vae`, which pads."
    )
