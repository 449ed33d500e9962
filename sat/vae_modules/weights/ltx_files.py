"""Lightricks' single files: their names for our weights, and the architecture that their shapes show."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import torch

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.tensor_files import Tensors
from vae_modules.ltx import CELLS
from vae_modules.weights.family import Inference, Params
from vae_modules.weights.names import rename
from vae_modules.weights.shapes import count_numbered, infer_size, read_statistics

_STEP_BY_VOXELS = {time * space**2: step for step, (time, space) in CELLS.items()}
_MEAN = "per_channel_statistics.mean-of-means"
_STD = "per_channel_statistics.std-of-means"
# The parts of one of diffusers' levels, in the order in which they run.
_LEVEL_PARTS = ("conv_in", "upsamplers.0", "resnets", "downsamplers.0", "conv_out")


def layer_key(key: str) -> str:
    """Return `key` with the names that both formats give the layers within a block."""
    return rename(
        key,
        (r"noise\.(\d)\.weight", lambda match: f"per_channel_scale{int(match[1]) + 1}"),
        (r"(scale_shift_table|timestep_scale_multiplier)\.weight", r"\1"),
        (r"time_embedder\.", "time_embedder.timestep_embedder."),
        (r"(conv_in|conv_out|conv1|conv2|downsampler)\.(weight|bias)", r"\1.conv.\2"),
        (r"sampler\.0\.", "sampler.conv.conv."),
    )


def encoder_parts(params: Params) -> Iterator[str]:
    """Yield our names for the parts that Lightricks' files number in one list, in its order."""
    widths = params["widths"]
    for level, step in enumerate(params["steps"]):
        yield f"down_blocks.{level}"
        if step != "none":
            yield f"down_blocks.{level}.downsampler"
        if step not in CELLS and widths[level] != widths[level + 1]:
            yield f"down_blocks.{level}.conv_out"
    yield "mid_block"


def _decoder_parts(params: Params) -> Iterator[str]:
    widths = params["widths"]
    yield "mid_block"
    for level, index in enumerate(reversed(range(len(params["steps"])))):
        is_step = params["steps"][index] != "none"
        factor = params["upsample_factor"][index] if is_step else 1
        if widths[index] * factor != widths[index + 1]:
            yield f"up_blocks.{level}.conv_in"
        if is_step:
            yield f"up_blocks.{level}.upsampler"
        yield f"up_blocks.{level}"


def original_key(key: str, params: Params) -> str:
    """Return the name of our `key` in Lightricks' files."""
    half, _, key = layer_key(key).partition(".")
    parts = encoder_parts(params) if half == "encoder" else _decoder_parts(params)
    owners = [(part, index) for index, part in enumerate(parts) if key.startswith(f"{part}.")]
    if owners:
        part, index = max(owners, key=lambda owner: len(owner[0]))
        key = f"{'down' if half == 'encoder' else 'up'}_blocks.{index}{key.removeprefix(part)}"
    return f"{half}." + rename(
        key,
        ("resnets", "res_blocks"),
        (r"conv_shortcut\.norm", "norm3.norm"),
        (r"conv_shortcut\.conv", "conv_shortcut"),
        (r"^(time_embedder|scale_shift_table)", r"last_\1"),
    )


def from_diffusers_names(tensors: Tensors) -> Tensors:
    """Return diffusers' state dict with Lightricks' names on the weights that `infer` looks at."""
    names = {
        "latents_mean": _MEAN,
        "latents_std": _STD,
        "decoder.scale_shift_table": "decoder.last_scale_shift_table",
    }
    for half, blocks in (("encoder", "encoder.down_blocks."), ("decoder", "decoder.up_blocks.")):
        levels = range(count_numbered(tensors, blocks))
        parts = [f"{blocks}{level}.{part}." for level in levels for part in _LEVEL_PARTS]
        parts.insert(len(parts) if half == "encoder" else 0, f"{half}.mid_block.resnets.")
        present = [part for part in parts if any(key.startswith(part) for key in tensors)]
        for index, part in enumerate(present):
            prefix = f"{blocks}{index}.res_blocks." if part.endswith("resnets.") else f"{blocks}{index}."
            names |= {key: prefix + key.removeprefix(part) for key in tensors if key.startswith(part)}
    return {names.get(key, key): tensor for key, tensor in tensors.items()}


class _Run(NamedTuple):
    """A run of residual blocks in one of Lightricks' files, and what leads on to the next."""

    width: int
    depth: int
    is_noisy: bool
    convs: Tensors  # the weights of a "conv" of stride 2, or of a "fold" of voxels


def _runs(tensors: Tensors, blocks: str) -> list[_Run]:
    runs: list[_Run] = []
    for part in (f"{blocks}{index}." for index in range(count_numbered(tensors, blocks))):
        if depth := count_numbered(tensors, f"{part}res_blocks."):
            width = infer_size(tensors, re.escape(f"{part}res_blocks.0.conv"))
            runs.append(_Run(width, depth, f"{part}res_blocks.0.per_channel_scale1" in tensors, {}))
        elif runs:
            names = {"conv": f"{part}conv.weight", "fold": f"{part}conv.conv.weight"}
            runs[-1].convs.update({kind: tensors[name] for kind, name in names.items() if name in tensors})
    return runs


def _step_that_folds(voxels: int) -> str:
    if voxels not in _STEP_BY_VOXELS:
        raise UserError(f"it has LTX's names, and a step that folds {voxels} voxels, which LTX has not.")
    return _STEP_BY_VOXELS[voxels]


def infer(tensors: Tensors) -> Inference | None:
    """As `Family.infer`, for either family."""
    down = _runs(tensors, "encoder.down_blocks.")
    up = _runs(tensors, "decoder.up_blocks.")[::-1]
    if not (down and up):
        return None
    channels = infer_size(tensors, r"decoder\.conv_in\.", axis=1)
    shared = {
        "latent_channels": channels,
        "patch_size": math.isqrt(infer_size(tensors, r"decoder\.conv_out\.") // 3),
    }
    encoder: Params = {
        "widths": [run.width for run in down],
        "depths": [run.depth for run in down],
        "steps": [],
    }
    for run, following in itertools.pairwise(down):
        fold = run.convs.get("fold")
        plain = "conv" if run.convs else "none"
        encoder["steps"].append(plain if fold is None else _step_that_folds(following.width // len(fold)))
    folds = [(run.width, coarser.convs.get("fold")) for run, coarser in itertools.pairwise(up)]
    steps = ["none" if fold is None else _step_that_folds(len(fold) // width) for width, fold in folds]
    factors = [1 if fold is None else fold.shape[1] // width for width, fold in folds]
    decoder: Params = {
        "widths": [run.width for run in up],
        "depths": [run.depth for run in up],
        "steps": steps,
        "upsample_factor": factors,
        "inject_noise": [run.is_noisy for run in up],
        "timestep_conditioning": "decoder.last_scale_shift_table" in tensors,
    }
    # Shapes do not tell these. From LTX-Video 0.9.1 to LTX-2.0, upsamplers halve the width, with shortcuts.
    has_shortcuts = set(steps) == {"spatiotemporal"} and set(factors) == {2}
    decoder["upsample_residual"] = [has_shortcuts] * len(steps)
    decoder["padding_mode"] = "reflect" if has_shortcuts and is_ltx2(encoder, decoder) else "zeros"
    scale = LatentScale.unknown()
    if _STD in tensors:
        mean, std = read_statistics(tensors, (_MEAN, _STD), channels)
        scale = LatentScale(mean=mean, std=std)
    return shared | encoder, shared | decoder, scale


def statistics(scale: LatentScale, channels: int) -> Tensors:
    """Return the tensors that state `scale`. Readers apply no factor, so that folds into them."""
    return dict(zip((_MEAN, _STD), map(torch.tensor, scale.as_statistics(channels)), strict=True))


def is_ltx2(encoder: Params, decoder: Params) -> bool:
    """LTX-Video has this encoder from version 0.9.5, but its decoder then takes a timestep."""
    return set(encoder["steps"]) <= CELLS.keys() and not decoder["timestep_conditioning"]
