"""Each Triton kernel against the plain backend, in blocks of a GPU's size."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sgm.kernels import Backend
from sgm.kernels.deferred import Deferred, wide_dtype
from sgm.kernels.norms import Affine
from sgm.kernels.refine import Averages
from sgm.kernels.transforms import IDENTITY, minimal_filtering
from sgm.kernels.triton import launch
from sgm.kernels.triton.backend import TritonBackend
from sgm.parallel import Grid
from sgm.parallel.exchange import HaloVolume, Routes
from sgm.parallel.windows import Moments
from sgm.volumes.boxes import Box
from sgm.volumes.volume import TensorVolume
from tests.helpers.devices import DEVICE
from tests.helpers.models import assert_same, noise

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]

PLAIN, TRITON, SLICE = Backend(), TritonBackend(), 2**24
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # two roundings of the type

# Odd channel counts, a single channel, each layout, and pieces with nothing in them.
CASES = [
    pytest.param((2, 5, 3, 8, 12), "channels first", torch.float32, id="odd"),
    pytest.param((1, 48, 2, 4, 8), "channels last", torch.float16, id="wide"),
    pytest.param((1, 6, 2, 8, 4), "strided", torch.bfloat16, id="strided"),
    pytest.param((1, 1, 1, 4, 4), "strided", torch.float32, id="one channel"),
    pytest.param((1, 6, 0, 4, 4), "channels last", torch.float32, id="no frames"),
    pytest.param((1, 6, 2, 0, 4), "channels last", torch.float32, id="no rows"),
]
cases = pytest.mark.parametrize(("shape", "layout", "dtype"), CASES)


@pytest.fixture(autouse=True)
def _gpu_blocks(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED_BLOCK", launch.BLOCK)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def tensor(shape, layout="channels last", dtype=torch.float32, seed=0):
    x = noise(*shape, seed=seed).to(DEVICE, dtype)
    if layout == "strided":  # every other value along each axis, with NaN in between
        spaced = x.new_full([2 * length + 1 for length in shape], torch.nan)
        return spaced[(slice(1, None, 2),) * 5].copy_(x)
    return x.contiguous(memory_format=torch.channels_last_3d) if layout == "channels last" else x


def assert_same_operation(make, shape, inputs, layout, slice_bytes=SLICE):
    """The result and the gradients, against the plain operation in float64."""
    dtype = inputs[0].dtype
    gradient = tensor(shape, layout, dtype, seed=9)
    results = []
    for backend, cast in ((TRITON, lambda x: x), (PLAIN, torch.Tensor.double)):
        op, given = make(backend), list(map(cast, inputs))
        whole = Deferred(op, shape, *given).whole(slice_bytes)
        results.append([whole, *op.backward(cast(gradient), given, slice_bytes)])
    assert [result.dtype for result in results[0]] == [dtype, *(x.dtype for x in inputs)]
    for ours, expected in zip(*results, strict=True):
        assert_same(ours, expected, TOLERANCES[dtype])


@cases
@pytest.mark.parametrize(("cell", "silu"), [(None, True), ((4, 4), True), ((1, 1), False)])
def test_modulation(shape, layout, dtype, cell, silu):
    cell = cell or shape[3:]
    cells = [length // side if side else 1 for length, side in zip(shape[3:], cell, strict=True)]
    affine = [tensor((*shape[:3], *cells), layout, seed=seed) for seed in (1, 2)]
    inputs = [tensor(shape, layout, dtype), *affine]
    assert_same_operation(lambda backend: backend.modulate(cell, silu), shape, inputs, layout)


@cases
@pytest.mark.parametrize("silu", [True, False])
def test_rms_norm(shape, layout, dtype, silu):
    shape = (shape[0], max(2, shape[1]), *shape[2:])  # one channel alone has no gradient
    inputs = [tensor(shape, layout, dtype), tensor((1, shape[1], 1, 1, 1), seed=1)]
    assert_same_operation(lambda backend: backend.unit_length(silu), shape, inputs, layout)


@cases
def test_rms_norm_with_an_epsilon_and_each_clips_scale_and_shift(shape, layout, dtype):
    inputs = [tensor(shape, layout, dtype), *(tensor((*shape[:2], 1, 1, 1), seed=seed) for seed in (1, 2))]
    assert_same_operation(lambda backend: backend.unit_length(True, eps=0.5), shape, inputs, layout)


def test_rms_norm_of_zeros_and_sums_over_ragged_patches_in_slices(monkeypatch):
    monkeypatch.setattr("sgm.kernels.triton.local_ops._BUSY_PATCHES", 1)
    x, gain = tensor((1, 3, 2, 11, 9)), tensor((1, 3, 1, 1, 1), seed=1)
    assert_same_operation(lambda backend: backend.unit_length(True), x.shape, [x, gain], "strided", 300)
    x[:, :, 0, 0] = 0
    assert_same_operation(lambda backend: backend.unit_length(True), x.shape, [x, gain], "strided")


@cases
def test_moments(shape, layout, dtype):
    x, groups = tensor(shape, layout, dtype), 2 if shape[1] % 2 == 0 else 1
    gradients = [noise(shape[0], shape[2], groups, seed=seed).to(DEVICE) for seed in (1, 2)]
    results = []
    for backend, given in ((TRITON, x), (PLAIN, x.double())):
        mean, variance = backend.frame_moments(given, groups, SLICE)
        slopes = [gradient.to(mean.dtype) for gradient in gradients]
        results.append([mean, variance, backend.frame_moments_backward(given, mean, *slopes, SLICE)])
    for ours, expected, tolerance in zip(*results, (1e-5, 1e-5, TOLERANCES[dtype]), strict=True):
        assert_same(ours, expected, tolerance)


@pytest.mark.parametrize(("size", "slice_bytes"), [((37, 31), SLICE), ((37, 131), 4000), ((150, 1), SLICE)])
def test_moments_of_uneven_runs_keep_their_precision_under_a_large_mean(size, slice_bytes):
    x = tensor((1, 6, 1, *size)) + 1000
    x[:, :, :, :9] += 3
    variance, mean = torch.var_mean(x.double().unflatten(1, (2, 3)), (2, 4, 5), correction=0)
    ours = TRITON.frame_moments(x, 2, slice_bytes)
    assert_same(ours[0], mean.mT, 1e-6)
    assert_same(ours[1], variance.mT, 1e-4)


@cases
@pytest.mark.parametrize(
    ("cell", "leads", "phases"),
    [((2, 2, 2), (1, 1, 1), (1, 2, 2)), ((2, 1, 1), (0, 0, 0), (2, 1, 1)), ((4, 2, 2), (3, 0, 0), (1, 1, 1))],
)
def test_interleaving(shape, layout, dtype, cell, leads, phases):
    coarse = (
        length and -(-(length + lead) // n) for length, lead, n in zip(shape[2:], leads, cell, strict=True)
    )
    x = tensor((shape[0], shape[1] * phases[0] * phases[1] * phases[2], *coarse), layout, dtype)
    slice_bytes = 600 if layout == "channels last" else SLICE
    assert_same_operation(
        lambda backend: backend.interleave(cell, leads, phases), shape, [x], layout, slice_bytes
    )


@pytest.mark.parametrize(
    ("cuts", "own", "with_weights", "cells"),
    [
        ((0, 3, 5, 7, 8), range(8), True, None),
        ((0, 8), range(2, 5), False, (2, 19)),
        (range(9), range(1, 8), True, (1, 2)),
    ],
)
def test_a_group_norms_scale_and_shift(cuts, own, with_weights, cells):
    x = 3 * tensor((2, 40, 8, 2, 2)) + 5 * tensor((2, 1, 8, 1, 1), seed=1)
    weight, bias = (noise(40, seed=seed).to(x) if with_weights else None for seed in (2, 3))
    gain, offset = (cells and tensor((2, 40, len(own), *cells), seed=seed) for seed in (4, 5))
    moments = Moments(*PLAIN.frame_moments(x, 4, SLICE), cuts, own)
    scale, shift = TRITON.group_affine(moments, Affine(40, 0.1, weight, bias, gain, offset))

    windows = (
        F.group_norm(x[:, :, start:stop], 4, weight, bias, 0.1) for start, stop in itertools.pairwise(cuts)
    )
    pixel = (..., slice(own.start, own.stop), slice(1), slice(1))
    expected = torch.cat(list(windows), 2)[pixel]
    assert_same(x[pixel] * scale + shift, expected * gain + offset if cells else expected, 1e-5)


@cases
@pytest.mark.parametrize(
    ("cell", "growth", "order", "fill"),
    [((2, 1, 1), 1, "cthw", "first"), ((2, 2, 2), 2, "cthw", "zeros"), ((2, 2, 2), 2, "thwc", "alone")],
)
def test_averages_of_cells(shape, layout, dtype, cell, growth, order, fill):
    batch, channels, frames, rows, columns = shape
    fine = (batch, channels, max(0, 2 * frames - 1), cell[1] * rows, cell[2] * columns)
    averages = Averages(growth * channels, order)
    assert_same_operation(
        lambda backend: backend.average(cell, 1, fill, averages),
        (batch, averages.channels, *shape[2:]),
        [tensor(fine, layout, dtype)],
        layout,
        slice_bytes=8000 if layout == "channels first" else SLICE,
    )


def extended(backend, x, past, fill):
    """A modulated piece with two frames before it and zeros around it, as a convolution sees it."""
    affine = [tensor((*x.shape[:3], 2, 3), seed=seed).to(wide_dtype(x.dtype)) for seed in (1, 2)]
    sources = [Deferred(backend.modulate((2, 2), True), x.shape, x, *affine), TensorVolume(past)]
    start, stop = past.shape[2], past.shape[2] + x.shape[2]
    own = Box.of(x.shape)._replace(time=range(start, stop))
    wanted = Box(range(start - 2, stop), range(-1, 5), range(-1, 7))
    held, bounds = [own, own._replace(time=range(start))], own._replace(time=range(stop))
    return HaloVolume(Routes(Grid(), [held], [[wanted]], bounds, SLICE, fill), 0, sources, {})


@pytest.mark.parametrize(
    ("tile", "history", "fill"),
    [(1, 2, "zeros"), (1, 0, "first"), (2, 1, "zeros"), (3, 1, "first"), (4, 2, "first"), (4, 0, "zeros")],
)
def test_prepare_adds_history_and_borders(tile, history, fill):
    transform = IDENTITY if tile == 1 else minimal_filtering(tile, 3).inputs
    x, past = tensor((2, 3, 5, 4, 6), "strided"), tensor((2, 3, history, 4, 6), "channels first", seed=3)
    for box in (Box.of((7, 6, 8)), Box(range(1, 6), range(2, 6), range(2, 5))):  # the second cuts cells
        ours, expected = (
            backend.prepare(extended(backend, x, past, fill), box, torch.float32, transform).values
            for backend in (TRITON, PLAIN)
        )
        assert_same(ours, expected, 1e-5)


@pytest.mark.parametrize(
    ("tile", "with_bias", "residual"), [(1, True, "apart"), (2, False, None), (4, True, "out")]
)
def test_finish_adds_bias_and_residual(tile, with_bias, residual):
    transform, shape = IDENTITY if tile == 1 else minimal_filtering(tile, 3).outputs, (2, 7, 5, 4, 6)
    results = []
    for backend in (TRITON, PLAIN):
        products = [tensor((2, 7, -(-5 // tile), 4, 6), seed=seed) for seed in range(transform.products)]
        out, scales = tensor(shape, "strided", seed=7), [torch.tensor(3.0, device=DEVICE)] * (tile == 4)
        added = {"apart": tensor(shape, "channels first", seed=8), "out": out, None: None}[residual]
        backend.finish(products, transform, scales, noise(7).to(out) if with_bias else None, added, out)
        results.append(out)
    assert_same(*results, 1e-5)


def test_offsets_reach_past_two_billion_values():
    x = tensor((1, 4, 3, 2, 2), dtype=torch.float16)
    # Only the pages that are touched take memory on the host.
    far = torch.empty_strided(x.shape, (0, 1, 2**30 + 16, 8, 4), dtype=x.dtype, device=DEVICE).copy_(x)
    op, gain = TRITON.unit_length(True), tensor((1, 4, 1, 1, 1))
    assert torch.equal(*(Deferred(op, x.shape, each, gain).whole(SLICE) for each in (far, x)))
