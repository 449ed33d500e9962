"""Read and check the options of a config, for the adapters. A refusal ends a sentence about the model."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sgm.config.schema import plain
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale

# Far above any published model, and low enough that a wrong config cannot stall the build.
MAX_WIDTH = 2**16
MAX_BLOCKS = 64

# The weights fit any value of these, so a default in place of the trained one would go unnoticed.
UNSEEN_PARAMS = (
    *("norm_groups", "norm_eps", "timestep", "padding_mode", "causal", "upsample_residual"),
    *("num_heads", "head_dim", "rope_theta", "rope_ratio", "clip_frames", "token_drop"),
)
# No publisher's format records these.
TRAINED_WITH = (*UNSEEN_PARAMS, "norm_window", "time_strides", "tile_size", "tile_overlap")

KEEP_THE_RUN = "`load_vae` and `--load` read such a model from its run's folder."


@contextmanager
def expressing(format_name: str, fix: str = KEEP_THE_RUN) -> Iterator[None]:
    """Report a `UserError` as the reason why the format cannot express the model."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{format_name} cannot express this model: {error} {fix}") from None


def require(options: Mapping[str, Any], **expected: Any) -> None:
    """Raise `UserError` unless each named option has its `expected` value."""
    for name, value in expected.items():
        if plain(options[name]) != plain(value):
            raise UserError(f"`{name}` is {options[name]!r}, and only {value!r} is supported.")


def require_equal(encoder: Mapping[str, Any], decoder: Mapping[str, Any], *names: str) -> None:
    """Raise `UserError` unless the encoder and the decoder agree on the named params."""
    for name in names:
        if plain(encoder[name]) != plain(decoder[name]):
            raise UserError(
                f"`{name}` is {encoder[name]!r} in the encoder and {decoder[name]!r} in the decoder, "
                "and the format has one value for both."
            )


def read_count(config: Mapping[str, Any], name: str, most: int = MAX_WIDTH) -> int:
    """Return `config[name]`, which must be a whole number from 1 to `most`."""
    value = config[name]
    if not _is_count(value, most):
        raise UserError(f"`{name}` is {value!r}, and must be a whole number from 1 to {most}.")
    return int(value)


def read_depth(config: Mapping[str, Any], name: str) -> int:
    """Return `config[name]`, which must be a number of blocks."""
    return read_count(config, name, MAX_BLOCKS)


def read_counts(config: Mapping[str, Any], name: str) -> list[int]:
    """Return `config[name]`, which must be a short list of positive whole numbers."""
    values = config[name]
    if not (_is_list_of(values, lambda value: _is_count(value, MAX_WIDTH)) and len(values) <= MAX_BLOCKS):
        raise UserError(f"`{name}` is {values!r}, and must be a short list of positive whole numbers.")
    return [int(value) for value in values]


def read_number(config: Mapping[str, Any], name: str, unset: float) -> float:
    """Return `config[name]`, which must be a finite number, or `unset` if it is None."""
    value = unset if config[name] is None else config[name]
    if not _is_number(value):
        raise UserError(f"`{name}` is {value!r}, and must be a finite number.")
    return float(value)


def read_factor(config: Mapping[str, Any]) -> LatentScale:
    """Return the scale that `scaling_factor` alone states. A null states none."""
    if config["scaling_factor"] is None:
        return LatentScale.unknown()
    return LatentScale(read_number(config, "scaling_factor", 1.0))


def write_factor(scale: LatentScale) -> dict[str, float]:
    """The inverse of `read_factor`."""
    if not scale.is_factor_alone:
        raise UserError("This family's config has a scaling factor alone, and no shift or statistics.")
    return {"scaling_factor": scale.scaling_factor}


def channel_statistics(config: Mapping[str, Any]) -> tuple[tuple[float, ...], ...] | tuple[None, None]:
    """Return the latents' mean and std by channel. As in diffusers' pipelines, both must be set."""
    pair = config["latents_mean"], config["latents_std"]
    if None in pair:
        return None, None
    if not all(_is_list_of(values, _is_number) for values in pair):
        raise UserError("`latents_mean` and `latents_std` must be lists of finite numbers.")
    return tuple(tuple(map(float, values)) for values in pair)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_count(value: Any, most: int) -> bool:
    return _is_number(value) and value == int(value) and 1 <= value <= most


def _is_list_of(values: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple) and len(values) > 0 and all(map(accepts, values))
