"""Running a network under a plan: chunks, micro-batches, memory budgets and tiles."""

from sgm.inference.runner import Runner
from sgm.inference.tiling import ALONE, ParallelHelper, TileProcessor

__all__ = ["ALONE", "ParallelHelper", "Runner", "TileProcessor"]
