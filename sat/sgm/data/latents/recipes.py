"""What decides a latent's values: its recipe, and the steps between the encoder's moments and the file."""

import json
import zlib
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from sgm.data.latents.file import Recipe, check_finite
from sgm.data.latents.formats import LatentFormat
from sgm.data.sources.options import ReadOptions
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.io.digests import weights_digest

_PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def encoder_fingerprint(vae: Autoencoder) -> list[str]:
    """Digests of the encoder's weights in float32, rounded to float16, and rounded to bfloat16.

    The decoder is left out, so that a decoder-only fine-tune still decodes the original's latents.
    """
    weights = vae.encoder.state_dict()
    return [weights_digest(weights, precision, by_name=True) for precision in _PRECISIONS.values()]


def is_same_encoder(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether two fingerprints are of equal weights, or of weights and their half-precision copy."""
    return bool({*a[:1]} & {*b} or {*b[:1]} & {*a})


def gives_same_values(stored: Recipe, wanted: Recipe, frames: int) -> bool:
    """Whether a clip of this length, encoded by one recipe, is what the other would give."""
    if stored == wanted:
        return True
    return (
        (stored.kind, stored.scaled, stored.options) == (wanted.kind, wanted.scaled, wanted.options)
        and stored.applied_scale == wanted.applied_scale
        and _window_of_clip(stored.norm_window, frames) == _window_of_clip(wanted.norm_window, frames)
        and is_same_encoder(stored.fingerprint, wanted.fingerprint)
        and _digest_as_computed(stored) == _digest_as_computed(wanted)
    )


def _window_of_clip(window: int | str, frames: int) -> int | str:
    """A window that holds all of a clip is as good as "clip". The first also holds frame 0."""
    return "clip" if frames <= 1 + (window if isinstance(window, int) else 0) else window


def _digest_as_computed(recipe: Recipe) -> str:
    digests = dict(zip(_PRECISIONS, recipe.fingerprint, strict=False))
    return digests.get(recipe.options.get("computed_in", recipe.options["dtype"]), recipe.fingerprint[0])


def make_recipe(
    vae: Autoencoder,
    read: ReadOptions,
    layout: LatentFormat,
    *,
    clip_frames: int | None,
    clip_stride: int | None,
    store: str | None,
    scaled: bool | None,
    seed: int,
    fingerprint: list[str],
) -> Recipe:
    """Check the arguments of `encode_videos` against the model and the format, and record them."""
    store = store or layout.stores[0]
    if store not in layout.stores:
        raise UserError(
            f"store is {store!r}. For the format {layout.name}, choose {' or '.join(layout.stores)}."
        )
    if layout.scaled is not None and scaled not in (None, layout.scaled):
        raise UserError(
            f"The format {layout.name} holds {'' if layout.scaled else 'un'}scaled latents of this model. "
            f"Leave out {option('scaled', scaled)}."
        )
    scaled = bool(layout.scaled or scaled)
    if store == "tokens":
        require_quantiser(vae, option("store", "tokens"))
        if scaled:
            raise UserError(f"Tokens are indices, which have no scale. Leave out {option('scaled', True)}.")
    if scaled and store == "moments" and vae.encoder.out_channels != 2 * vae.latent_channels:
        raise UserError(
            f"This encoder gives no mean and variance to scale. Pass {option('store', 'sample')} or tokens."
        )
    if scaled:
        vae.latent_scale.require_known(
            option("format", layout.name) if layout.scaled else option("scaled", True)
        )
    options: dict[str, Any] = {
        "size": read.size,
        "fps": None if read.fps is None else float(Fraction(read.fps)),
        "frames": read.max_frames,
        "dtype": str(vae.dtype).removeprefix("torch."),
        "seed": seed if store == "sample" else None,
        "tiles": vae.plan.tiles if vae.plan else None,
    }
    computed_in = next(vae.encoder.parameters()).dtype  # wider, if the model would overflow its type
    optional = {
        "computed_in": computed_in != vae.dtype and str(computed_in).removeprefix("torch."),
        "buckets": read.buckets,
        "color": read.color != "sdr" and read.color,
        "clip_frames": clip_frames,
        "clip_stride": clip_stride,
        "format": layout.name != "halo" and layout.name,
        "padding": (padding := _padding(vae)) != "zeros" and padding,
        "regularizer": store != "moments" and not vae.samples_gaussian and _describe_regularizer(vae),
    }
    options |= {name: value for name, value in optional.items() if value}  # as version 1 has none of them
    return Recipe(
        kind=store,
        fingerprint=fingerprint,
        norm_window=vae.norm_window,
        scale=_as_stored((layout.scale or vae.latent_scale).to_record()),
        scaled=scaled,
        options=_as_stored(options),
    )


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Through JSON, so that they compare equal to those read from a file."""
    return json.loads(json.dumps(values))


def _padding(vae: Autoencoder) -> str:
    """What lies beyond the picture's edges, where files with the same weights differ in that."""
    return str(vae.encoder.params.get("padding_mode", "zeros"))


def require_quantiser(vae: Autoencoder, subject: object) -> None:
    """Refuse a model whose regulariser has no tokens. `subject` is what needs them."""
    if not all(hasattr(vae.regularizer, name) for name in ("codebook_size", "to_tokens", "from_tokens")):
        raise UserError(
            f"{subject} needs a model with discrete latents, and this one's regulariser is a "
            f"{type(vae.regularizer).__name__}. Load a model that was trained with FSQRegularizer."
        )


def has_same_regularizer(vae: Autoencoder, recipe: Recipe) -> bool:
    """Whether the model's regulariser has the settings and weights that `recipe` records."""
    return recipe.options.get("regularizer") == _as_stored(_describe_regularizer(vae))


def _describe_regularizer(vae: Autoencoder) -> dict[str, Any]:
    is_module = isinstance(vae.regularizer, torch.nn.Module)
    checksum = _regularizer_checksum(vae.regularizer) if is_module else None
    return {**vae.regularizer_config, "checksum": checksum}


def noise_seed(recipe: Recipe, name: str, first_frame: int) -> int:
    """The seed of a clip's sample, which is the same whichever rank and batch it falls to."""
    key = f"{recipe.options['seed']}/{name}{f'/{first_frame}' if first_frame else ''}"
    return zlib.crc32(key.encode(errors="replace"))


def stored_values(vae: Autoencoder, recipe: Recipe, moments: Tensor, start: int, seeds: list[int]) -> Tensor:
    """Turn the encoder's output into what `recipe` stores.

    Args:
        moments: `[B, 2C, t, h, w]`.
        start: The index of their first latent frame.
        seeds: Each clip's `noise_seed`.

    Returns:
        Moments `[B, 2C, t, h, w]`, latents `[B, C, t, h, w]`, or integer tokens `[B, 1, t, h, w]`.
    """
    if recipe.kind == "moments":
        values = moments
    elif recipe.kind == "sample":  # `start` is optional for regularisers that never stream
        values, _ = vae.regularizer(moments, seeds, start) if start else vae.regularizer(moments, seeds)
    else:
        values = vae.regularize(moments, start)
    if recipe.kind == "tokens":
        check_finite(moments, "these tokens")  # as integers, NaNs would no longer show
        dtype = torch.int32 if vae.regularizer.codebook_size <= 2**31 else torch.int64
        return vae.regularizer.to_tokens(values)[:, None].to(dtype)
    if recipe.scaled:
        scale = recipe.applied_scale
        apply = scale.apply_to_moments if recipe.kind == "moments" else scale.apply
        return apply(values.double()).to(values.dtype)
    return values


def _regularizer_checksum(regularizer: torch.nn.Module) -> str:
    """The CRC-32 of its tensors' bytes, which is how the format records them."""
    tensors = regularizer.state_dict().values()
    data = b"".join(tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in tensors)
    return f"{zlib.crc32(data):08x}"
