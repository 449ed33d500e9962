"""The default training data: shapes that drift and turn over a colour gradient, written as video files.

Run `python -m sgm.data.synthetic OUT.mp4 --seed N` to draw one clip.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch

from sgm.data.video.alpha import RGB, RGBA, check_channels
from sgm.data.video.frames import Size, parse_size
from sgm.data.video.writer import write_video
from sgm.errors import UserError, spelling_options
from sgm.io.files import PathLike, refuse_existing

FPS = 24
_FRAMES = 33
_SIDE = 64


def draw_clip(
    seed: int | tuple[int, int], frames: int = _FRAMES, size: int | Size = _SIDE, channels: int = RGB
) -> torch.Tensor:
    """Draw the clip of this `seed`, as float32 `[channels, frames, H, W]` in [-1, 1].

    With four channels the shapes are opaque, and the gradient behind them fades from clear to opaque.
    """
    check_channels(channels)
    if frames < 1 or np.min(seed) < 0:
        raise UserError(f"A clip needs at least 1 frame and a seed of at least 0, not {frames} and {seed}.")
    random = np.random.default_rng(seed)
    height, width = parse_size(size)
    # Points are complex numbers, in units of the short side.
    pixel = 1 / min(height, width)
    points = (np.arange(width) + 0.5 + 1j * (np.arange(height)[:, None] + 0.5)) * pixel
    extent = complex(width, height) * pixel
    seconds = np.arange(frames)[:, None, None] / FPS

    slope = ((points - extent / 2) * _turning(random, seconds, 0.5)).real / abs(extent) + 0.5
    near, far = random.uniform(-0.9, 0.3, (2, 3, 1, 1, 1))
    video = near + (far - near) * slope
    opacity = np.clip(2 * slope - 0.5, 0, 1) if channels == RGBA else np.ones_like(slope)
    for _ in range(random.integers(2, 5)):
        centre = _bouncing(random, seconds, extent.real) + 1j * _bouncing(random, seconds, extent.imag)
        distance = _distance_to_shape(random, (points - centre) * _turning(random, seconds, 1.5))
        coverage = np.clip(0.5 - distance / pixel, 0, 1)
        colour = random.permutation([random.uniform(0.6, 1), *random.uniform(-1, 1, 2)]).reshape(3, 1, 1, 1)
        opacity += (1 - opacity) * coverage
        video += (colour - video) * np.divide(
            coverage, opacity, out=np.zeros_like(coverage), where=opacity > 0
        )
    if channels == RGBA:
        video = np.concatenate([video, 2 * opacity[None] - 1])
    return torch.from_numpy(video).float()


def write_clips(
    folder: PathLike,
    count: int,
    seed: int = 0,
    frames: int = _FRAMES,
    size: int | Size = _SIDE,
    channels: int = RGB,
) -> list[Path]:
    """Write `count` clips to `folder` and return their paths. Existing files are kept.

    They are MP4 files, or WebM with alpha.
    The command never draws one of these clips, whatever its seed, so its clips can serve as held-out data.
    """
    height, width = parse_size(size)
    suffix = ".webm" if channels == RGBA else ".mp4"
    paths = [
        Path(folder) / f"shapes-{frames}x{height}x{width}-{seed}-{index:04}{suffix}" for index in range(count)
    ]
    for index, path in enumerate(paths):
        if not path.exists():
            # NumPy seeds (n, 0) as it does n, so count from 1.
            write_video(path, draw_clip((seed, index + 1), frames, size, channels), FPS)
    return paths


def _turning(random: np.random.Generator, seconds: np.ndarray, max_speed: float) -> np.ndarray:
    return np.exp(1j * (random.uniform(0, math.tau) + random.uniform(-max_speed, max_speed) * seconds))


def _bouncing(random: np.random.Generator, seconds: np.ndarray, length: float) -> np.ndarray:
    """A coordinate that moves at a steady speed and turns back near both edges."""
    phase = random.uniform(0, 2) + random.uniform(0.1, 0.7) * seconds
    return length * (0.15 + 0.7 * np.abs(phase % 2 - 1))


def _distance_to_shape(random: np.random.Generator, points: np.ndarray) -> np.ndarray:
    """Signed distance to a disc, triangle or square round the origin; negative inside."""
    radius = random.uniform(0.1, 0.18)
    sides = random.choice([0, 3, 4])
    if sides == 0:
        return np.abs(points) - 1.2 * radius
    return (
        np.max([(points * np.exp(1j * math.tau * side / sides)).real for side in range(sides)], axis=0)
        - radius
    )


@spelling_options(lambda name, _: f"--{name}")
def main(argv: list[str] | None = None) -> None:
    """Run `python -m sgm.data.synthetic`."""
    parser = argparse.ArgumentParser(
        prog="python -m sgm.data.synthetic", description="Draw a clip of moving shapes."
    )
    parser.add_argument("output", type=Path, help="the video to write, such as clip.mp4")
    parser.add_argument(
        "--seed", type=int, default=0, help="picks the clip; it is held out from the training set"
    )
    parser.add_argument("--frames", type=int, default=_FRAMES)
    parser.add_argument("--size", type=int, default=_SIDE, help="height and width")
    parser.add_argument("--channels", type=int, default=RGB, help="4 adds alpha")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")
    args = parser.parse_args(argv)
    try:
        if not args.overwrite:
            refuse_existing(args.output)
        write_video(args.output, draw_clip(args.seed, args.frames, args.size, args.channels), FPS)
    except UserError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
