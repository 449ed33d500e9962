"""Clips, the same on all the ranks that share them.

One rank of a group reads the videos and hands them to the others, so all agree on what replaces a broken one.
"""

from collections.abc import Generator, Iterator, Sequence
from itertools import repeat

import torch

from sgm.data import ClipDataset, load_batches
from sgm.io.transfers import upload
from sgm.parallel import Grid
from sgm.training.settings import BatchShape

Batch = tuple[torch.Tensor, Sequence[int]]  # clips [B, 3, T, H, W], and their places in the data


def train_batches(
    dataset: ClipDataset, start: int, shape: BatchShape, workers: int, grid: Grid, device: torch.device
) -> Generator[Batch, None, None]:
    """This replica's micro-batches from sample `start` on, without end. Closing it stops the workers."""
    batches: Iterator[tuple[torch.Tensor | None, Sequence[int]]] = repeat((None, []))
    if grid.rank == 0:
        batches = load_batches(
            dataset, start, shape.micro, grid.replica, grid.replicas, workers, shape.accumulation
        )
    for own_clips, samples in batches:
        if own_clips is not None:
            own_clips = upload(own_clips, grid.wire(device))  # a plain copy would wait for the last pass
        clips = grid.share_tensor(own_clips, device)
        assert clips is not None
        yield clips, grid.share(samples)


def validation_clips(
    dataset: ClipDataset, count: int, grid: Grid, device: torch.device
) -> Iterator[torch.Tensor]:
    """This replica's share of `count` fixed clips, each `[1, 3, T, H, W]`."""
    clips = dataset.validation_clips(count, grid.replica, grid.replicas) if grid.rank == 0 else iter(())
    while (clip := grid.share_tensor(next(clips, None), device)) is not None:
        yield clip[None]
