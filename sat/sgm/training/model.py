"""The model as training sees it: its interface, its mixed precision and the average of its weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from sgm.inference.autoencoder import Autoencoder
from sgm.training.settings import DeepSpeedSettings


@dataclass
class LossScale:
    """The factor that keeps float16 gradients from underflowing, and the counts that decide its changes."""

    value: float = 1.0
    good_steps: int = 0  # since the last overflow or change
    overflows: int = 0  # since it last grew


class MixedPrecision:
    """Autocast and dynamic loss scaling, as `deepspeed.bf16` and `deepspeed.fp16` set them.

    Only the networks compute in half precision. Weights, gradients and losses stay in float32.
    """

    def __init__(self, settings: DeepSpeedSettings, device: torch.device) -> None:
        self._float16 = settings.fp16
        self._device_type = device.type
        self._is_mixed = settings.bf16.enabled or self._float16.enabled
        self._adapts = self._float16.enabled and not self._float16.loss_scale
        first = self._float16.loss_scale or 2.0**self._float16.initial_scale_power
        self.loss_scale = LossScale(first if self._float16.enabled else 1.0)

    def autocast(self) -> torch.autocast:
        """The context to run a network in. It does nothing in a float32 run."""
        dtype = torch.float16 if self._float16.enabled else torch.bfloat16
        return torch.autocast(self._device_type, dtype, enabled=self._is_mixed)

    def update(self, finite: bool) -> None:
        """Halve the scale from the `hysteresis`-th overflow on, and double it after a window without one."""
        if not self._adapts:
            return
        scale = self.loss_scale
        if not finite:
            scale.good_steps, scale.overflows = 0, scale.overflows + 1
            if scale.overflows >= self._float16.hysteresis:
                scale.value = max(scale.value / 2, self._float16.min_loss_scale)
        elif scale.good_steps + 1 >= self._float16.loss_scale_window:
            self.loss_scale = LossScale(scale.value * 2)
        else:
            scale.good_steps += 1

    def restore(self, saved: LossScale) -> None:
        """Continue with a checkpoint's loss scale, if this run's scale adapts."""
        if self._adapts:
            self.loss_scale = saved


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


@torch.no_grad()
def teacher_pictures(
    teacher: Autoencoder, latent: torch.Tensor, clips: torch.Tensor, precision: MixedPrecision
) -> torch.Tensor:
    """What `teacher` decodes the `latent` `[B, C, t, h, w]` of `clips` to, in their shape and type."""
    frames, height, width = clips.shape[2:]
    with precision.autocast():
        return teacher.decode(latent.detach())[:, :, :frames, :height, :width].to(clips.dtype)


@contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """Convolve by algorithms that sum in a fixed order, or a resumed run would drift from an unbroken one."""
    before = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
