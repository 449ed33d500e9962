"""Each Triton kernel against the plain backend, in blocks of a GPU's size."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from sgm.kernels import Backend
from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Method
from sgm.kernels.deferred import Deferred, wide_dtype
from sgm.kernels.transforms import IDENTITY, minimal_filtering
from sgm.kernels.triton import launch
from sgm.kernels.triton.backend import TritonBackend
from sgm.parallel import Grid
from sgm.parallel.boxes import Box
from sgm.parallel.exchange import HaloVolume, Routes, zero_padded
from sgm.parallel.volume import TensorVolume
from tests.core.models import assert_same, noise
from tests.kernels.devices import DEVICE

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
    monkeypatch.setattr("sgm.kernels.triton.backend._BUSY_PATCHES", 1)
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


@pytest.mark.parametrize("slice_bytes", [SLICE, 4000])
def test_moments_of_uneven_strips_keep_their_precision_under_a_large_mean(slice_bytes):
    x = tensor((1, 6, 1, 37, 31)) + 1000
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


def in_float16(backend, x, weight):
    algorithm = backend.lay_out(weight, Stepping(), Method(torch.float16, 4))
    padded, out = zero_padded(x, (1, 1, 1), SLICE), torch.empty_like(x, dtype=torch.float32)
    backend.convolve(algorithm, padded, Box.of(padded.shape), None, None, out)
    return out


@pytest.mark.parametrize(("x_size", "weight_size"), [(1, 0.1), (1e7, 1e3), (1e-9, 1e-6), (100, 1e-9)])
@pytest.mark.parametrize("backend", [TRITON, PLAIN], ids=["triton", "plain"])
def test_winograd_in_float16_neither_overflows_nor_underflows(backend, x_size, weight_size):
    x, weight = (
        (tensor((1, 16, 4, 4, 5)) * x_size).bfloat16(),
        (tensor((16, 16, 3, 3, 3)) * weight_size).bfloat16(),
    )
    expected = F.conv3d(x.double(), weight.double(), padding=1)
    assert_same(in_float16(backend, x, weight), expected, 2**-9)  # as one rounding to bfloat16


def test_winograd_in_float16_holds_the_largest_sum_that_it_admits():
    x = torch.full((1, 16, 4, 4, 5), 128.0, device=DEVICE).bfloat16()
    weight = torch.ones(16, 16, 3, 3, 3, device=DEVICE).bfloat16()
    for time_signs in itertools.product((1, -1), repeat=2):  # whichever way the transforms add them up
        signed = x * torch.tensor(time_signs * 2).to(x).view(4, 1, 1)
        assert_same(
            in_float16(TRITON, signed, weight), F.conv3d(signed.double(), weight.double(), padding=1), 2**-8
        )


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_does_not_set_the_scale(value):
    x, weight = (
        tensor((2, 16, 4, 8, 8), dtype=torch.bfloat16),
        tensor((16, 16, 3, 3, 3), dtype=torch.bfloat16),
    )
    expected = F.conv3d(x.double(), weight.double(), padding=1)
    x[0, 0, 0, 0, 0] = value
    result = in_float16(TRITON, x, weight)
    assert not result[0].isfinite().all()
    assert_same(result[1], expected[1], 2**-9)


def test_offsets_reach_past_two_billion_values():
    x = tensor((1, 4, 3, 2, 2), dtype=torch.float16)
    # Only the pages that are touched take memory on the host.
    far = torch.empty_strided(x.shape, (0, 1, 2**30 + 16, 8, 4), dtype=x.dtype, device=DEVICE).copy_(x)
    op, gain = TRITON.unit_length(True), tensor((1, 4, 1, 1, 1))
    assert torch.equal(*(Deferred(op, x.shape, each, gain).whole(SLICE) for each in (far, x)))
