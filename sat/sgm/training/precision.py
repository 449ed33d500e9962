"""Mixed precision: autocast, and the loss scale of float16."""

from dataclasses import dataclass

import torch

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
            scale.good_steps = 0
            scale.overflows += 1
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
