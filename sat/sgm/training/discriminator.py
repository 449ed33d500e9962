"""A 3D patch discriminator. It is built from the models' layers, so it runs under the same plans."""

import torch.nn.functional as F
from torch import Tensor, nn

from sgm.config.checks import check_setting
from sgm.layers import Conv, GroupNorm, Network, Stage
from sgm.parallel.region import Region

_TIME_HALVINGS = 2
_MAX_WIDTH_FACTOR = 8


class PatchDiscriminator(Network):
    """PatchGAN over video: `[B, in_channels, T, H, W]` to a logit for each patch, `[B, 1, t, h, w]`.

    It is causal and normalises each frame by itself, so that single images are judged like first frames and
    no clip's logits depend on the rest of the batch.

    Args:
        ch: The first block's channels. Each later block doubles them, up to 8 times `ch`.
        depth: The number of blocks that halve the height and width. The second and third also halve time.
        norm_groups: The groups of each GroupNorm.
        in_channels: The video's channels.
    """

    def __init__(self, ch: int = 64, depth: int = 3, norm_groups: int = 16, in_channels: int = 3) -> None:
        super().__init__()
        for name, value in self.params.items():
            check_setting(value >= 1, f"The discriminator's {name}", value, "at least 1")
        self.in_channels = in_channels
        self.out_channels = 1
        widths = [ch * min(2**level, _MAX_WIDTH_FACTOR) for level in range(depth + 1)]
        blocks = [_PatchLevel(in_channels, ch, (1, 2, 2), norm_groups=None)]
        for level in range(1, depth):
            time_stride = 2 if level <= _TIME_HALVINGS else 1
            blocks.append(_PatchLevel(widths[level - 1], widths[level], (time_stride, 2, 2), norm_groups))
        blocks.append(_PatchLevel(widths[-2], widths[-1], (1, 1, 1), norm_groups))
        self.blocks = nn.ModuleList(blocks)
        self.conv_out = Conv(widths[-1], 1, 3, fill="first")

    def stages(self) -> list[Stage]:
        """The blocks and the output convolution, in order."""
        return [*self.blocks, self.conv_out]


class _PatchLevel(Stage):
    def __init__(
        self, channels: int, width: int, stride: tuple[int, int, int], norm_groups: int | None
    ) -> None:
        super().__init__()
        side = 2 + stride[1]  # a multiple of the stride, against checkerboard gradients
        self.conv = Conv(channels, width, (3, side, side), stride, fill="first", padding=(1, 1))
        self.norm = None if norm_groups is None else GroupNorm(norm_groups, width)
        self.out_channels = width
        self.zoom = self.conv.zoom

    def forward(self, x: Tensor, region: Region) -> Tensor:
        x = self.conv(x, region)
        if self.norm is not None:
            x = self.norm(x, region.zoomed(self.zoom))
        return F.leaky_relu(x, 0.2)
