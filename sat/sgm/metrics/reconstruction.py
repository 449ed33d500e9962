"""Reconstruction metrics and latent statistics, for validation and for evaluation.

Videos are passed as `[C, T, H, W]` in [-1, 1]. The metrics are computed on [0, 1], as papers report them.
Alpha counts as a fourth channel. The perceptual distance is then the mean of those on black and on white.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.data.video.alpha import on_black_and_white

ImageDistance = Callable[[Tensor, Tensor], Tensor]
"""Takes two batches of images `[N, 3, H, W]` in [-1, 1], and returns `[N]` distances."""

MAX_PSNR = 100.0  # of equal videos; infinity would swamp a mean and has no place in JSON
_SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5
_SSIM_C1 = 0.01**2
_SSIM_C2 = 0.03**2


def psnr(original: Tensor, reconstruction: Tensor) -> float:
    """The PSNR in decibels of two videos `[C, T, H, W]` in [-1, 1].

    It is taken from the mean squared error of the whole clip, and is at most 100.
    """
    return _decibels(_squared_error(original, reconstruction).item())


def ssim(original: Tensor, reconstruction: Tensor) -> float:
    """The structural similarity (Wang et al., 2004) of two videos `[C, T, H, W]` in [-1, 1].

    It uses an 11x11 Gaussian window, and is averaged over channels and frames.
    """
    frames = zip(original.unbind(1), reconstruction.unbind(1), strict=True)
    return torch.stack([_frame_ssim(a, b) for a, b in frames]).mean().item()


def flicker(original: Tensor, reconstruction: Tensor) -> float:
    """The mean absolute change of the error from frame to frame, for two videos `[C, T, H, W]` in [-1, 1].

    It is 0 if the error is the same in every frame.
    """
    return _flicker(original, reconstruction).item()


class ClipMeter:
    """Accumulates the metrics of one clip, chunk by chunk. The chunks' lengths do not change the result.

    The sums stay on the frames' device, so only `result` waits for a GPU.

    Args:
        perceptual: A distance between images, such as a `PerceptualDistance`, to report as `perceptual`.
        psnr_only: Whether to skip the other metrics, which take longer.

    Example:
        >>> meter = ClipMeter()
        >>> meter.update(torch.zeros(3, 5, 16, 16), torch.full((3, 5, 16, 16), 0.2))
        >>> round(meter.result()["psnr"])
        20
    """

    def __init__(self, perceptual: ImageDistance | None = None, *, psnr_only: bool = False) -> None:
        self.frames = 0
        self._perceptual = perceptual
        self._psnr_only = psnr_only
        self._values: dict[str, _Mean] = {}
        self._previous: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def update(self, original: Tensor, reconstruction: Tensor) -> None:
        """Add the next frames, `[C, T, H, W]` in [-1, 1]. The reconstruction is clamped to that range."""
        # Frame by frame, so that measuring needs little memory beside the model.
        for a, b in zip(original.split(1, dim=1), reconstruction.split(1, dim=1), strict=True):
            self._add_frame(a.to(b.device, torch.float32), b.float().clamp(-1, 1))

    def result(self) -> dict[str, float]:
        """The metrics so far: `psnr`, `ssim`, `flicker` (from two frames on) and `perceptual` (if given)."""
        means = {name: float(mean.total) / mean.count for name, mean in self._values.items()}
        return {"psnr": _decibels(means.pop("squared_error")), **means}

    def _add_frame(self, a: Tensor, b: Tensor) -> None:
        self.frames += 1
        self._record("squared_error", _squared_error(a, b))
        if self._psnr_only:
            return
        self._record("ssim", _frame_ssim(a, b))
        if self._perceptual is not None:
            images = (on_black_and_white(frame.transpose(0, 1)) for frame in (a, b))
            self._record("perceptual", self._perceptual(*images).mean())
        if self._previous is not None:
            last_a, last_b = self._previous
            self._record("flicker", _flicker(torch.cat([last_a, a], 1), torch.cat([last_b, b], 1)))
        self._previous = a, b

    def _record(self, name: str, value: Tensor) -> None:
        mean = self._values.setdefault(name, _Mean())
        mean.total = mean.total + value.double().squeeze()
        mean.count += 1


def mean_scores(clips: Iterable[dict[str, float]]) -> dict[str, float]:
    """The mean of each metric over the clips that have it. Every clip counts once, whatever its length."""
    values: dict[str, list[float]] = {}
    for clip in clips:
        for name, value in clip.items():
            values.setdefault(name, []).append(value)
    return {name: fmean(scores) for name, scores in values.items()}


class LatentMeter:
    """Accumulates the mean and standard deviation of each latent channel.

    It can be pickled, so ranks can gather their meters and `merge` them.

    Attributes:
        count: The number of values seen in each channel.
        mean: The mean of each channel, `[C]` in float64.
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean = torch.zeros((), dtype=torch.float64)
        self._squares = torch.zeros((), dtype=torch.float64)  # of the differences from the mean, summed

    def update(self, latents: Tensor) -> None:
        """Add latents `[B, C, t, h, w]`."""
        values = latents.detach().to("cpu", torch.float64).transpose(0, 1).flatten(1)
        variance, mean = torch.var_mean(values, dim=1, correction=0)
        self._add(values.shape[1], mean, variance * values.shape[1])

    def merge(self, other: "LatentMeter") -> None:
        """Add all the latents that `other` has seen."""
        if other.count:
            self._add(other.count, other.mean, other._squares)

    def state_dict(self) -> dict[str, Any]:
        """All that it has accumulated."""
        return {"count": self.count, "mean": self.mean, "squares": self._squares}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Undo `state_dict`."""
        meter = cls()
        meter.count = state["count"]
        meter.mean = state["mean"]
        meter._squares = state["squares"]
        return meter

    @property
    def std(self) -> Tensor:
        """The standard deviation of each channel, `[C]` in float64."""
        return (self._squares / self.count).sqrt()

    def _add(self, count: int, mean: Tensor, squares: Tensor) -> None:
        # Chan's pairwise update, which keeps its precision when the mean dwarfs the deviation.
        total = self.count + count
        shift = mean - self.mean
        self._squares = self._squares + squares + shift.square() * (self.count * count / total)
        self.mean = self.mean + shift * (count / total)
        self.count = total


@dataclass
class _Mean:
    total: Tensor | float = 0.0
    count: int = 0


def _unit(pixels: Tensor) -> Tensor:
    return (pixels.to(torch.promote_types(pixels.dtype, torch.float32)) + 1) / 2


def _squared_error(a: Tensor, b: Tensor) -> Tensor:
    return (_unit(a) - _unit(b)).square().mean()


def _flicker(a: Tensor, b: Tensor) -> Tensor:
    return (_unit(b) - _unit(a)).diff(dim=1).abs().mean()


def _decibels(squared_error: float) -> float:
    return -10 * math.log10(max(squared_error, 10 ** (-MAX_PSNR / 10)))


def _frame_ssim(a: Tensor, b: Tensor) -> Tensor:
    # Variances are differences of near-equal terms, which float32 (TF32 on CUDA) would blur.
    a, b = _unit(a).double(), _unit(b).double()
    mean_a, mean_b, square_a, square_b, product = _blur(torch.stack([a, b, a * a, b * b, a * b]))
    means = mean_a * mean_b
    squared_means = mean_a.square() + mean_b.square()
    luminance = (2 * means + _SSIM_C1) / (squared_means + _SSIM_C1)
    structure = (2 * (product - means) + _SSIM_C2) / (square_a + square_b - squared_means + _SSIM_C2)
    return (luminance * structure).mean()


def _blur(images: Tensor) -> Tensor:
    """Gaussian means over the windows that fit; along a side shorter than the window, it shrinks."""
    for dim in (-2, -1):
        taps = min(_SSIM_WINDOW, images.shape[dim])
        offsets = torch.arange(taps, dtype=torch.float64) - (taps - 1) / 2
        weights = F.softmax(-offsets.square() / (2 * _SSIM_SIGMA**2), dim=0).tolist()
        length = images.shape[dim] - taps + 1
        blurred = torch.zeros_like(images.narrow(dim, 0, length))
        for tap, weight in enumerate(weights):
            blurred.add_(images.narrow(dim, tap, length), alpha=weight)
        images = blurred
    return images
