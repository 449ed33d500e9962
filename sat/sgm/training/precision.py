"""Mixed precision. Weights, gradients and losses stay in float32; only the networks compute in half."""

from dataclasses import dataclass

import torch

from sgm.training.settings import DeepSpeedSettings


@dataclass
class LossScale:
    """What a loss is multiplied by so that its float16 gradients do not underflow."""

    value: float = 1.0
    good_steps: int = 0


class Precision:
    def __init__(self, settings: DeepSpeedSettings, device: torch.device) -> None:
        self._float16 = settings.fp16
        self._device_type = device.type
        self._is_mixed = settings.bf16.enabled or self._float16.enabled
        self.loss_scale = LossScale(2.0**self._float16.initial_scale_power if self._float16.enabled else 1.0)

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self._float16.enabled else torch.bfloat16
        return torch.autocast(self._device_type, dtype, enabled=self._is_mixed)

    def update(self, finite: bool) -> None:
        """Halve the scale after an overflow, and double it after a window of steps without one."""
        if not self._float16.enabled:
            return
        scale = self.loss_scale
        if not finite:
            self.loss_scale = LossScale(max(scale.value / 2, 1.0))
        elif scale.good_steps + 1 >= self._float16.loss_scale_window:
            self.loss_scale = LossScale(scale.value * 2)
        else:
            scale.good_steps += 1

    def restore(self, saved: LossScale) -> None:
        if self._float16.enabled:
            self.loss_scale = saved
