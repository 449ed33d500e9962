"""Properties of cuts, slices and reaches."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from sgm.parallel import Grid, Region
from sgm.parallel.execution import Execution
from sgm.parallel.region import Scale
from sgm.volumes.boxes import Box, ReceptiveField, balanced_cuts, slices


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def assert_covers_once(boxes, shape):
    counts = torch.zeros(1, 1, *shape)
    for box in boxes:
        box.crop(counts).add_(1)
    assert (counts == 1).all()
    assert sum(math.prod(box.shape) for box in boxes) == counts.numel()


@given(st.integers(0, 50), st.integers(0, 200), st.integers(1, 16))
def test_cuts_are_balanced(start, length, parts):
    cuts = balanced_cuts(start, start + length, parts)
    lengths = [stop - begin for begin, stop in itertools.pairwise(cuts)]
    assert (cuts[0], cuts[-1], len(lengths)) == (start, start + length, parts)
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] - lengths[-1] <= 1


@given(triples(1, 9), triples(1, 4), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 8]))
def test_ranks_cover_the_video_once_at_every_depth(latents, ranks, time, space):
    region = Region.balanced(Grid(ranks), Box.of(latents), Execution(1), scale=Scale(time, space))
    assert_covers_once(region.boxes, (1 + (latents[0] - 1) * time, latents[1] * space, latents[2] * space))


@given(triples(1, 24), st.integers(20, 5000), triples(1, 4), st.booleans())
def test_slices_cover_once_and_fit(shape, limit, multiples, whole_rows):
    boxes = slices(shape, lambda size: math.prod(size) <= limit, multiples, whole_rows=whole_rows)
    if whole_rows and multiples[0] * multiples[1] * shape[2] <= limit:
        assert all(len(box.columns) == shape[2] for box in boxes)
    assert_covers_once(boxes, shape)
    assert all(math.prod(box.shape) <= max(limit, math.prod(multiples)) for box in boxes)
    assert all(
        span.start % multiple == 0 for box in boxes for span, multiple in zip(box, multiples, strict=True)
    )


@given(st.lists(st.integers(0, 6), min_size=1, max_size=5).filter(any), st.integers(1, 5), triples(0, 3))
def test_every_output_falls_to_one_rank(shards, size, settings):
    reach = ReceptiveField(size, settings[0] + 1, *settings[1:])
    length, edges = sum(shards), [0, *itertools.accumulate(shards)]
    windows = [
        range(start, start + size)
        for start in range(-reach.before, length + reach.after - size + 1, reach.stride)
    ]
    outputs = [
        index for held in itertools.pairwise(edges) for index in reach.outputs_of(range(*held), length)
    ]
    assert [reach.inputs_of(range(index, index + 1)) for index in outputs] == windows
