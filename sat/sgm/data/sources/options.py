"""How a job finds and reads its videos."""

from collections.abc import Sequence
from dataclasses import dataclass

from sgm.data.sources.inputs import InputFile
from sgm.data.video.alpha import RGB
from sgm.data.video.frames import Rate, Size, keeps_color, parse_size
from sgm.data.video.reader import VideoReader


@dataclass(frozen=True)
class ReadOptions:
    """How input videos are read.

    Attributes:
        size: Resize to this short side, or resize and crop the centre to `(height, width)`.
        fps: Resample to this frame rate.
        max_frames: Read at most this many frames of each video.
        frame_folders: Whether a folder of numbered images is one video, rather than many stills.
        timeout: Seconds without frames after which a video counts as failed.
        buckets: Instead of `size`, several `(height, width)`. Each video gets the nearest in aspect.
        path_column, caption_column: As for `find_videos`.
        color: As for `VideoReader`.
    """

    size: int | tuple[int, int] | None = None
    fps: Rate | None = None
    max_frames: int | None = None
    frame_folders: bool = True
    timeout: float = 120.0
    buckets: Sequence[Size] = ()
    path_column: str | None = None
    caption_column: str | None = None
    color: str = "sdr"

    def __post_init__(self) -> None:
        for size in self.buckets:  # here, or each video would fail of it
            parse_size(size)
        keeps_color(self.color)

    def open(self, file: InputFile, channels: int = RGB) -> VideoReader:
        """Open the file's span with these options. `channels` is not among them, as the model decides it."""
        return VideoReader(
            file.path,
            size=self.size,
            fps=self.fps,
            max_frames=self.max_frames,
            start=file.span.start,
            end=file.span.end,
            buckets=self.buckets,
            timeout=self.timeout,
            color=self.color,
            channels=channels,
        )


AS_RECORDED = ReadOptions()
