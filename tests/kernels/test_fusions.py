"""What a GPU's convolution does beside its own work, against the layers on the plain backend."""

from unittest import mock

import pytest
import torch

from sgm.kernels import Backend
from sgm.kernels.backend import Method
from sgm.kernels.triton import operators
from sgm.kernels.triton.backend import TritonBackend
from sgm.layers import Conv, GroupNorm, Series
from sgm.layers.blocks import Downsample, Upsample
from sgm.layers.patches import AverageDown, RepeatUp, StillAverageDown, StillRepeatUp
from sgm.parallel import Grid, Region
from sgm.parallel.execution import Execution
from sgm.parallel.region import Scale
from tests.helpers.devices import DEVICE, Operators
from tests.helpers.models import assert_same, noise
from vae_modules import wan

pytestmark = pytest.mark.triton


class InTime(TritonBackend):
    def method(self, weight, dtype, *_):
        return Method(dtype, 2 if weight.shape[2] == 3 else None)


class InSpace(TritonBackend):
    def method(self, weight, dtype, *_):
        return Method(dtype, 2 if weight.shape[2] == 3 else None, space=3 if weight.shape[3] > 1 else None)


@torch.no_grad()
def compare(layers, shape, backend=InTime, slice_bytes=2**24, scale=(1, 1), between=lambda y: y):
    """Run the layers in turn on both backends, and return the operators that the Triton one issued."""
    scale = Scale(*scale)
    cuts = ((0, scale.latents(shape[2])), *((0, side // scale.space) for side in shape[3:]))

    def run(backend):
        region = Region(Grid(), cuts, Execution(slice_bytes, backend), scale)
        y = noise(*shape).to(DEVICE).contiguous(memory_format=torch.channels_last_3d)
        for layer in layers:
            y = between(layer.to(y)(y, region))
            region = region.zoomed(getattr(layer, "zoom", (1, 1)))
        return y

    expected = run(Backend())
    with Operators() as issued:
        assert_same(run(backend()), expected)
    return issued.calls


def measured(stage, groups=2):
    for layer in stage.modules():
        if isinstance(layer, Conv):
            layer.norm_groups = groups
    return [stage, GroupNorm(2, stage.out_channels)]


@pytest.mark.parametrize(
    ("make", "shape", "slice_bytes"),
    [
        (lambda: Conv(3, 40, 3), (2, 3, 4, 3, 7), 2**24),
        (lambda: Conv(3, 6, (3, 3)), (1, 3, 1, 9, 4), 2000),
        (lambda: Upsample(4, time=2), (1, 4, 2, 3, 3), 2**24),
    ],
    ids=["tiles", "slices of rows", "cells"],
)
def test_a_convolution_takes_the_moments_of_its_result(make, shape, slice_bytes):
    assert compare(measured(make()), shape, slice_bytes=slice_bytes)["run_moments"] == 0


@pytest.mark.parametrize(
    ("groups", "settings"),
    [
        (2, {"between": lambda y: y.mul_(2).sin_()}),
        (2, {"between": torch.sin}),
        (4, {}),
        (2, {"slice_bytes": 1200}),
        (2, {"backend": InSpace}),
    ],
    ids=["overwritten", "another tensor", "other groups", "cut rows", "tiles in space"],
)
def test_moments_that_it_cannot_vouch_for_are_taken_again(groups, settings):
    assert compare(measured(Conv(3, 4, (3, 3)), groups), (1, 3, 1, 2, 12), **settings)["run_moments"] > 0


def test_a_write_in_inference_mode_is_not_missed():
    layers = measured(Conv(3, 4, (3, 3)).double())
    with torch.inference_mode():
        compare(layers, (1, 3, 1, 2, 5), between=lambda y: y.sin_())


@pytest.mark.parametrize(
    ("backend", "time", "width", "slice_bytes", "tiled"),
    [(InTime, 2, 4, 2**24, False), (InSpace, 1, 8, 4000, False), (InTime, 1, 8, 2**24, True)],
)
def test_an_upsampler_writes_its_cells_and_adds_its_shortcut(backend, time, width, slice_bytes, tiled):
    shortcut = RepeatUp(width, 4, time, 2, "cthw", tiled=tiled)
    level = Series(Conv(width, 4, 1), wan.Upsample(4, 4, time), shortcut=shortcut)
    with mock.patch.object(operators, "finish", wraps=operators.finish) as finish:
        calls = compare([level], (1, width, 3, 5, 3), backend, slice_bytes)
    assert calls["add_"] == 0
    assert ("residual" if tiled else "shortcut") in finish.call_args.kwargs  # a tiled one is computed apart


@pytest.mark.parametrize("time", [1, 2])
def test_a_downsampler_adds_its_shortcut(time):
    shortcut = AverageDown(8, time, 2, "cthw", "zeros")
    level = Series(Conv(4, 8, 1), wan.Downsample(8, time), shortcut=shortcut)
    calls = compare([level], (2, 4, 5, 4, 6), scale=(time, 2))
    assert calls["average"] == 1
    assert calls["add_"] == calls["mean"] == 0


def test_the_shortcuts_of_stills_are_fused_too():
    down = Series(Conv(4, 8, 1), wan.Downsample(8, 2, stills=True), shortcut=StillAverageDown(4, 8, 2, 2))
    calls = compare([down], (1, 4, 2, 4, 6), scale=(1, 2))
    assert (calls["average"], calls["add_"]) == (1, 0)
    up = Series(Conv(8, 4, 1), wan.Upsample(4, 4, 2, stills=True), shortcut=StillRepeatUp(8, 4, 2, 2))
    with mock.patch.object(operators, "finish", wraps=operators.finish) as finish:
        compare([up], (1, 8, 2, 3, 2))
    assert "shortcut" in finish.call_args.kwargs


@pytest.mark.parametrize(("time", "slice_bytes"), [(1, 2**24), (1, 3000), (2, 2**24)])
def test_a_downsampling_makes_no_padded_copy(time, slice_bytes):
    calls = compare([Downsample(4, time)], (1, 4, time**2 // 2 + 1, 24, 6), InTime, slice_bytes, (time, 2))
    assert calls["prepare"] == calls["copy_"] == 0
