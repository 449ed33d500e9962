"""A picture of a reconstruction: a few frames, above their reconstructions, above maps of the error."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.data.video.alpha import on_checkerboard
from sgm.volumes.boxes import ceil_div

_COLUMNS = 6
_MAX_SIDE = 1024  # of a frame in the picture
_WHITE_ERROR = 0.25  # of the full range; fixed, so that different models' maps compare


class Strip:
    """Keeps a few frames, spread evenly over a clip whose length is not known beforehand.

    Attributes:
        source: The clip's name.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self._columns: list[Tensor] = []
        self._frames = 0
        self._step = 1

    def update(self, original: Tensor, reconstruction: Tensor) -> None:
        """Add the next frames, both `[C, t, H, W]` in [-1, 1]. Alpha shows as a checkerboard."""
        for a, b in zip(original.unbind(1), reconstruction.unbind(1), strict=True):
            if self._frames % self._step == 0:
                self._columns.append(_column(a, b.clamp(-1, 1)))
                if len(self._columns) > 2 * _COLUMNS:
                    self._columns = self._columns[::2]
                    self._step *= 2
            self._frames += 1

    def picture(self) -> Tensor:
        """The strip of up to six frames as a still, `[3, 1, 3 * H, 6 * W]` in [-1, 1]."""
        count = len(self._columns)
        chosen = torch.linspace(0, count - 1, min(count, _COLUMNS)).round().int().tolist()
        return torch.cat([self._columns[index] for index in chosen], dim=-1)[:, None]


def _column(original: Tensor, reconstruction: Tensor) -> Tensor:
    error = (original - reconstruction).abs().mean(0) / 2 / _WHITE_ERROR
    heat = torch.stack([3 * error - channel for channel in range(3)]).clamp(0, 1)  # black, red, yellow, white
    shrink = ceil_div(max(error.shape), _MAX_SIDE)
    pictures = [on_checkerboard(original), on_checkerboard(reconstruction), 2 * heat - 1]
    panels = F.avg_pool2d(torch.stack(pictures), shrink, ceil_mode=True)
    return torch.cat(panels.unbind(), dim=1).cpu()
