"""Norm windows: which frames share statistics, and pooling those statistics across ranks."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel.region import Region, Scale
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

    def starts_at(self, latent: int) -> bool:
        """Whether a chunk may begin at this latent."""
        if latent == 0 or self.latents == 0:
            return True
        return self.latents is not None and latent > 1 and (latent - 1) % self.latents == 0

    @classmethod
    def covering(cls, windows: Iterable[Self]) -> Self:
        """The shortest window that ends only where all of `windows` do."""
        lengths = {window.latents for window in windows} - {0}
        return cls(None if None in lengths else math.lcm(*filter(None, lengths)) if lengths else 0)


FRAME, CLIP = NormWindow(0), NormWindow(None)


def pool_moments(mean: Tensor, variance: Tensor, region: Region, window: NormWindow) -> tuple[Tensor, Tensor]:
    """From the [B, T, G] moments of this rank's part of each frame to those of each frame's window.

    Only statistics travel, in one all-reduce, and only if a window spans ranks.
    """
    grid, own = region.grid, region.box.time
    latents, frames = region.cuts[0], own
    if not window.starts_at(latents[0]):
        raise UserError(
            f"A chunk begins at latent {latents[0]}, inside a norm's window. Give that norm a `window` "
            "attribute, or set the network's `window` to the widest of its norms'."
        )
    bands = grid.size // grid.shape[0]
    if bands > 1 or not all(window.starts_at(cut) or cut == latents[-1] for cut in latents):
        frames = region.chunk.time
        band = grid.rank % bands
        place = (0, 0, own.start - frames.start, frames.stop - own.stop, 0, 0, band, bands - band - 1)
        table = grid.sum(F.pad(torch.stack([mean, variance])[:, None], place))  # [2, bands, B, T, G]
        areas = tuple(math.prod(box.shape[1:]) for box in region.boxes[:bands])
        mean, variance = _pool(table[0], table[1], _shares(areas, mean.dtype, mean.device), dim=0)
        mean, variance = mean[0], variance[0]
    if window == FRAME or not own:
        part = slice(own.start - frames.start, own.stop - frames.start)
        return mean[:, part], variance[:, part]

    means, variances = [], []
    for span in _windows(window, latents[0], latents[-1], region.scale):
        if (count := min(span.stop, own.stop) - max(span.start, own.start)) > 0:
            part = slice(span.start - frames.start, span.stop - frames.start)
            pooled = _pool(mean[:, part], variance[:, part], 1 / len(span), dim=1)
            means.append(pooled[0].expand(-1, count, -1))
            variances.append(pooled[1].expand(-1, count, -1))
    return torch.cat(means, 1), torch.cat(variances, 1)


def _pool(mean: Tensor, variance: Tensor, share: Tensor | float, dim: int) -> tuple[Tensor, Tensor]:
    """The law of total variance, which never squares an uncentred value."""
    pooled = (mean * share).sum(dim, keepdim=True)
    return pooled, ((variance + (mean - pooled).square()) * share).sum(dim, keepdim=True)


def _windows(window: NormWindow, start: int, stop: int, scale: Scale) -> list[range]:
    edges = [start, *filter(window.starts_at, range(start + 1, stop)), stop]
    return [range(*frames) for frames in itertools.pairwise(map(scale.frames, edges))]


@cached_constant(maxsize=256)  # making a CUDA tensor from a list stalls the stream
def _shares(areas: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([area / sum(areas) for area in areas], dtype=dtype, device=device).view(-1, 1, 1, 1)
