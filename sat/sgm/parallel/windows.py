"""Norm windows: which frames share statistics, and pooling those statistics across ranks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel.region import Region
from sgm.recording import cached_constant


@dataclass(frozen=True)
class NormWindow:
    """The frames that share a norm's statistics: runs of `latents` latents, with latent 0 in the first."""

    latents: int | None  # 0: every frame apart, at every depth. None: the whole clip.

    @classmethod
    def parse(cls, setting: str | int, time_factor: int) -> Self:
        """From "frame", "clip", or a count of video frames."""
        if setting in ("frame", "clip"):
            return cls(0 if setting == "frame" else None)
        if not isinstance(setting, int) or setting < 1 or setting % time_factor:
            raise UserError(
                f"norm_window is {setting!r}. Give 'frame', 'clip', or a count of frames that is a "
                f"multiple of {time_factor}."
            )
        return cls(setting // time_factor)

    def starts_at(self, latent: int, leading: int = 1) -> bool:
        """Whether a chunk may begin at this latent. The first window has `leading` latents more."""
        if latent == 0 or self.latents == 0:
            return True
        return self.latents is not None and latent > leading and (latent - leading) % self.latents == 0

    @classmethod
    def covering(cls, windows: Iterable[Self]) -> Self:
        """The shortest window that ends only where all of `windows` do."""
        lengths = {window.latents for window in windows} - {0}
        return cls(None if None in lengths else math.lcm(*filter(None, lengths)) if lengths else 0)


FRAME = NormWindow(0)
CLIP = NormWindow(None)


class Moments(NamedTuple):
    """The moments of whole frames, for all the windows that a piece touches."""

    mean: Tensor  # [B, frames, G], as is the next
    variance: Tensor
    cuts: Sequence[int]  # the windows' edges among those frames
    own: range  # the piece's frames among them


def pool_moments(mean: Tensor, variance: Tensor, region: Region, window: NormWindow) -> Moments:
    """From the [B, T, G] moments of this rank's part of each frame, those that its windows need.

    Only statistics travel, in one all-reduce, and only if a window spans ranks.
    """
    grid = region.grid
    own = region.box.time
    latents = region.cuts[0]
    frames = own
    starts_at = partial(window.starts_at, leading=region.framing.leading)
    if not starts_at(latents[0]):
        raise UserError(
            f"A chunk begins at latent {latents[0]}, inside a norm's window. Give that norm a `window` "
            "attribute, or set the network's `window` to the widest of its norms'."
        )
    bands = grid.size // grid.shape[0]
    if bands > 1 or not all(starts_at(cut) or cut == latents[-1] for cut in latents):
        frames = region.chunk.time
        band = grid.rank % bands
        place = (0, 0, own.start - frames.start, frames.stop - own.stop, 0, 0, band, bands - band - 1)
        table = grid.sum(F.pad(torch.stack([mean, variance])[:, None], place))  # [2, bands, B, T, G]
        areas = tuple(math.prod(box.shape[1:]) for box in region.boxes[:bands])
        mean, variance = pool(table[0], table[1], _shares(areas, mean.dtype, mean.device), dim=0)
        mean = mean[0]
        variance = variance[0]
    among = range(own.start - frames.start, own.stop - frames.start)
    if window == FRAME or not own:
        return Moments(mean, variance, range(len(frames) + 1), among)
    starts = map(region.frame_at, filter(starts_at, range(latents[0] + 1, latents[-1])))
    inner = (start - frames.start for start in starts if frames.start < start < frames.stop)
    return Moments(mean, variance, (0, *inner, len(frames)), among)


def pool(mean: Tensor, variance: Tensor, share: Tensor | float, dim: int) -> tuple[Tensor, Tensor]:
    """The law of total variance, which never squares an uncentred value."""
    pooled = (mean * share).sum(dim, keepdim=True)
    return pooled, ((variance + (mean - pooled).square()) * share).sum(dim, keepdim=True)


@cached_constant(maxsize=256)  # making a CUDA tensor from a list stalls the stream
def _shares(areas: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([area / sum(areas) for area in areas], dtype=dtype, device=device).view(-1, 1, 1, 1)
