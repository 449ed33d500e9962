"""How close a reconstruction is, for validation and the `evaluate` task alike.

Frames come in as `[3, T, H, W]` in [-1, 1]. Every figure is of pixels in [0, 1], as papers report them.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

ImageDistance = Callable[[Tensor, Tensor], Tensor]  # two of [N, 3, H, W] in [-1, 1] -> [N]

_MAX_PSNR = 100.0  # of equal videos; infinity would swamp a mean and has no place in JSON
_SSIM_WINDOW, _SSIM_SIGMA, _SSIM_C1, _SSIM_C2 = 11, 1.5, 0.01**2, 0.03**2


def psnr(original: Tensor, reconstruction: Tensor) -> float:
    """Decibels, from the mean squared error of the whole clip."""
    return _decibels(_squared_error(original, reconstruction).item())


def ssim(original: Tensor, reconstruction: Tensor) -> float:
    """Wang et al.'s structural similarity with a Gaussian window, averaged over channels and frames."""
    frames = zip(original.unbind(1), reconstruction.unbind(1), strict=True)
    return torch.stack([_frame_ssim(a, b) for a, b in frames]).mean().item()


def flicker(original: Tensor, reconstruction: Tensor) -> float:
    """The mean absolute change of the error from one frame to the next: 0 for an error that holds still."""
    return _flicker(original, reconstruction).item()


class ClipMeter:
    """The metrics of one clip that arrives in chunks. How it is cut does not change them.

    The sums stay on the frames' device, so only `result` waits for a GPU.
    """

    def __init__(self, perceptual: ImageDistance | None = None, *, psnr_only: bool = False) -> None:
        self.frames = 0
        self._perceptual = perceptual
        self._psnr_only = psnr_only
        self._values: dict[str, _Mean] = {}
        self._previous: tuple[Tensor, Tensor] | None = None

    @torch.no_grad()
    def update(self, original: Tensor, reconstruction: Tensor) -> None:
        # Frame by frame, so that measuring needs little memory beside the model.
        for a, b in zip(original.split(1, dim=1), reconstruction.split(1, dim=1), strict=True):
            self._add_frame(a.to(b.device, torch.float32), b.float().clamp(-1, 1))

    def result(self) -> dict[str, float]:
        """`psnr`, `ssim`, `flicker` (of two frames or more) and `perceptual` (if there is a distance)."""
        means = {name: float(mean.total) / mean.count for name, mean in self._values.items()}
        return {"psnr": _decibels(means.pop("squared_error")), **means}

    def _add_frame(self, a: Tensor, b: Tensor) -> None:
        self.frames += 1
        self._record("squared_error", _squared_error(a, b))
        if self._psnr_only:
            return
        self._record("ssim", _frame_ssim(a, b))
        if self._perceptual is not None:
            self._record("perceptual", self._perceptual(a.transpose(0, 1), b.transpose(0, 1)))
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
    """The mean and deviation of latents per channel. It pickles, so ranks can gather and `merge` theirs."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = torch.zeros((), dtype=torch.float64)
        self._squares = torch.zeros((), dtype=torch.float64)  # summed about the mean

    def update(self, latents: Tensor) -> None:
        """Add `[B, C, t, h, w]`."""
        values = latents.detach().to("cpu", torch.float64).transpose(0, 1).flatten(1)
        variance, mean = torch.var_mean(values, dim=1, correction=0)
        self._add(values.shape[1], mean, variance * values.shape[1])

    def merge(self, other: "LatentMeter") -> None:
        if other.count:
            self._add(other.count, other.mean, other._squares)

    @property
    def std(self) -> Tensor:
        return (self._squares / self.count).sqrt()

    def _add(self, count: int, mean: Tensor, squares: Tensor) -> None:
        # Chan's pairwise update, which keeps its precision when the mean dwarfs the deviation.
        total, shift = self.count + count, mean - self.mean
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
    return -10 * math.log10(max(squared_error, 10 ** (-_MAX_PSNR / 10)))


def _frame_ssim(a: Tensor, b: Tensor) -> Tensor:
    # Variances are differences of near-equal terms, which float32 (TF32 on CUDA) would blur.
    a, b = _unit(a).double(), _unit(b).double()
    mean_a, mean_b, square_a, square_b, product = _blur(torch.stack([a, b, a * a, b * b, a * b]))
    means, squared_means = mean_a * mean_b, mean_a.square() + mean_b.square()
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
