"""Running a network under a plan: chunks, micro-batches, memory budgets and tiles."""

from sgm.inference.runner import Runner
from sgm.inference.tile_sharing import ParallelHelper
from sgm.inference.tiling import TileProcessor

__all__ = ["ParallelHelper", "Runner", "TileProcessor"]
