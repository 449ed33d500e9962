"""What training asks of a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from sgm.inference import Runner
from sgm.parallel import Grid


class Autoencoder(Protocol):
    """An `nn.Module` that takes and returns whole tensors on every rank that shares a clip.

    After each of those ranks calls `backward()` on the same loss, the parameters' gradients summed over
    them are one process's. Those of its `regularizer`, which sees whole tensors, are whole on each.
    """

    encoder: Any
    regularizer: Any
    latent_scale: Any  # a dataclass
    source_config: dict[str, Any]
    checkpoint_activations: bool

    @property
    def architecture(self) -> dict[str, Any]: ...
    @property
    def grid(self) -> Grid: ...
    @property
    def runner(self) -> Runner: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def last_layer(self) -> torch.Tensor: ...
    @property
    def encode(self) -> Callable[..., Any]: ...
    @property
    def decode(self) -> Callable[..., torch.Tensor]: ...

    def __call__(self, x: torch.Tensor, seeds: Sequence[int]) -> tuple[Any, torch.Tensor, dict[str, Any]]: ...
    def train(self, mode: bool = True) -> Any: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...
