"""The timestep and the noise of one call or stream."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.workload import steps_of
from sgm.layers.conditioning import NoiseInjection, TimestepEmbedding
from sgm.layers.network import Network
from sgm.parallel.execution import Conditions
from sgm.parallel.grid import Grid
from sgm.volumes.boxes import ceil_div

Timestep = Tensor | Sequence[float] | float | None
"""One value for all clips, or one for each."""
Noise = bool | Sequence[Tensor]
"""Whether to draw noise, or the [H, W] picture of each `NoiseInjection`, in the order in which they run."""


def takes_timestep(network: nn.Module) -> bool:
    """Whether the network has a `TimestepEmbedding`."""
    return any(isinstance(layer, TimestepEmbedding) for layer in network.modules())


def checked_conditions(network: Network, x: Tensor, timestep: Timestep, noise: Noise) -> Conditions:
    """The conditions for the input `x`, [B, C, T, H, W]. With no timestep, the network's own applies."""
    return Conditions(_timestep(network, len(x), timestep), _pictures(network, x.shape[3:], noise))


def with_shared_noise(conditions: Conditions, grid: Grid) -> Conditions:
    """The same, with rank 0's noise on every rank."""
    shared = {layer: grid.share_tensor(each, each.device) for layer, each in conditions.noise.items()}
    return Conditions(
        conditions.timestep, {layer: each for layer, each in shared.items() if each is not None}
    )


def _timestep(network: Network, batch: int, timestep: Timestep) -> Tensor | None:
    if not takes_timestep(network):
        if timestep is not None:
            raise UserError(f"This {type(network).__name__} takes no timestep. Leave it out.")
        return None
    given = network.timestep if timestep is None else timestep
    values = torch.as_tensor(given, dtype=torch.float64).flatten()
    if len(values) not in (1, batch):
        raise UserError(f"There are {len(values)} timesteps for {batch} clips. Give one, or one for each.")
    if values.requires_grad:
        raise UserError("The timestep requires a gradient, which it cannot get. Detach it.")
    return values.to(next(network.parameters()).device).expand(batch)


def _pictures(network: Network, size: Sequence[int], noise: Noise) -> dict[Hashable, Tensor]:
    like = next(network.parameters())
    shapes: dict[Hashable, list[int]] = {}
    if noise is True and not any(isinstance(layer, NoiseInjection) for layer in network.modules()):
        noise = False
    if noise is False:
        return {}
    for step in steps_of(network):
        shape = [ceil_div(side, network.in_scale.space) * step.output.scale.space for side in size]
        shapes |= {layer: shape for layer in step.stage.modules() if isinstance(layer, NoiseInjection)}
    if noise is True:  # in diffusers' order and type, so that one seed gives the same pictures
        return {
            layer: torch.randn(shape, dtype=like.dtype, device=like.device) for layer, shape in shapes.items()
        }
    if (given := [list(picture.shape) for picture in noise]) != [*shapes.values()]:
        raise UserError(f"The noise has the shapes {given}, and this input needs {[*shapes.values()]}.")
    return {layer: picture.detach().to(like) for layer, picture in zip(shapes, noise, strict=True)}
