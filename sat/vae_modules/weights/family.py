"""What an adapter says about a model family, and the tools that the adapters share."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from vae_modules.weights.files import Tensors

logger = logging.getLogger(__name__)

Params = dict[str, Any]
# One way to name weights: from our key and its network's params to the key in a file.
Naming = Callable[[str, Params], str]

AUTOENCODER = "vae_modules.autoencoder.VideoAutoencoder"

# Far above any published model, and low enough that a wrong config cannot stall the build.
MAX_WIDTH = 2**16
MAX_DEPTH = 64


class Family(ABC):
    """Translates one family's configs and weight names between other projects' and ours."""

    name: ClassVar[str]
    diffusers_class: ClassVar[str]
    encoder_target: ClassVar[str]
    decoder_target: ClassVar[str]
    # Every option of the diffusers class, at the value that it takes when config.json omits it.
    diffusers_defaults: ClassVar[Params]
    # The files of original weights, as the publisher's folders name them.
    published_files: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def from_diffusers(self, config: Params) -> tuple[Params, Params]:
        """The encoder's and the decoder's params for a complete diffusers config."""

    @abstractmethod
    def to_diffusers(self, encoder: Params, decoder: Params) -> Params:
        """The options of a diffusers config that fix the architecture."""

    @abstractmethod
    def diffusers_key(self, key: str, params: Params) -> str:
        """diffusers' name for one of our weights."""

    def namings(self) -> list[Naming]:
        """Every foreign naming that this family's weights come in."""
        return [self.diffusers_key]

    def infer(self, tensors: Tensors) -> tuple[Params, Params, LatentScale] | None:
        """The encoder's and decoder's params and the scale, if these are the family's original weights."""
        return None

    def read_scale(self, config: Params) -> LatentScale:
        """The latent scale that a diffusers config states."""
        config = self.diffusers_defaults | config
        mean, std = channel_statistics(config, config["latent_channels"])
        return LatentScale(
            number(config, "scaling_factor", 1.0), number(config, "shift_factor", 0.0), mean, std
        )

    def write_scale(self, scale: LatentScale, channels: int) -> Params:
        """The options of a diffusers config that state `scale`."""
        return {
            "scaling_factor": scale.scaling_factor,
            "shift_factor": scale.shift_factor,
            "latents_mean": scale.mean,
            "latents_std": scale.std,
        }

    def architecture(self, encoder: Params, decoder: Params) -> Params:
        return {
            "target": AUTOENCODER,
            "params": {
                "encoder_config": {"target": self.encoder_target, "params": encoder},
                "decoder_config": {"target": self.decoder_target, "params": decoder},
            },
        }


def rename(key: str, *rules: tuple[str, str | Callable[[re.Match[str]], str]]) -> str:
    """Apply each pattern and its replacement in turn."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def lift_quant_convs(key: str) -> str:
    """diffusers keeps the 1x1 convolutions round the latent beside its networks; we keep them inside."""
    return re.sub(r"^(?:encoder|decoder)\.(?=(?:post_)?quant_conv\.)", "", key)


def require(options: Mapping[str, Any], **expected: Any) -> None:
    """Refuse an option at any value but the one that both sides implement."""
    for name, value in expected.items():
        if _plain(options[name]) != _plain(value):
            raise UserError(f"`{name}` is {options[name]!r}, and only {value!r} is supported.")


def require_alike(encoder: Params, decoder: Params, *names: str) -> None:
    for name in names:
        if _plain(encoder[name]) != _plain(decoder[name]):
            raise UserError(
                f"`{name}` is {encoder[name]!r} in the encoder and {decoder[name]!r} in the decoder, "
                "and the format has one value for both."
            )


def count(config: Params, name: str, most: int = MAX_WIDTH) -> int:
    value = config[name]
    if not _is_count(value, most):
        raise UserError(f"`{name}` is {value!r}, and must be a whole number from 1 to {most}.")
    return int(value)


def counts(config: Params, name: str) -> list[int]:
    values = config[name]
    if not (_is_list_of(values, lambda value: _is_count(value, MAX_WIDTH)) and len(values) <= MAX_DEPTH):
        raise UserError(f"`{name}` is {values!r}, and must be a short list of positive whole numbers.")
    return [int(value) for value in values]


def number(config: Params, name: str, unset: float) -> float:
    value = unset if config[name] is None else config[name]
    if not _is_number(value):
        raise UserError(f"`{name}` is {value!r}, and must be a finite number.")
    return float(value)


def channel_statistics(config: Params, channels: int) -> tuple[tuple[float, ...], ...] | tuple[None, None]:
    """The latents' mean and deviation. As in diffusers' pipelines, they count only as a pair."""
    pair = config["latents_mean"], config["latents_std"]
    if None in pair:
        return None, None
    if not all(_is_list_of(values, _is_number) for values in pair):
        raise UserError("`latents_mean` and `latents_std` must be lists of finite numbers.")
    if any(len(values) != channels for values in pair):
        # diffusers builds such a model, since only its pipelines read the statistics.
        logger.warning("Ignoring `latents_mean` and `latents_std`: they are not for %d channels.", channels)
        return None, None
    return tuple(tuple(map(float, values)) for values in pair)


def commonest(values: Iterable[int]) -> int:
    return Counter(values).most_common(1)[0][0]


def extent(tensors: Tensors, pattern: str, axis: int = 0) -> int:
    """The usual size along `axis` of the weights whose names start with a match of `pattern`.

    A vote, so that one misshapen weight is reported as such and does not change the architecture.
    """
    sizes = [
        value.shape[axis] for key, value in tensors.items() if re.match(pattern, key) and value.ndim > axis
    ]
    if not sizes:
        raise UserError("it has no weight named " + pattern.replace("\\", "") + ".")
    return commonest(sizes)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_count(value: Any, most: int) -> bool:
    return _is_number(value) and value == int(value) and 1 <= value <= most


def _is_list_of(values: Any, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(values, list | tuple) and len(values) > 0 and all(map(accepts, values))
