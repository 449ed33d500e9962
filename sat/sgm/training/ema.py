"""The moving average of the weights, which validation and sampling use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn


class EMA:
    """An exponential moving average of `parameters`, kept in `weights`. A `decay` of 0 turns it off."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], decay: float) -> None:
        self._decay = decay
        self._parameters = dict(parameters) if decay else {}
        self.weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Move the averages towards the parameters. `step` counts from 0."""
        if self.weights:
            # The decay warms up, so that the initial weights fade quickly.
            decay = min(self._decay, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(self.weights.values()), list(self._parameters.values()), 1 - decay)

    def load(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Set the averages from a state dict."""
        for name, average in self.weights.items():
            average.copy_(weights[name])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this context, the model's parameters hold the averages."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        # In place, since ZeRO's parameters are views of its own buffer.
        for name, parameter in self._parameters.items():
            current = parameter.detach().clone()
            parameter.copy_(self.weights[name])
            self.weights[name] = current
