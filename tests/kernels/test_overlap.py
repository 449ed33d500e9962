"""A convolution computes its interior before it first waits for a halo."""

import math

import pytest
import torch
import torch.nn.functional as F

from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Method, TorchBackend
from sgm.kernels.convolve import Convolution
from sgm.parallel import Grid, Region
from sgm.parallel.exchange import HaloVolume
from sgm.parallel.execution import Execution
from sgm.volumes.boxes import Box, ReceptiveField
from sgm.volumes.volume import TensorVolume
from tests.helpers.models import assert_same, noise


class Recording(TorchBackend):
    voxels = 0

    def method(self, weight, dtype, *_):
        return Method(dtype, 2)

    def finish(self, *args):
        super().finish(*args)
        self.voxels += math.prod(args[-1].shape[2:])


@pytest.mark.parametrize(
    ("ranks", "rank", "interior"),
    [((2, 1, 1), 1, (2, 12, 12)), ((1, 3, 1), 1, (8, 2, 12)), ((2, 2, 2), 5, (2, 5, 5))],
)
@torch.no_grad()
def test_the_interior_comes_first(ranks, rank, interior, monkeypatch):
    monkeypatch.setattr("sgm.kernels.convolve._OVERLAP_BYTES", 0)
    monkeypatch.setattr(Grid, "rank", rank)
    x, weight, backend = noise(1, 2, 8, 12, 12), noise(3, 2, 3, 3, 3), Recording()
    region = Region.balanced(Grid(ranks), Box.of(x.shape), Execution(2**24))
    routes = region.halo_routes(
        [ReceptiveField(3, 1, 2), ReceptiveField(3, 1, 1, 1), ReceptiveField(3, 1, 1, 1)], "zeros"
    )
    inbox = {overlap: overlap.box.crop(x) for overlap in routes.incoming() if overlap.peer != rank}
    done_at_waits = []
    piece = HaloVolume(
        routes, 0, [TensorVolume(region.box.crop(x))], inbox, lambda: done_at_waits.append(backend.voxels)
    )

    y = Convolution(region.box.shape, x.dtype, Stepping(), backend, 2**24).forward(piece, weight)
    assert done_at_waits[0] == math.prod(interior)
    assert_same(y, region.box.crop(F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), weight)))
