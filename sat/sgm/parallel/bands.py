"""Bands of rows, for users' own networks."""

from torch import Tensor, nn

from sgm.errors import UserError
from sgm.parallel.agreement import check_agreement, tensor_facts
from sgm.parallel.distributed import ProcessGroup
from sgm.parallel.grid import Grid
from sgm.parallel.sharding import shard, unshard


class BandLayer(nn.Module):
    """A layer over bands of rows. `group=None` is the context group, else the world, else this process."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        super().__init__()
        self.group = group

    def grid_for(self, x: Tensor) -> Grid:
        if x.ndim not in (4, 5):
            raise UserError(
                f"{type(self).__name__} takes [B, C, H, W] or [B, C, T, H, W], not {list(x.shape)}."
            )
        return Grid.along(1, self.group)


class Patchify(BandLayer):
    """This rank's band of a tensor that is whole on every rank."""

    def forward(self, x: Tensor) -> Tensor:
        grid = self.grid_for(x)
        check_agreement(grid, x.device, {"the call": "Patchify", **tensor_facts(x)}, x)
        return shard(x, -2, grid)


class DePatchify(BandLayer):
    """The bands joined again, on every rank."""

    def forward(self, band: Tensor) -> Tensor:
        grid = self.grid_for(band)
        check_agreement(grid, band.device, {"the call": "DePatchify", **tensor_facts(band, [band.ndim - 2])})
        return unshard(band, -2, grid)
