"""How many frames a whole video's latents stand for."""

from typing import NamedTuple

from sgm.parallel.region import Scale
from sgm.volumes.boxes import ceil_div


class Timeline(NamedTuple):
    """A model's lengths. As a rule latent 0 is frame 0, and each later one is `factor` frames.

    Attributes:
        clip: If not 0, a video is encoded in clips of so many latents, each with a first frame of its own.
        tail: The latents with which such a video ends, after its whole clips. A still has one all the same.

    Example:
        >>> Timeline(4).latents(22), Timeline(4, clip=5, tail=2).latents(39)
        (7, 12)
    """

    factor: int = 1
    clip: int = 0
    tail: int = 0

    def frames(self, latents: int) -> int:
        """How many frames these latents decode to."""
        within = Scale(self.factor).frames
        if not self.clip:
            return within(latents)
        return latents // self.clip * within(self.clip) + within(latents % self.clip)

    def latents(self, frames: int) -> int:
        """How many latents these frames encode to, once they are padded to a length that the model takes."""
        if not self.clip or frames <= 1:
            return Scale(self.factor).latents(frames)
        return ceil_div(frames - self.frames(self.tail), self.frames(self.clip)) * self.clip + self.tail

    def trimmed(self, frames: int) -> int:
        """The most frames, up to `frames`, that need no padding."""
        if not self.clip or frames <= 1:
            return Scale(self.factor).trimmed(frames)
        return max(1, frames - (frames - self.frames(self.tail)) % self.frames(self.clip))

    def kept(self, frames: int) -> int:
        """The frames that other tools encode. They pad to whole clips, and cut the last down to the tail."""
        if not self.clip:
            return self.trimmed(frames)
        latents = ceil_div(frames, self.frames(self.clip)) * self.clip
        dropped = -self.tail % self.clip
        return min(frames, self.frames(latents - dropped))
