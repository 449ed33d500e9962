"""Pictures with a fourth channel: straight alpha, which in a tensor runs from -1 (clear) to 1 (opaque)."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sgm.data.video.frames import Size
from sgm.errors import UserError

RGB = 3
RGBA = 4

_SQUARE = 8  # pixels
_GREYS = (0.2, 0.6)


def check_channels(channels: int, subject: str = "channels") -> None:
    """Refuse a number of channels that no picture has. `subject` names it in the error."""
    if not isinstance(channels, int) or channels not in (RGB, RGBA):
        raise UserError(f"{subject} must be 3 for RGB, or 4 for RGB and alpha, not {channels!r}.")


def resize_rgba(
    pixels: np.ndarray, size: Size, kernel: Image.Resampling = Image.Resampling.BICUBIC
) -> np.ndarray:
    """Resize float32 `[H, W, 4]` from 0 to 1. A colour counts by its alpha, so hidden ones leave no fringe.

    It works in floats, since clipping the filter's overshoot before the division would tint the edges.
    """
    if pixels.shape[:2] == size:
        return pixels

    def resized(plane: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], kernel))

    weighted = np.dstack([resized(pixels[..., channel] * pixels[..., RGB]) for channel in range(RGB)])
    alpha = resized(pixels[..., RGB])[..., None]
    colours = np.divide(weighted, alpha, out=np.zeros_like(weighted), where=alpha > 0)
    return np.dstack([colours, alpha])


def composite(video: Tensor, background: Tensor | float = 1.0) -> Tensor:
    """Lay `[4, ..., H, W]` over a background in [-1, 1], white by default. RGB is returned as it is."""
    if len(video) != RGBA:
        return video
    opacity = (video[RGB:] + 1) / 2
    return video[:RGB] * opacity + background * (1 - opacity)


def on_checkerboard(video: Tensor) -> Tensor:
    """`composite` over grey squares, as editors show transparency."""
    rows, columns = (torch.arange(side, device=video.device) // _SQUARE for side in video.shape[-2:])
    return composite(video, video.new_tensor(_GREYS)[(rows[:, None] + columns) % 2])


def on_black_and_white(batch: Tensor) -> Tensor:
    """`[N, 4, ...]` as `[2N, 3, ...]`, for a network that knows only RGB. RGB is returned as it is.

    Each item is followed by its twin on white. The two determine its alpha and every visible colour.
    """
    if batch.shape[1] != RGBA:
        return batch
    views = [composite(batch.transpose(0, 1), level).transpose(0, 1) for level in (-1.0, 1.0)]
    return torch.stack(views, dim=1).flatten(0, 1)
