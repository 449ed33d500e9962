"""Running video files through a model and back, and writing the result."""

import json
import logging
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.data.latents.file import SourceInfo
from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import AS_RECORDED, ReadOptions
from sgm.data.tasks.outputs import Outputs, reserve_videos
from sgm.data.tasks.sharing import FileResults, frame_bar, map_files
from sgm.data.video.reader import VideoReader
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.conditions import takes_timestep
from sgm.inference.replica import Chunks, Replica
from sgm.io.digests import weights_digest
from sgm.io.files import PathLike
from sgm.io.transfers import upload
from sgm.metrics.reconstruction import ClipMeter
from sgm.parallel.world import run_once

logger = logging.getLogger(__name__)

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Chunks of a video, each with its reconstruction, both `[3, t, H, W]` in [-1, 1]."""


class Reconstruction(NamedTuple):
    """A video that was written, and its PSNR in decibels before video compression."""

    path: Path
    psnr: float


def reconstruct_videos(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike | Outputs,
    read: ReadOptions = AS_RECORDED,
    *,
    side_by_side: bool = False,
    lossless: bool = False,
    overwrite: bool = False,
    timestep: float | None = None,
    progress: bool = False,
) -> FileResults[Reconstruction]:
    """Write each video's reconstruction, with its size, timing and sound. Every rank must call it.

    If the same call was killed before its end, the videos that it had written are kept.

    Args:
        source: A video, a folder, a list file, a manifest or shards.
        output: A video file for one video; otherwise a folder.
        side_by_side: Write the input to the left of its reconstruction.
        lossless: Store the 8-bit RGB values exactly.
        overwrite: Replace videos that exist.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        On every rank, each video's reconstruction or the reason why it failed.

    Example:
        >>> reconstruct_videos(vae, "clip.mp4", "out.mp4", side_by_side=True)
    """

    def reconstruct(replica: Replica, file: InputFile) -> Reconstruction:
        state = list(astuple(SourceInfo.of(file.path, file.name)))
        if (earlier := outputs.finished.get(file)) and earlier["state"] == state:
            return Reconstruction(outputs.paths[file], earlier["psnr"])
        meter = ClipMeter(psnr_only=True)
        with (
            outputs.lock_video(file) as path,
            read.open(file) as reader,
            _writer_like(reader, path, lossless) as writer,
        ):
            with (
                frame_bar(file, reader.info.frames, progress) as bar,
                round_trip(replica, reader.chunks()) as pairs,
            ):
                for original, result in pairs:
                    writer.write(torch.cat([original, result], dim=-1) if side_by_side else result)
                    meter.update(original, result)
                    bar.update(result.shape[1])
            psnr = meter.result()["psnr"]
            outputs.record(file, {"settings": settings, "state": state, "psnr": psnr})
        return Reconstruction(path, psnr)

    files = partial(read.list_videos, source)
    with reserve_videos(files, output, lossless, overwrite, resume=True) as outputs:
        settings = run_once(
            lambda: _begin(vae, outputs, read, side_by_side, lossless, *_timesteps(vae, timestep))
        )
        results = map_files(vae, list(outputs.paths), reconstruct, progress, timestep)
        run_once(outputs.clear_records)
        return results


@contextmanager
def round_trip(
    replica: Replica, video: Iterable[Tensor], on_latent: Callable[[Tensor], None] | None = None
) -> Iterator[Pairs]:
    """Pair chunks `[3, t, H, W]` with their reconstructions, on the model's device.

    `on_latent` sees each piece of the latent, `[1, C, t, h, w]`.
    """
    pending: deque[Tensor] = deque()  # frames that the model has taken and not yet returned

    def frames() -> Chunks:
        for chunk in video:
            chunk = upload(chunk, replica.vae.device)
            pending.extend(chunk.unbind(1))
            yield chunk[None]

    def pairs(chunks: Chunks) -> Pairs:
        for (chunk,) in chunks:
            if count := chunk.shape[1]:
                yield torch.stack([pending.popleft() for _ in range(count)], dim=1), chunk.float()

    with replica.reconstruct(frames(), on_latent) as chunks:
        yield pairs(chunks)


def _writer_like(reader: VideoReader, path: Path, lossless: bool) -> VideoWriter:
    info = reader.info
    audio = reader.path if info.has_audio else None
    return VideoWriter(path, info.fps, reader.timestamps, info.pixel_aspect, audio, lossless, reader.start)


def _timesteps(vae: Autoencoder, timestep: float | None) -> list[object]:
    """The timestep that decoding uses, if it uses one."""
    return [vae.decoder.timestep if timestep is None else timestep] if takes_timestep(vae.decoder) else []


def _begin(vae: Autoencoder, outputs: Outputs, read: ReadOptions, *options: Any) -> str:
    """Return a digest of all that decides the videos, and refuse to go on with a job that had another."""
    if outputs.first.alone:
        return ""
    model = weights_digest(vae.state_dict()), vae.dtype, vae.norm_window, vae.plan and vae.plan.tiles
    reading = {name: value for name, value in asdict(read).items() if not name.endswith("_column")}
    values = [model, reading | {"timeout": None}, options]
    settings = f"{zlib.crc32(json.dumps(values, default=str).encode()):08x}"
    for file, record in outputs.finished.items():
        if record["settings"] != settings:
            raise UserError(
                f"{outputs.paths[file]} is from an unfinished job with another model or other flags. "
                "Run that command again, choose another output, or pass --overwrite."
            )
    if outputs.finished:
        logger.info("Resuming: %d of %d videos are done.", len(outputs.finished), len(outputs.paths))
    else:
        outputs.clear_records()
    return settings
