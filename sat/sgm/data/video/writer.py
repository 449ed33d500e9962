"""Writing a stream of tensors as a video, an image or numbered images, in the format that a suffix names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import torch

from sgm.data.video.encoders import VideoEncoder, encode_image
from sgm.data.video.formats import IMAGES, Request, choose_encoding
from sgm.data.video.frames import ColorTags, Rate, check_frame_size, parse_rate, to_pixels
from sgm.data.video.sequences import FIRST_NUMBER, atomic_sequence, frame_path, is_sequence
from sgm.errors import UserError
from sgm.io.archives import as_file_path
from sgm.io.files import PathLike, atomic_output
from sgm.io.transfers import download
from sgm.io.write_queue import WriteQueue

_CHUNKS_BEHIND = 2


class VideoWriter:
    """Writes a video in chunks. Use it in a `with` block: the file appears only if that ends without error.

    Args:
        path: The output. Its suffix picks the format, and an image's suffix takes one frame. With a
            place for a number, as in frames/%05d.png, each frame becomes a file, counted from 1.
        fps: The frame rate.
        timestamps: Each frame's time in seconds, for a variable rate. The sequence may grow during the
            writing, and frames beyond its end follow at `fps`.
        pixel_aspect: A pixel's width over its height.
        audio_from: A video whose audio tracks are kept.
        lossless: Store the RGB values exactly, at the output's depth.
        audio_start: The time in `audio_from`, in seconds, that goes with the first frame.
        bit_depth: The bits a channel, such as 8, 10 or 16. OpenEXR has floats of 16 or 32.
        codec: "h264", "hevc", "prores", "vp9" or "ffv1", where the suffix allows several.
        source_depth: The depth to keep without `bit_depth`, as far as the format can. MP4 and WebM, which
            are for browsers, keep it only with `color_tags`.
        color_tags: What the values mean, if they are not SDR: the reader's `info.color_tags`.
        literal_name: Take a "%d" in the name as it stands.

    Example:
        >>> z = torch.randn(1, 4, 3, 2, 3)
        >>> with VideoWriter("out.mp4", fps=24) as writer, torch.no_grad():
        ...     for frames in vae.decode_stream(z.split(2, dim=2)):
        ...         writer.write(frames[0])
        >>> read_video("out.mp4")[0].shape
        torch.Size([3, 9, 16, 24])
    """

    def __init__(
        self,
        path: PathLike,
        fps: Rate,
        timestamps: Sequence[float] | None = None,
        pixel_aspect: Fraction | int = 1,
        audio_from: PathLike | None = None,
        lossless: bool = False,
        audio_start: float = 0.0,
        *,
        bit_depth: int | None = None,
        codec: str | None = None,
        source_depth: int = 8,
        color_tags: ColorTags | None = None,
        literal_name: bool = False,
    ) -> None:
        self.path = Path(path)
        self._is_image = self.path.suffix.lower() in IMAGES
        self._is_sequence = is_sequence(self.path) and not literal_name
        self._fps = parse_rate(fps)
        self._timestamps = () if timestamps is None else timestamps
        aspect = Fraction(pixel_aspect).limit_denominator(65535)
        self._request = Request(lossless, bit_depth, codec, source_depth, color_tags, aspect)
        self._encoding = choose_encoding(self.path, self._request)
        self._audio_from = None if audio_from is None else (as_file_path(audio_from), audio_start)
        self._count = 0
        self._is_finished = False
        self._size: tuple[int, ...] | None = None
        self._encoder: VideoEncoder | None = None

    def write(self, frames: torch.Tensor) -> None:
        """Append frames, `[3, t, H, W]` in [-1, 1], of any float type and on any device.

        A fourth channel is straight alpha, from -1 for transparent to 1 for opaque.

        A thread encodes them, so an error such as a NaN is raised by a later call or at the block's end.
        """
        self._check(frames)
        times = [self._time(self._count + offset) for offset in range(frames.shape[1])]
        wait_for_frames = download(self._pictures(frames), frames.isfinite().all(dim=(0, 2, 3)))
        self._submit(partial(self._encode, wait_for_frames, self._count, times))
        self._count += len(times)

    def finish(self) -> Path:
        """End the video, and return the hidden file or pattern that becomes `path` when the block ends."""
        if not self._count:
            raise UserError(f"There are no frames to write to {self.path}. Check the input.")
        if not self._is_finished:
            self._is_finished = True
            self._submit(self._finish)
        self._queue.wait()
        return self._partial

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
        with self._hidden_output() as self._partial:
            self._queue = WriteQueue("video-writer", _CHUNKS_BEHIND)
            try:
                yield
                self.finish()
            finally:
                self._queue.close(cancel=True)
                if self._encoder:
                    with suppress(av.FFmpegError):  # the first error is the one to report
                        self._encoder.close()

    @contextmanager
    def _hidden_output(self) -> Iterator[Path]:
        if self._is_sequence:
            with atomic_sequence(self.path) as folder:
                yield folder / self.path.name
        else:
            with atomic_output(self.path) as file:
                file.touch()  # a folder that cannot be written fails now, not after the model has run
                yield file

    def _pictures(self, frames: torch.Tensor) -> torch.Tensor:
        """`[t, H, W, channels]`, as the encoders take them."""
        if self._encoding.bit_depth == 8:
            return to_pixels(frames)
        return (frames.detach().float() + 1).div_(2).permute(1, 2, 3, 0).contiguous()

    def _check(self, frames: torch.Tensor) -> None:
        assert not self._is_finished, "frames after `finish`"
        if (
            frames.ndim != 4
            or frames.shape[0] not in (3, 4)
            or 0 in frames.shape[2:]
            or not frames.is_floating_point()
        ):
            raise UserError(
                f"Frames for {self.path} must be floats of shape [3, T, H, W], or [4, T, H, W] with alpha, "
                f"not {frames.dtype} of shape {list(frames.shape)}."
            )
        size = tuple(frames.shape[2:])
        check_frame_size(size[0], size[1], self.path)
        has_alpha = frames.shape[0] == 4
        if self._size is None:
            self._size = size
            self._request = replace(self._request, alpha=has_alpha)
            self._encoding = choose_encoding(self.path, self._request)
        if has_alpha != self._request.alpha:
            raise UserError(f"Only some frames for {self.path} have alpha. Give it to all or to none.")
        if size != self._size:
            raise UserError(
                f"Frames for {self.path} changed size from {self._size} to {size}. Keep one size."
            )
        if self._is_image and not self._is_sequence and self._count + frames.shape[1] > 1:
            raise UserError(
                f"{self.path} is an image and holds only one frame. Name it .mp4 for a video, or "
                f"frames/%05d{self.path.suffix} for numbered frames."
            )

    def _time(self, index: int) -> float | None:
        if not (known := len(self._timestamps)):
            return None
        nearest = min(index, known - 1)
        return float(self._timestamps[nearest] - self._timestamps[0] + (index - nearest) / self._fps)

    def _submit(self, step: Callable[[], None]) -> None:
        def explained() -> None:
            try:
                step()
            except (UserError, OSError):  # atomic_output explains the disk's errors
                raise
            except Exception as error:
                cause = getattr(error, "strerror", error)
                raise UserError(
                    f"Cannot encode {self.path} at size {self._size}: {cause}. Try another suffix."
                ) from error

        self._queue.submit(explained)

    def _encode(
        self, wait_for_frames: Callable[[], list[torch.Tensor]], first: int, times: list[float | None]
    ) -> None:
        pixels, finite = wait_for_frames()
        if not finite.all():
            raise UserError(
                f"Frame {first + finite.tolist().index(False)} for {self.path} holds non-finite values (NaN "
                "or infinity), so nothing was written. Check the latents and weights; if float16 overflowed, "
                "use bfloat16 or float32."
            )
        for offset, (picture, time) in enumerate(zip(pixels.numpy(), times, strict=True)):
            if self._is_image:
                number = FIRST_NUMBER + first + offset
                file = frame_path(self._partial, number) if self._is_sequence else self._partial
                file.write_bytes(encode_image(picture, self._encoding))
                continue
            self._encoder = self._encoder or VideoEncoder(
                self._partial,
                picture.shape[:2],
                self._fps,
                self._request.pixel_aspect,
                self._audio_from,
                self._encoding,
            )
            self._encoder.encode(picture, time)

    def _finish(self) -> None:
        if self._encoder:
            self._encoder.finish()
            self._encoder.close()


def write_video(
    path: PathLike,
    frames: torch.Tensor,
    fps: Rate,
    *,
    lossless: bool = False,
    bit_depth: int | None = None,
    codec: str | None = None,
    color_tags: ColorTags | None = None,
) -> None:
    """Write a whole video: the inverse of `read_video`. The other arguments are those of `VideoWriter`.

    Args:
        frames: `[3, T, H, W]` in [-1, 1], or four channels with alpha. Values outside that range are
            clipped, unless they are linear light.

    Example:
        >>> frames, fps = read_video("in.mp4")
        >>> write_video("out.mkv", frames, fps, lossless=True)
        >>> torch.equal(read_video("out.mkv")[0], frames)
        True
    """
    with VideoWriter(
        path, fps, lossless=lossless, bit_depth=bit_depth, codec=codec, color_tags=color_tags
    ) as writer:
        writer.write(frames)
