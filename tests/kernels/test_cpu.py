"""The compiled CPU kernels, against PyTorch in float64. Each build that this CPU can run is tested."""

import logging
import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from sgm.kernels import choice, choose_backend, cost
from sgm.kernels.backend import Backend, TorchBackend
from sgm.kernels.cpu import library, operators
from sgm.kernels.cpu.backend import CpuBackend
from sgm.kernels.deferred import Deferred
from sgm.layers import Conv, RMSNorm
from sgm.parallel import Grid, Region
from sgm.volumes.boxes import Box
from tests.helpers.models import assert_same, gradients, model, noise, weighted_sum
from tests.helpers.reference import TINY, relative_error, tiny_diffusers_model
from vae_modules import Plan, load_vae

CPU = torch.device("cpu")
RUNNABLE = {"AVX512": ["AVX512", "AVX2"], "AVX2": ["AVX2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
TILES = [(3, 4), (3, 2), (2, 5), (2, 3), (1, 1)]  # taps and tile, in space

pytestmark = pytest.mark.skipif(
    not (RUNNABLE and shutil.which("g++")), reason="needs AVX2, and a compiler when the package is installed"
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def forget_the_build():
    library.library.cache_clear()
    choice.has_cpu_kernels.cache_clear()


@pytest.fixture(params=RUNNABLE, scope="module")
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "build_for_this_cpu", lambda: f"sgm.kernels.cpu._{request.param.lower()}")
        forget_the_build()
        yield
    forget_the_build()


def last(x):
    return x.contiguous(memory_format=torch.channels_last_3d)


def convolve(x, weight, tile, border="zeros", bias=None, residual=None, dtype=torch.float32):
    """Padded to the input's size, as a causal layer is."""
    frames, rows, columns = weight.shape[2:]
    out = last(torch.full((len(x), len(weight), *x.shape[2:]), torch.nan, dtype=dtype))
    source = (x, None, None, None, (frames - 1, rows // 2, columns // 2), border, (1, 1), (0, 0), None, False)
    scratch = operators.scratch_for(weight, tile, None, out)
    operators.cpu_convolve(*source, weight, tile, None, bias, residual, out, scratch)
    return out


def convolve_plainly(x, weight, border="zeros"):
    frames, side, _ = weight.shape[2:]
    mode = "constant" if border == "zeros" else border
    x = F.pad(x.double(), (side // 2, (side - 1) // 2) * 2 + (0, 0), mode)
    return F.conv3d(F.pad(x, (0, 0, 0, 0, frames - 1, 0)), weight.double())


@seeded
@given(
    channels=st.tuples(*[st.sampled_from([1, 3, 8, 16, 21, 48, 70, 130])] * 2),
    size=st.tuples(st.integers(1, 2), st.integers(1, 6), st.integers(2, 13), st.integers(2, 13)),
    time=st.sampled_from([(1, 1), (2, 1), (2, 4), (3, 1), (3, 2), (3, 3), (3, 4)]),
    space=st.sampled_from(TILES),
    border=st.sampled_from(library.BORDERS),
    layout=st.sampled_from([last, torch.Tensor.contiguous]),
)
def test_a_convolution_equals_conv3d(build, channels, size, time, space, border, layout):
    x = layout(noise(size[0], channels[0], *size[1:]).float())
    weight = noise(channels[1], channels[0], time[0], space[0], space[0], seed=1).float()
    bias = noise(1, channels[1], 1, 1, 1, seed=2).float()
    residual = layout(noise(size[0], channels[1], *size[1:], seed=3).float())
    ours = convolve(x, weight, (time[1], space[1], space[1]), border, bias, residual)
    assert relative_error(ours, convolve_plainly(x, weight, border) + bias + residual) < 5e-6


@pytest.mark.parametrize(
    ("channels", "side"), [(32, 50), (150, 6), (150, 44)], ids=["tiles", "panels", "both"]
)
def test_threads_do_not_change_a_result(build, channels, side):
    x, weight = last(noise(1, 80, 4, side, side).float()), noise(channels, 80, 3, 3, 3, seed=1).float()
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            results.append((convolve(x, weight, (4, 4, 4)), *CpuBackend().frame_moments(x, 4, 2**24)))
    finally:
        torch.set_num_threads(threads)
    assert relative_error(results[0][0], convolve_plainly(x, weight)) < 5e-6
    assert all(all(map(torch.equal, result, results[0])) for result in results[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_round_once(build, dtype):
    x, weight = last(noise(1, 35, 4, 9, 9).to(dtype)), noise(19, 35, 3, 3, 3, seed=1).to(dtype)
    in_float32 = convolve(x.float(), weight.float(), (4, 4, 4))
    assert torch.equal(convolve(x, weight, (4, 4, 4), dtype=dtype), in_float32.to(dtype))


@pytest.mark.parametrize("dtype", library.TYPES)
def test_silu_and_conversions_hold_at_the_extremes(build, dtype):
    special = torch.tensor([0, 1e-30, 88.5, 1e4, 3e38, 1 + 2**-8, 1 + 3 * 2**-8, torch.nan])
    x = torch.cat([special, -special, torch.linspace(-100, 100, 1008)]).view(1, -1, 1, 1, 1)
    one, out = torch.ones_like(x), torch.empty_like(x, dtype=dtype)
    CpuBackend().modulate((1, 1), silu=False).write(out, Box.of(x.shape), x, one, 0 * one)
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)
    CpuBackend().modulate((1, 1), silu=True).write(out, Box.of(x.shape), x, one, 0 * one)
    precision = max(5e-7, torch.finfo(dtype).eps)
    torch.testing.assert_close(out, F.silu(x.double()).to(dtype), rtol=precision, atol=1e-35, equal_nan=True)


@seeded
@given(
    channels=st.sampled_from([1, 5, 16, 40]),
    operation=st.sampled_from(["modulate", "unit length", "shifted unit length", "interleave", "repeat"]),
    corner=st.tuples(*[st.integers(0, 3)] * 3),
)
def test_a_box_of_a_local_operation_equals_the_plain_one(build, channels, operation, corner):
    shape = (2, channels, 5, 8, 12)
    x, gain = noise(*shape), noise(1, channels, 1, 1, 1, seed=1)
    make, inputs = {
        "modulate": (
            lambda backend: backend.modulate((2, 4), silu=True),
            [x, *(noise(2, channels, 5, 4, 3, seed=seed) for seed in (1, 2))],
        ),
        "unit length": (lambda backend: backend.unit_length(silu=True), [x, gain]),
        "shifted unit length": (
            lambda backend: backend.unit_length(silu=False, eps=0.5),
            [x, gain, noise(2, channels, 1, 1, 1, seed=2)],
        ),
        "interleave": (
            lambda backend: backend.interleave((2, 2, 2), (1, 1, 1), (1, 2, 2)),
            [noise(2, 4 * channels, 3, 5, 7)],
        ),
        "repeat": (
            lambda backend: backend.interleave((2, 2, 2), (1, 0, 0), (1, 1, 1)),
            [noise(2, channels, 3, 4, 6)],
        ),
    }[operation]
    box = Box(*map(range, corner, shape[2:]))
    ours = Deferred(make(CpuBackend()), shape, *(last(each.float()) for each in inputs)).read(box)
    assert relative_error(ours, Deferred(make(Backend()), shape, *inputs).read(box)) < 5e-7


@pytest.mark.parametrize("dtype", library.TYPES)
@pytest.mark.parametrize("channels", [(1, 1), (5, 7), (16, 32)])
def test_a_folded_weight_equals_the_plain_one(build, channels, dtype):
    weight = noise(*channels, 3, 3).to(dtype)
    assert torch.equal(CpuBackend().fold_enlargement(weight), Backend().fold_enlargement(weight))


@pytest.mark.parametrize("shape", [(2, 12, 3, 1, 1), (1, 64, 2, 37, 50), (1, 20, 1, 3, 700)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_moments_survive_a_large_mean(build, shape, offset):
    x = last(noise(*shape).float() + offset)
    groups = x.double().unflatten(1, (4, -1)).permute(0, 3, 1, 2, 4, 5).flatten(3)
    mean, variance = CpuBackend().frame_moments(x, 4, 2**24)
    torch.testing.assert_close(mean.double(), groups.mean(3), rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(variance.double(), groups.var(3, correction=0), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", [*TINY, "patched"])
def test_models_in_small_slices_and_chunks_equal_the_plain_path(name, monkeypatch):
    x = noise(1, 3, 2 if name == "image" else 13, 16, 16)
    plain, ours = model(name, Plan(kernels="plain")), model(name, Plan(chunk_frames=8)).float()
    with torch.no_grad():
        z = plain.encode(x, sample=False)
    expected = plain.decode(z)
    weighted_sum(plain.encode(x, sample=False), expected).backward()
    monkeypatch.setattr("sgm.inference.schedule.default_slice_bytes", lambda device: 15_000)
    weighted_sum(ours.encode(x.float(), sample=False), ours.decode(z.float())).backward()
    with torch.no_grad():
        assert_same(ours.encode(x.float(), sample=False), z, 1e-5)
        assert_same(ours.decode(z.float()), expected, 1e-5)
    flat = [torch.cat([each.flatten() for each in gradients(vae).values()]) for vae in (ours, plain)]
    assert_same(*flat, 1e-4)


@pytest.mark.parametrize("has_matrix_units", [False, True])
@pytest.mark.parametrize("family", ["cogvideox", "wan21", "image"])
@torch.no_grad()
def test_bfloat16_is_as_near_float32_as_diffusers_is(family, has_matrix_units, monkeypatch):
    if has_matrix_units:  # oneDNN then multiplies, between our two kernels
        monkeypatch.setattr(cost, "cpu_rates", lambda dtype: cost._AMX_BF16)
        monkeypatch.setattr(cost, "cheapest_time_tile", lambda weight, *_: 4 if weight[2] == 3 else None)
    reference, z = tiny_diffusers_model(family), noise(1, 4, 1 if family == "image" else 3, 2, 2).float()
    given = z[:, :, 0] if family == "image" else z
    expected = reference.decode(given).sample
    ours = load_vae(reference, torch.bfloat16).decode(z).view_as(expected)
    theirs = reference.bfloat16().decode(given.bfloat16()).sample
    limit = 1.5 if has_matrix_units else 1.2  # the former transforms in bfloat16, as `TorchBackend` does
    assert relative_error(ours, expected) <= limit * relative_error(theirs, expected)


@pytest.mark.parametrize(
    ("layer", "x", "cause"),
    [
        (Conv(8, 8, 3), torch.ones(1, 9, 2, 4, 4), "cannot convolve"),
        (Conv(8, 8, 3), torch.ones(1, 8, 2, 4, 4, dtype=torch.float64), "got torch.float64"),
        (Conv(8, 8, 3), torch.ones(1, 8, 2, 4, 4, device="meta"), "on cpu and meta"),
        (RMSNorm(8), torch.ones(1, 9, 2, 4, 4), "size"),
    ],
)
def test_a_tensor_that_does_not_suit_its_layer_is_refused(layer, x, cause):
    with pytest.raises(RuntimeError, match=cause):
        layer(x, Region.of_shards(x, Grid()))


@pytest.mark.parametrize(("fill", "mode"), [("zeros", "constant"), ("first", "replicate")])
def test_frame_0_of_a_kernel_that_is_long_in_time(fill, mode):
    conv, x = Conv(2, 3, (5, 3, 3), fill=fill), noise(1, 2, 3, 4, 4).float()
    expected = F.conv3d(F.pad(x, (0, 0, 0, 0, 4, 0), mode), conv.weight, conv.bias, padding=(0, 1, 1))
    assert relative_error(conv(x, Region.of_shards(x, Grid())), expected) < 5e-6


def test_fake_tensors_give_the_shape():
    conv = Conv(2, 5, 3)
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
        x = torch.ones(1, 2, 2, 4, 4)
        assert conv(x, Region.of_shards(x, Grid())).shape == (1, 5, 2, 4, 4)


def test_a_tangent_is_refused_rather_than_dropped():
    conv, x = Conv(2, 2, 3).requires_grad_(False), torch.ones(1, 2, 2, 4, 4)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="forward AD"):
        torch.func.jvp(lambda x: conv(x, Region.of_shards(x, Grid())), (x,), (x,))


def test_the_default_is_the_compiled_kernels_in_every_type_but_float64():
    chosen = [type(choose_backend("auto", CPU, dtype)) for dtype in (*library.TYPES, torch.float64)]
    assert chosen == [CpuBackend] * 3 + [TorchBackend]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("build_for_this_cpu", lambda: "sgm.kernels.cpu._missing", "were not built"),
        ("_INTERFACE", 0, "another version"),
        ("build_for_this_cpu", lambda: None, None),
    ],
)
def test_without_a_build_pytorch_runs_and_one_line_says_why(name, value, cause, monkeypatch, caplog, request):
    request.addfinalizer(forget_the_build)
    monkeypatch.setattr(library, name, value)
    forget_the_build()
    with caplog.at_level(logging.WARNING):
        assert {type(choose_backend("auto", CPU, torch.float32)) for _ in range(2)} == {TorchBackend}
    assert [cause in message for message in caplog.messages] == ([True] if cause else [])
