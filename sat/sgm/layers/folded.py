"""Layers for a network that keeps each latent's frames side by side in the channels.

Latent 0 then has as many frames as any other, as it does in a model that trims its first frames at the end.
"""

from torch import Tensor, nn

from sgm.kernels.deferred import channels_first, channels_last
from sgm.layers.network import Stage
from sgm.parallel.region import Region
from sgm.volumes.boxes import ReceptiveField


def frames_to_batch(x: Tensor, frames: int) -> Tensor:
    """[B, frames * C, T, H, W] to [B * frames, C, T, H, W]."""
    return channels_first(channels_last(x).unflatten(4, (frames, -1)).movedim(4, 1).flatten(0, 1))


def frames_to_channels(x: Tensor, frames: int) -> Tensor:
    """Undo `frames_to_batch`."""
    return channels_first(channels_last(x).unflatten(0, (-1, frames)).movedim(1, 4).flatten(4))


class EachFrame(Stage):
    """Applies `layer`, which must not reach along time, to each of the `frames` in the channels."""

    def __init__(self, layer: Stage, frames: int) -> None:
        super().__init__()
        self.layer = layer
        self.frames = frames
        self.out_channels = frames * layer.out_channels
        self.zoom = layer.zoom
        self.scratch = layer.scratch + (frames > 1) * max(1, 1 / layer.zoom[1] ** 2)

    def forward(self, x: Tensor, region: Region) -> Tensor:
        return frames_to_channels(self.layer(frames_to_batch(x, self.frames), region), self.frames)


class Neighbours(nn.Module):
    """Each time step with the one before it, or with the next if it looks `ahead`. Zeros lie beyond the ends.

    It returns the earlier and the later of each pair, both [B, C, T, H, W].
    """

    def __init__(self, channels: int, ahead: bool = False) -> None:
        super().__init__()
        self.lag = int(ahead)
        self.history_channels = channels
        self.reaches = (ReceptiveField(2, 1, 1 - self.lag, self.lag), ReceptiveField(), ReceptiveField())

    def forward(self, x: Tensor, region: Region) -> tuple[Tensor, Tensor]:
        with region.extend(x, self, self.reaches) as extended:
            steps = extended if isinstance(extended, Tensor) else extended.whole(region.execution.slice_bytes)
        return steps[:, :, :-1], steps[:, :, 1:]
