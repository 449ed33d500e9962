"""The interface of a family's weight adapter, and the helpers that adapters share."""

import math
import re
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.tensor_files import Tensors

Params = dict[str, Any]
# Maps one of our state-dict keys, given its network's params, to the key in another format.
Naming = Callable[[str, Params], str]

AUTOENCODER = "vae_modules.autoencoder.VideoAutoencoder"

# Far above any published model, and low enough that a wrong config cannot stall the build.
MAX_WIDTH = 2**16
MAX_DEPTH = 64


class Family(ABC):
    """Translates one family's configs and weight names between other projects' formats and ours.

    "Params" are the constructor arguments of our encoder or decoder. A method raises `UserError` for a model
    that the other side cannot express.
    """

    name: ClassVar[str]
    diffusers_class: ClassVar[str]
    encoder_target: ClassVar[str]
    decoder_target: ClassVar[str]
    # Every option of the diffusers class, at the value that it takes when config.json omits it.
    diffusers_defaults: ClassVar[Params]
    # The names of the original weight files in the publisher's repositories.
    published_files: ClassVar[tuple[str, ...]] = ()
    # The `_class_name` in the publisher's own folders, which are laid out as diffusers' are.
    published_classes: ClassVar[tuple[str, ...]] = ()
    # Prefixes of the tensors in this family's files that are not the networks', such as latent statistics.
    other_tensors: ClassVar[tuple[str, ...]] = ()
    # What ComfyUI and musubi-tuner do with its latents.
    other_tools: ClassVar[OtherTools] = OtherTools()

    @abstractmethod
    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        """Return the encoder's and the decoder's params for a diffusers config with its defaults."""

    @abstractmethod
    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        """Return the options of a diffusers config that describe these networks' architecture."""

    @abstractmethod
    def diffusers_key(self, key: str, params: Params) -> str:
        """Return diffusers' name for our state-dict `key`, which is in a network with `params`."""

    def namings(self) -> list[Naming]:
        """Return a key mapping for each format in which this family's weights are distributed."""
        return [self.diffusers_key]

    def infer(self, tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
        """Return both networks' params and the latent scale if `tensors` are in the original format."""
        return None

    def read_header(
        self, metadata: Mapping[str, str], encoder: Params, decoder: Params
    ) -> tuple[Params, Params] | None:
        """Return `infer`'s params as a safetensors file's `metadata` corrects them, if it has a config."""
        return None

    def assumptions(self, encoder: Params, decoder: Params) -> str | None:
        """Return what these params assume that neither shapes nor the publisher's releases settle.

        It follows "that" in a sentence. Such a file loads only with a config.
        """
        return None

    def read_scale(self, config: Params) -> LatentScale:
        """Return the latent scale that a diffusers config states."""
        config = self.diffusers_defaults | config
        mean, std = channel_statistics(config)
        if any(len(values) != config["latent_channels"] for values in (mean, std) if values):
            return LatentScale.unknown()  # diffusers builds such a model, but no pipeline can use it
        return replace(
            read_factor(config), shift_factor=read_number(config, "shift_factor", 0.0), mean=mean, std=std
        )

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        """Return the options of a diffusers config that state `scale` for so many latent channels."""
        return {
            "scaling_factor": scale.scaling_factor,
            "shift_factor": scale.shift_factor,
            "latents_mean": scale.mean,
            "latents_std": scale.std,
        }

    def read_buffers(self, config: Params, tensors: Tensors) -> LatentScale:
        """Return the latent scale of a diffusers model, with any statistics that it keeps in buffers."""
        return self.read_scale(config)

    def write_buffers(self, scale: LatentScale, config: Params) -> Tensors:
        """Return those buffers, for a model with this diffusers config."""
        return {}

    def architecture(self, encoder: Params, decoder: Params) -> Params:
        """Return the `target` and `params` of an autoencoder whose networks have these params."""
        return {
            "target": AUTOENCODER,
            "params": {
                "encoder_config": {"target": self.encoder_target, "params": encoder},
                "decoder_config": {"target": self.decoder_target, "params": decoder},
            },
        }


def rename(key: str, *rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> str:
    """Apply each `(pattern, replacement)` to `key` in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def lift_quant_convs(key: str) -> str:
    """Move the 1x1 latent convolutions out of the encoder and decoder, where diffusers has them."""
    return re.sub(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)", "", key)


def require(options: Mapping[str, Any], **expected: Any) -> None:
    """Raise `UserError` unless each named option has its `expected` value."""
    for name, value in expected.items():
        if _plain(options[name]) != _plain(value):
            raise UserError(f"`{name}` is {options[name]!r}, and only {value!r} is supported.")


def require_equal(encoder: Params, decoder: Params, *names: str) -> None:
    """Raise `UserError` unless the encoder and the decoder agree on the named params."""
    for name in names:
        if _plain(encoder[name]) != _plain(decoder[name]):
            raise UserError(
                f"`{name}` is {encoder[name]!r} in the encoder and {decoder[name]!r} in the decoder, "
                "and the format has one value for both."
            )


def read_count(config: Params, name: str, most: int = MAX_WIDTH) -> int:
    """Return `config[name]`, which must be a whole number from 1 to `most`."""
    value = config[name]
    if not _is_count(value, most):
        raise UserError(f"`{name}` is {value!r}, and must be a whole number from 1 to {most}.")
    return int(value)


def read_counts(config: Params, name: str) -> list[int]:
    """Return `config[name]`, which must be a short list of positive whole numbers."""
    values = config[name]
    if not (_is_list_of(values, lambda value: _is_count(value, MAX_WIDTH)) and len(values) <= MAX_DEPTH):
        raise UserError(f"`{name}` is {values!r}, and must be a short list of positive whole numbers.")
    return [int(value) for value in values]


def read_number(config: Params, name: str, unset: float) -> float:
    """Return `config[name]`, which must be a finite number, or `unset` if it is None."""
    value = unset if config[name] is None else config[name]
    if not _is_number(value):
        raise UserError(f"`{name}` is {value!r}, and must be a finite number.")
    return float(value)


def read_factor(config: Params) -> LatentScale:
    """Return the scale that `scaling_factor` alone states. A null states none."""
    if config["scaling_factor"] is None:
        return LatentScale.unknown()
    return LatentScale(read_number(config, "scaling_factor", 1.0))


def channel_statistics(config: Params) -> tuple[tuple[float, ...], ...] | tuple[None, None]:
    """Return the latents' mean and std by channel. As in diffusers' pipelines, both must be set."""
    pair = config["latents_mean"], config["latents_std"]
    if None in pair:
        return None, None
    if not all(_is_list_of(values, _is_number) for values in pair):
        raise UserError("`latents_mean` and `latents_std` must be lists of finite numbers.")
    return tuple(tuple(map(float, values)) for values in pair)


def read_statistics(tensors: Tensors, names: Sequence[str], count: int) -> list[tuple[float, ...]]:
    """Return the values of the named tensors, each of which must hold `count` finite numbers."""
    for name in names:
        if name not in tensors or tensors[name].shape != (count,) or not tensors[name].isfinite().all():
            raise UserError(f"its latent statistic `{name}` is missing, or is not {count} finite numbers.")
    return [tuple(tensors[name].tolist()) for name in names]


def count_numbered(tensors: Tensors, prefix: str) -> int:
    """Return how many different numbers follow `prefix` in the tensors' names."""
    return len({match[1] for key in tensors if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", key))})


def infer_size(tensors: Tensors, pattern: str, axis: int = 0) -> int:
    """Return the most common size along `axis` of the weights whose names start with `pattern`.

    With a majority vote, one misshapen weight is reported as such instead of changing the architecture.
    """
    sizes = [
        value.shape[axis] for key, value in tensors.items() if re.match(pattern, key) and value.ndim > axis
    ]
    if not sizes:
        raise UserError("it has no weight named " + pattern.replace("\\", "") + ".")
    return statistics.mode(sizes)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_count(value: Any, most: int) -> bool:
    return _is_number(value) and value == int(value) and 1 <= value <= most


def _is_list_of(values: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple) and len(values) > 0 and all(map(accepts, values))
