"""Reading an input video, with a limit on how long it may stay silent."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from torch import Tensor

from sgm.data import VideoReader
from sgm.data.clips import within_timeout
from sgm.errors import UserError
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.jobs import Job

T = TypeVar("T")


class InputVideo(VideoReader):
    """A job's video at the chosen size and rate. One that hangs fails, so that the next can be taken."""

    def __init__(self, job: Job, args: SampleArgs) -> None:
        self.path, self._timeout, self._stuck = job.source, args.read_timeout, False
        self._wait_for(partial(super().__init__, job.source, args.frame_size, args.fps, args.frames))

    def chunks(self, length: int) -> Iterator[Tensor]:
        chunks = super().chunks(length)
        while (chunk := self._wait_for(lambda: next(chunks, None))) is not None:
            yield chunk

    def close(self) -> None:
        if not self._stuck:  # closing would wait for the blocked read
            super().close()

    def _wait_for(self, work: Callable[[], T]) -> T:
        try:
            return within_timeout(self._timeout, work)
        except TimeoutError:
            self._stuck = True
            raise UserError(
                f"{self.path} gave no frames for {self._timeout:g} s. Check it, or raise --read-timeout."
            ) from None
