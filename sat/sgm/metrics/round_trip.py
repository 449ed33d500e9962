"""Running video files through a model and back, and writing the result."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgm.data.sources.inputs import InputFile
from sgm.data.sources.options import AS_RECORDED, ReadOptions
from sgm.data.tasks.bars import frame_bar
from sgm.data.tasks.journaled import reading_settings
from sgm.data.tasks.listing import videos_to_read
from sgm.data.tasks.results import FileResults
from sgm.data.tasks.videos import VideoJob
from sgm.data.video.reader import VideoReader
from sgm.data.video.writer import VideoWriter
from sgm.data.video.zooming import enlarge, shrink
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.replica import Chunks, Replica
from sgm.io.files import PathLike
from sgm.io.transfers import upload
from sgm.metrics.reconstruction import ClipMeter
from sgm.metrics.side_by_side import side_by_side

Pairs = Iterator[tuple[Tensor, Tensor]]
"""Chunks of a video, each with its reconstruction, both `[C, t, H, W]` in [-1, 1]."""


class Reconstruction(NamedTuple):
    """A video that was written, and its PSNR in decibels before video compression."""

    path: Path
    psnr: float


def reconstruct_videos(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike,
    read: ReadOptions = AS_RECORDED,
    *,
    side_by_side: bool = False,
    lossless: bool = False,
    bit_depth: int | None = None,
    codec: str | None = None,
    overwrite: bool = False,
    timestep: float | None = None,
    progress: bool = False,
) -> FileResults[Reconstruction]:
    """Write each video's reconstruction, with its size, timing and sound. Every rank must call it.

    If the same call was killed before its end, the videos that it had written are kept.
    A decoder that upscales writes larger videos, whose PSNR is taken at the input's size.

    Args:
        source: A video, a folder, a list file, a manifest or shards.
        output: A video file for one video; otherwise a folder. Either may be a pattern: out/%05d.png.
        side_by_side: Write the input to the left of its reconstruction, and label both.
        lossless, bit_depth, codec: As for `VideoWriter`. The default depth follows the source's.
        overwrite: Replace videos that exist.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        On every rank, each video's reconstruction or the reason why it failed.

    Example:
        >>> reconstruct_videos(vae, "in.mp4", "out.mp4", side_by_side=True).failed
        {}
        >>> read_video("out.mp4")[0].shape
        torch.Size([3, 9, 16, 48])
    """
    job = ReconstructJob(
        source,
        output,
        read,
        side_by_side=side_by_side,
        lossless=lossless,
        bit_depth=bit_depth,
        codec=codec,
        overwrite=overwrite,
        timestep=timestep,
        progress=progress,
    )
    with job.prepare():
        return job.run(vae)


@dataclass(eq=False)
class ReconstructJob(VideoJob[Reconstruction]):
    """The job of `reconstruct_videos`, with the same arguments."""

    read: ReadOptions = AS_RECORDED
    _: KW_ONLY
    side_by_side: bool = False

    def _list(self) -> list[InputFile]:
        return videos_to_read(self.source, self.read)

    def _settings(self) -> object:
        return [reading_settings(self.read), self.side_by_side, *self._format_settings()]

    def _write(self, file: InputFile, writing: ExitStack) -> tuple[VideoWriter, Reconstruction]:
        path = self._paths[file]
        reader = writing.enter_context(self.read.open(file, self.channels))
        options = self._writer_options(file, reader.info.bit_depth)
        writer = writing.enter_context(_writer_like(reader, path, options))
        meter = ClipMeter(psnr_only=True)
        upscale = self.vae.upscale
        with (
            frame_bar(file, reader.info.frames, self.progress) as bar,
            round_trip(self.replica, reader.chunks()) as pairs,
        ):
            for original, result in pairs:
                shown = side_by_side(enlarge(original, upscale), result) if self.side_by_side else result
                writer.write(shown)
                meter.update(original, shrink(result.clamp(-1, 1), upscale) if upscale > 1 else result)
                bar.update(result.shape[1])
        return writer, Reconstruction(path, meter.result()["psnr"])

    def _pack(self, result: Reconstruction) -> float:
        return result.psnr

    def _unpack(self, file: InputFile, packed: float) -> Reconstruction:
        return Reconstruction(self._paths[file], packed)


@contextmanager
def round_trip(
    replica: Replica,
    video: Iterable[Tensor],
    on_latent: Callable[[Tensor], None] | None = None,
    *,
    same_size: bool = False,
) -> Iterator[Pairs]:
    """Pair chunks `[C, t, H, W]` with their reconstructions, on the model's device.

    `on_latent` sees each piece of the latent, `[1, C, t, h, w]`. A decoder that upscales gives larger
    reconstructions, unless `same_size` has the encoder see the chunks shrunk, as it does in training.
    """
    factor = replica.vae.upscale if same_size else 1
    pending: deque[Tensor] = deque()  # frames that the model has taken and not yet returned

    def frames() -> Chunks:
        for chunk in video:
            chunk = upload(chunk, replica.vae.device)
            pending.extend(chunk.unbind(1))
            yield shrink(chunk[None], factor)

    def pairs(chunks: Chunks) -> Pairs:
        for (chunk,) in chunks:
            if count := chunk.shape[1]:
                original = torch.stack([pending.popleft() for _ in range(count)], dim=1)
                height, width = (original if same_size else chunk).shape[2:]  # an odd side grows by one
                yield original, chunk[..., :height, :width].float()

    with replica.reconstruct(frames(), on_latent) as chunks:
        yield pairs(chunks)


def _writer_like(reader: VideoReader, path: Path, options: dict[str, Any]) -> VideoWriter:
    return VideoWriter(
        path,
        fps=reader.info.fps,
        timestamps=reader.timestamps,
        pixel_aspect=reader.info.pixel_aspect,
        audio_from=reader.path if reader.info.has_audio else None,
        audio_start=reader.start,
        color_tags=reader.info.color_tags,
        **options,
    )
