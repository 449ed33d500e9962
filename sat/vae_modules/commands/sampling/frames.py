"""Frames on their way into and out of the model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from sgm.data import VideoReader, VideoWriter
from sgm.data.latents import Footage
from sgm.data.video.frames import check_frame_size
from sgm.io.transfers import upload
from vae_modules.commands.sampling import computations
from vae_modules.commands.sampling.jobs import Job
from vae_modules.commands.sampling.team import Team

# How much is read and sent at a time. The model regroups it as its plan says.
FRAMES_AT_A_TIME, LATENTS_AT_A_TIME = 8, 2


def _frame_bar(team: Team, job: Job, total: int | None) -> tqdm:
    """Progress through one video. Among many, it shows only on a terminal, and is cleared afterwards."""
    hidden = True if team.grid.replica > 0 else (False if job.alone else None)
    return tqdm(desc=job.name, total=total, unit="frame", leave=job.alone, disable=hidden)


@contextmanager
def encoding(
    team: Team, job: Job, reader: VideoReader, seeds: list[int] | None = None
) -> Iterator[Iterator[Tensor]]:
    """Yield a video's moments in chunks, or with `seeds` a sample of them."""
    computation = partial(computations.encode, seeds=seeds)

    def read() -> Iterator[Tensor]:
        for chunk in reader.chunks(FRAMES_AT_A_TIME):
            yield upload(chunk, team.vae.device)[None]
            bar.update(chunk.shape[1])

    with _frame_bar(team, job, reader.info.frames) as bar, team.stream(computation, read()) as chunks:
        yield chunks


@contextmanager
def round_trip(
    team: Team, job: Job, reader: VideoReader, on_latent: Callable[[Tensor], None] | None = None
) -> Iterator[Iterator[tuple[Tensor, Tensor]]]:
    """Yield chunks of a video, each with its reconstruction, both `[3, t, H, W]` on the model's device."""
    waiting: deque[Tensor] = deque()  # frames that the model has taken and not yet returned

    def read() -> Iterator[Tensor]:
        for chunk in reader.chunks(FRAMES_AT_A_TIME):
            chunk = upload(chunk, team.vae.device)
            waiting.extend(chunk.unbind(1))
            yield chunk[None]

    def pair(chunks: Iterator[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for (chunk,) in chunks:
            original = torch.stack([waiting.popleft() for _ in range(chunk.shape[1])], dim=1)
            bar.update(chunk.shape[1])
            yield original, chunk.float()

    with (
        _frame_bar(team, job, reader.info.frames) as bar,
        team.stream(partial(computations.reconstruct, on_latent=on_latent), read()) as chunks,
    ):
        yield pair(chunks)


def decode_to_file(
    team: Team, job: Job, latents: Iterable[Tensor], video: Footage, output: Path, lossless: bool
) -> None:
    """Decode `latents` and write them, cropped to the frames and size of `video`."""
    check_frame_size(video.height, video.width, job.source)
    remaining = video.frames
    with (
        VideoWriter(
            output, video.fps, video.timestamps, Fraction(video.pixel_aspect), None, lossless
        ) as writer,
        _frame_bar(team, job, video.frames) as bar,
        team.stream(computations.decode, (upload(z, team.vae.device) for z in latents)) as chunks,
    ):
        for (chunk,) in chunks:
            if count := min(remaining, chunk.shape[1]):
                writer.write(chunk[:, :count, : video.height, : video.width])
                bar.update(count)
                remaining -= count


def describe(video: Footage) -> str:
    return f"{video.frames} frame{'s' * (video.frames != 1)}, {video.height} high, {video.width} wide"
