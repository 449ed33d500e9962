"""A video beside its reconstruction, with a label on each."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from sgm.data.video.alpha import RGB

_LABELS = ("Input", "Output")
_LEAST_FONT = 9  # pixels; smaller letters cannot be read
_LINES = 28  # of text in a frame's short side
_LEAST_SIDE = 48  # in a smaller frame, a label would hide much of the picture


def side_by_side(original: Tensor, reconstruction: Tensor) -> Tensor:
    """Join two videos `[C, T, H, W]` in [-1, 1] to `[C, T, H, 2 * W]`, with a label in each top left corner.

    Frames under 48 pixels a side get no labels.
    """
    height, width = original.shape[2:]
    video = torch.cat([original, reconstruction], dim=-1)
    side = min(height, width)
    if side < _LEAST_SIDE:
        return video
    for left, text in zip((0, width), _LABELS, strict=True):
        label = _label(text, max(_LEAST_FONT, side // _LINES))
        corner = video[:, :, : label.shape[0], left : left + label.shape[1]]
        corner[:RGB] = label.to(video, non_blocking=True)
        corner[RGB:] = 1  # opaque
    return video


@lru_cache(maxsize=8)
def _label(text: str, size: int) -> Tensor:
    """White letters on black, `[h, w]` in [-1, 1]."""
    font = ImageFont.load_default(size)
    margin = size // 4
    plate = Image.new("L", (round(font.getlength(text)) + 2 * margin, size + 2 * margin))
    ImageDraw.Draw(plate).text((margin, plate.height / 2), text, fill=255, font=font, anchor="lm")
    return torch.from_numpy(np.array(plate)) / 127.5 - 1
