"""The state dicts of diffusers' video VAEs, saved without their configs.

Adapters infer an architecture from shapes under their publishers' names. Here the weights that they look at
get those names. Loading then uses the file's own.
"""

from collections.abc import Callable

from sgm.io.tensor_files import Tensors
from vae_modules.weights.family import count_numbered, rename

_LEVELS = ((r"(down|up)_blocks", r"\1"), (r"samplers\.0", "sample"), ("resnets", "block"))

# The parts of one of LTX's levels, in the order in which they run.
_LTX_PARTS = ("conv_in", "upsamplers.0", "resnets", "downsamplers.0", "conv_out")


def in_publishers_names(tensors: Tensors) -> Tensors | None:
    """Return `tensors` renamed for `Family.infer`, or None if they are not such a state dict."""
    # The first name that the file has tells the family.
    translators: dict[str, Callable[[Tensors], Tensors]] = {
        "decoder.up_blocks.0.resnets.0.norm1.conv_y.conv.weight": _by_levels,
        "encoder.mid_block.attentions.0.to_q.weight": _by_levels,
        "encoder.mid_block.resnets.0.norm1.gamma": _wan,
        "encoder.mid_block.resnets.0.conv1.conv.weight": _ltx,
    }
    is_video = any(tensor.ndim == 5 for tensor in tensors.values())
    return next(
        (translate(tensors) for name, translate in translators.items() if is_video and name in tensors), None
    )


def _by_levels(tensors: Tensors) -> Tensors:
    """CogVideoX and HunyuanVideo."""
    return {rename(key, *_LEVELS): tensor for key, tensor in tensors.items()}


def _wan(tensors: Tensors) -> Tensors:
    depth = count_numbered(tensors, "encoder.down_blocks.0.resnets.")
    rules = (
        (r"\.(conv[12])\.", r".residual.\1."),
        ("^post_quant_conv", "conv2"),
        ("conv_in", "conv1"),
        ("conv_out", "head.2"),
        ("down_blocks|resnets", "downsamples"),
        ("downsampler", f"downsamples.{depth}"),
    )
    return {rename(key, *rules): tensor for key, tensor in tensors.items()}


def _ltx(tensors: Tensors) -> Tensors:
    names = {
        "latents_mean": "per_channel_statistics.mean-of-means",
        "latents_std": "per_channel_statistics.std-of-means",
        "decoder.scale_shift_table": "decoder.last_scale_shift_table",
    }
    for half, blocks in (("encoder", "encoder.down_blocks."), ("decoder", "decoder.up_blocks.")):
        levels = range(count_numbered(tensors, blocks))
        parts = [f"{blocks}{level}.{part}." for level in levels for part in _LTX_PARTS]
        parts.insert(len(parts) if half == "encoder" else 0, f"{half}.mid_block.resnets.")
        present = [part for part in parts if any(key.startswith(part) for key in tensors)]
        for index, part in enumerate(present):  # Lightricks' files number them in one list
            prefix = f"{blocks}{index}." + "res_blocks." * part.endswith("resnets.")
            names |= {key: prefix + key.removeprefix(part) for key in tensors if key.startswith(part)}
    return {names.get(key, key): tensor for key, tensor in tensors.items()}
