"""Writing a stream of tensors as a video."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import torch

from sgm.data.video.encoders import IMAGE_OPTIONS, VideoEncoder, check_format, save_image
from sgm.data.video.pictures import check_frame_size, to_pixels
from sgm.data.video.timing import Rate, parse_rate
from sgm.data.video.transfers import download
from sgm.errors import UserError
from sgm.io.files import PathLike, atomic_output

_CHUNKS_BEHIND = 2


class VideoWriter:
    """A context manager whose file appears whole when it ends without an error, and otherwise not at all.

    The suffix picks the format; an image's suffix takes one frame. `timestamps` are seconds, one a frame. The
    sequence may grow while the video is written, and frames beyond its end follow at `fps`. `audio_from`
    names a video whose sound is kept. `lossless` stores the 8-bit RGB values exactly.
    """

    def __init__(
        self,
        path: PathLike,
        fps: Rate,
        timestamps: Sequence[float] | None = None,
        pixel_aspect: Fraction | int = 1,
        audio_from: PathLike | None = None,
        lossless: bool = False,
    ) -> None:
        self.path = Path(path)
        self._is_image = self.path.suffix.lower() in IMAGE_OPTIONS
        self._fps = parse_rate(fps)
        self._timestamps = () if timestamps is None else timestamps
        self._pixel_aspect = Fraction(pixel_aspect).limit_denominator(65535)
        check_format(self.path, lossless, self._pixel_aspect)
        self._audio_from = None if audio_from is None else Path(audio_from)
        self._lossless = lossless
        self._count = 0
        self._size: tuple[int, ...] | None = None
        self._encoder: VideoEncoder | None = None
        self._pending: deque[Future[None]] = deque()

    def write(self, frames: torch.Tensor) -> None:
        """Append `[3, t, H, W]` in [-1, 1], of any float type on any device.

        A thread waits for the frames and encodes them, so its errors show in a later call or at the end.
        """
        self._check(frames)
        times = [self._time(self._count + offset) for offset in range(frames.shape[1])]
        arrival = download(to_pixels(frames), frames.isfinite().all(dim=(0, 2, 3)))
        self._pending.append(self._thread.submit(self._encode, arrival, self._count, times))
        self._count += len(times)
        self._wait(leave=_CHUNKS_BEHIND)

    def __enter__(self) -> Self:
        self._session = self._writing()
        self._session.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with atomic_output(self.path) as self._partial:
            self._partial.touch()  # a folder that cannot be written fails now, not after the model has run
            self._thread = ThreadPoolExecutor(1, "video-writer")
            try:
                yield
                if not self._count:
                    raise UserError(f"There are no frames to write to {self.path}. Check the input.")
                self._pending.append(self._thread.submit(self._finish))
                self._wait(leave=0)
            finally:
                self._thread.shutdown(cancel_futures=True)
                if self._encoder:
                    with suppress(av.FFmpegError):  # the first error is the one to report
                        self._encoder.close()

    def _check(self, frames: torch.Tensor) -> None:
        if (
            frames.ndim != 4
            or frames.shape[0] != 3
            or 0 in frames.shape[2:]
            or not frames.is_floating_point()
        ):
            raise UserError(
                f"Frames for {self.path} must be floats of shape [3, T, H, W], "
                f"not {frames.dtype} of shape {list(frames.shape)}."
            )
        size = tuple(frames.shape[2:])
        check_frame_size(size[0], size[1], self.path)
        self._size = self._size or size
        if size != self._size:
            raise UserError(
                f"Frames for {self.path} changed size from {self._size} to {size}. Keep one size."
            )
        if self._is_image and self._count + frames.shape[1] > 1:
            raise UserError(f"{self.path} is an image and holds only one frame. Name it .mp4 for a video.")

    def _time(self, index: int) -> float | None:
        if not (known := len(self._timestamps)):
            return None
        nearest = min(index, known - 1)
        return float(self._timestamps[nearest] - self._timestamps[0] + (index - nearest) / self._fps)

    def _wait(self, leave: int) -> None:
        """Let the thread catch up, and raise its errors here."""
        while self._pending and (len(self._pending) > leave or self._pending[0].done()):
            try:
                self._pending[0].result()  # a failure stays in the queue, so the file can never be completed
            except (UserError, OSError):  # atomic_output explains the disk's errors
                raise
            except Exception as error:
                cause = getattr(error, "strerror", error)
                raise UserError(
                    f"Cannot encode {self.path} at size {self._size}: {cause}. Try another suffix."
                ) from error
            self._pending.popleft()

    def _encode(
        self, arrival: Callable[[], list[torch.Tensor]], first: int, times: list[float | None]
    ) -> None:
        pixels, finite = arrival()
        if not finite.all():
            raise UserError(
                f"Frame {first + finite.tolist().index(False)} for {self.path} holds non-finite values (NaN "
                "or infinity), so nothing was written. Check the latents and weights; if float16 overflowed, "
                "use bfloat16 or float32."
            )
        for picture, time in zip(pixels.numpy(), times, strict=True):
            if self._is_image:
                save_image(self._partial, picture)
                continue
            self._encoder = self._encoder or VideoEncoder(
                self._partial,
                picture.shape[:2],
                self._fps,
                self._pixel_aspect,
                self._audio_from,
                self._lossless,
            )
            self._encoder.encode(picture, time)

    def _finish(self) -> None:
        if self._encoder:
            self._encoder.finish()
            self._encoder.close()


def write_video(path: PathLike, frames: torch.Tensor, fps: Rate, *, lossless: bool = False) -> None:
    """Write `[3, T, H, W]` in [-1, 1]: the inverse of `read_video`. See `VideoWriter`."""
    with VideoWriter(path, fps, lossless=lossless) as writer:
        writer.write(frames)
