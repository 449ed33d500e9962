"""What makes a latent easy for a diffusion model to learn. Loss terms and evaluation share these."""

import itertools
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

BANDS = 16
"""A spectrum's bands of equal width, from 0 to half a cycle for each latent position."""

WINDOW = 2
"""The side of the windows of local correlation."""

MIN_CORRELATED_CHANNELS = 3
"""Over fewer channels, a correlation is always 1 or -1."""

_VARIANCE_FLOOR = 1e-12  # the root is infinitely steep at 0


def channel_statistics(latent: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of each channel of each clip of `[B, C, t, h, w]`, as `[B, C, 1, 1, 1]`."""
    variance, mean = torch.var_mean(latent, dim=(2, 3, 4), correction=0, keepdim=True)
    return mean, (variance + _VARIANCE_FLOOR).sqrt()


def shrunk(x: Tensor, factor: int, rows: int, columns: int) -> Tensor:
    """The means of the first `rows` x `columns` squares. On CUDA, pooling's gradient would not repeat."""
    x = x[..., : rows * factor, : columns * factor]
    return x.unflatten(-1, (columns, factor)).unflatten(-3, (rows, factor)).mean((-3, -1))


def local_correlation(frames: Iterable[Tensor], across_time: bool) -> Tensor:
    """SSVAE's local correlation: Pearson's, over the channels, between the positions of a small window.

    Args:
        frames: The latent's frames, each `[B, C, 1, h, w]`, with every channel standardised.
        across_time: If true, windows are 2x2x2, and frame 0 has 2x2 ones that count as much as all the rest.
            Otherwise all are 2x2. What fills no window is left out.

    Returns:
        The mean over each clip's windows, `[B]`.
    """
    frames = iter(frames)
    first = _within_windows(next(frames))
    total = torch.zeros_like(first)
    count = 0
    length = WINDOW if across_time else 1
    while len(group := list(itertools.islice(frames, length))) == length:
        total = total + _within_windows(torch.cat(group, dim=2))
        count += 1
    return (first + total / count) / 2 if across_time and count else (first + total) / (1 + count)


def _within_windows(z: Tensor) -> Tensor:
    """The mean correlation `[B]` in windows that span all the frames of `[B, C, t, h, w]`."""
    units = F.normalize(z - z.mean(1, keepdim=True), dim=1, eps=1e-6)
    rows, columns = (side // WINDOW for side in z.shape[3:])
    size = z.shape[2] * WINDOW**2
    # The square of a window's sum holds every pair's product, and each position's own square.
    products = shrunk(units, WINDOW, rows, columns).mean(2).square().sum(1)
    squares = shrunk(units.square(), WINDOW, rows, columns).mean(2).sum(1)
    return ((size * products - squares) / (size - 1)).mean((1, 2))


def power_by_frequency(frames: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean power of each coefficient of the orthonormal 2-D cosine transform of frames `[..., h, w]`.

    Returns:
        The power, and its distance from frequency 0 in cycles for each position. Both are `[h, w]`.
    """
    from scipy.fft import dctn  # here, since it is slow to import

    total = torch.zeros((), dtype=torch.float64)
    count = 0
    for frame in frames:
        coefficients = torch.from_numpy(dctn(frame.numpy(), axes=(-2, -1), norm="ortho")).flatten(0, -3)
        total = total + coefficients.square().sum(0)
        count += len(coefficients)
    vertical, horizontal = (torch.arange(side, dtype=torch.float64) / (2 * side) for side in total.shape)
    return total / count, torch.hypot(vertical[:, None], horizontal)


def spectrum(power: Tensor, frequency: Tensor) -> Tensor:
    """The mean of `power` in each of the `BANDS`. It is NaN in one that no coefficient falls into."""
    varies = frequency > 0  # standardising a still leaves only rounding errors at frequency 0
    band = (frequency[varies] * 2 * BANDS).long()
    return (band.bincount(power[varies], BANDS) / band.bincount(minlength=BANDS))[:BANDS].double()


def variance_shares(covariance: Tensor) -> Tensor:
    """The share of the variance along each principal axis of a `[C, C]` covariance, largest first."""
    return F.normalize(torch.linalg.eigvalsh(covariance).flip(0).clamp(min=0), p=1, dim=0)


def effective_rank(shares: Tensor) -> float:
    """The exponential of the entropy of `variance_shares`: from 1, up to C if all are equal."""
    return torch.special.entr(shares).sum().exp().item()
