"""Change the channels of a network's pictures. What to change is read from its stages, for any family."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sgm.config.targets import target_of
from sgm.errors import UserError
from sgm.io.tensor_files import Tensors
from sgm.layers import Conv, Network, Stage
from sgm.layers.network import stages_in
from sgm.layers.patches import FromPatches, ToPatches

# What the families call the param that counts a picture's channels.
_ENCODER_PARAMS = ("image_channels", "in_channels")
_DECODER_PARAMS = ("image_channels", "out_ch", "out_channels")


@dataclass(frozen=True)
class PixelEnd:
    """The layer that reads an encoder's pictures, or writes a decoder's.

    Attributes:
        outside: The stages between it and the pictures, in the order in which they run. They have no weights.
            A decoder that upscales counts its channels before the pixel shuffle, which is not among them.
    """

    conv: Conv | nn.Linear
    outside: list[Stage]

    def picked(self, weight: Tensor, dim: int, channels: int, sources: Sequence[int | None]) -> Tensor:
        """`weight` for pictures whose channel `i` is the old `sources[i]`. None stands for zeros.

        Args:
            dim: The axis of `weight` that runs over a patch of pictures with so many `channels`.
        """
        run = 1  # of consecutive values in one channel
        for stage in self.outside:
            if isinstance(stage, ToPatches | FromPatches):
                time, space = stage.cell
                for axis in stage.order.partition("c")[2]:
                    run *= time if axis == "t" else space
        old = weight.unflatten(dim, (-1, channels, run)).unbind(dim + 1)
        new = [torch.zeros_like(old[0]) if source is None else old[source] for source in sources]
        return torch.stack(new, dim + 1).flatten(dim, dim + 2)


def pixel_ends(network: Network, is_decoder: bool) -> Iterator[PixelEnd]:
    """That of the network's stages, and then that of any shortcut round them."""
    for stages in filter(None, (network.stages(), stages_in(network.bypass))):
        weighted = [index for index, stage in enumerate(stages) if list(stage.parameters())]
        if not weighted:
            raise _refusal(network, "its shortcut has no weights")
        end = -1 if is_decoder else 0
        place = weighted[end]
        convs: list[Any] = [layer for layer in stages[place].modules() if isinstance(layer, Conv)]
        convs = convs or [layer for layer in stages[place].modules() if isinstance(layer, nn.Linear)]
        if not convs:
            raise _refusal(network, "its layer next to the pixels is no sgm.layers.Conv or nn.Linear")
        outside = stages[place + 1 :] if is_decoder else stages[:place]
        yield PixelEnd(convs[end], [stage for stage in outside if stage is not network.appended_stage])


def config_with_channels(network: Network, channels: int, is_decoder: bool) -> dict[str, Any]:
    """The `target` and `params` of the same network for pictures of so many channels."""
    params = network.params | {_channels_param(network, is_decoder): channels}
    return {"target": target_of(network), "params": params}


def weights_with_channels(
    network: Network, widened: Network, sources: Sequence[int | None], is_decoder: bool
) -> Tensors:
    """The weights for `widened`, whose pictures' channel `i` is channel `sources[i]` of `network`'s.

    A source of None has weights of zero.
    """
    channels = network.params[_channels_param(network, is_decoder)]
    changed: dict[Tensor, Tensor] = {}
    for end in pixel_ends(network, is_decoder):
        for weight in end.conv.parameters() if is_decoder else [end.conv.weight]:
            changed[weight] = end.picked(weight.detach(), 0 if is_decoder else 1, channels, sources)
    weights = [changed.get(weight, weight.detach()) for weight in network.state_dict(keep_vars=True).values()]
    wanted = widened.state_dict()
    if [weight.shape for weight in weights] != [weight.shape for weight in wanted.values()]:
        raise _refusal(network, "more of its layers depend on them than the one next to the pixels")
    return dict(zip(wanted, weights, strict=True))


def _channels_param(network: Network, is_decoder: bool) -> str:
    names = _DECODER_PARAMS if is_decoder else _ENCODER_PARAMS
    name = next((name for name in names if name in network.params), None)
    if name is None:
        raise _refusal(network, f"none of its params is named {' or '.join(names)}")
    return name


def _refusal(network: Network, reason: str) -> UserError:
    return UserError(
        f"Cannot change the picture's channels of {type(network).__name__}: {reason}. "
        "docs/converting.md says what a network needs."
    )
