"""Which part of a video each rank holds, and how the parts reach each other."""

from sgm.parallel.distributed import start_distributed
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.region import Region
from sgm.parallel.sharding import DePatchify, Patchify, shard, unshard

__all__ = ["DePatchify", "Grid", "Patchify", "Plan", "Region", "shard", "start_distributed", "unshard"]
