"""Each way in which a GPU multiplies, against PyTorch's convolution in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks import routes as benchmark
from benchmarks.setting import Setting
from sgm.kernels import Backend
from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Method
from sgm.kernels.triton import routes
from sgm.kernels.triton.backend import TritonBackend
from sgm.layers import Conv
from sgm.parallel import Grid, Region
from sgm.parallel.exchange import zero_padded
from sgm.volumes.boxes import Box
from sgm.volumes.volume import TensorVolume
from tests.helpers.devices import DEVICE, to_tf32
from tests.helpers.models import assert_same, noise, weighted_sum
from tests.helpers.reference import relative_error

pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")]

PLAIN, TRITON = Backend(), TritonBackend()
IN_TIME = Method(torch.float16, 4)
IN_SPACE = Method(torch.float16, 4, space=4)
SCALED = Method(torch.float16, scaled=True)
# In time, the error is as one rounding to bfloat16. Along all three axes, it is under three times that.
ERRORS = {IN_TIME: 2**-9, IN_SPACE: 3 * 2**-9, SCALED: 2**-11}


def values(*shape, seed=0, dtype=torch.bfloat16):
    return noise(*shape, seed=seed).to(DEVICE, dtype)


@torch.no_grad()
def convolve(backend, method, x, weight):
    """With zeros round `x`, into float32."""
    algorithm = backend.load(backend.lay_out(weight, Stepping(), method))
    padded = zero_padded(x, [taps // 2 for taps in weight.shape[2:]], 2**24)
    out = x.new_empty(len(x), len(weight), *x.shape[2:], dtype=torch.float32)
    backend.convolve(algorithm, padded, Box.of(padded.shape), None, None, out)
    return out


def exactly(x, weight):
    return F.conv3d(x.double(), weight.double(), padding="same")


@pytest.mark.parametrize("backend", [TRITON, PLAIN], ids=["triton", "plain"])
@pytest.mark.parametrize(
    ("taps", "time", "space"),
    [((3, 3, 3), 4, 4), ((3, 3, 3), 2, 2), ((1, 2, 2), None, 5), ((1, 2, 2), None, 3)],
)
@torch.no_grad()
def test_tiles_in_space_are_exact_where_they_overhang(backend, taps, time, space):
    x = values(2, 3, 7, 8, 13, dtype=torch.float64)
    weight = values(35, 3, *taps, seed=1, dtype=torch.float64)
    bias = values(35, seed=2, dtype=torch.float64)
    expected = F.conv3d(x, weight, bias)
    around = values(2, 35, *(length + 2 for length in expected.shape[2:]), seed=3, dtype=torch.float64)
    expected = around + F.pad(expected, (1,) * 6)

    algorithm = backend.load(backend.lay_out(weight, Stepping(), Method(torch.float64, time, space=space)))
    out = around[:, :, 1:-1, 1:-1, 1:-1]
    backend.convolve(algorithm, TensorVolume(x), Box.of(x.shape), bias, out, out)
    assert_same(around, expected)


@pytest.mark.parametrize(("x_size", "weight_size"), [(1, 0.1), (1e7, 1e3), (1e-9, 1e-6), (100, 1e-9)])
@pytest.mark.parametrize("backend", [TRITON, PLAIN], ids=["triton", "plain"])
@pytest.mark.parametrize("method", ERRORS, ids=["time", "space", "scaled"])
def test_float16_neither_overflows_nor_underflows(method, backend, x_size, weight_size):
    x = x_size * values(1, 16, 4, 4, 5)
    weight = weight_size * values(16, 16, 3, 3, 3, seed=1)
    assert_same(convolve(backend, method, x, weight), exactly(x, weight), ERRORS[method])


@pytest.mark.parametrize("method", ERRORS, ids=["time", "space", "scaled"])
def test_float16_holds_the_largest_sum_that_it_admits(method):
    # Whichever way the transforms add them up: every pattern of signs with a period of two, as a batch.
    signs = torch.tensor(list(itertools.product((1, -1), repeat=3)), device=DEVICE)
    places = torch.cartesian_prod(*[torch.arange(8, device=DEVICE)] * 3)
    x = (128 * (signs[:, None] ** places).prod(2)).view(8, 1, 8, 8, 8).expand(-1, 4, -1, -1, -1).bfloat16()
    weight = x[:, :, :3, :3, :3] / 128
    assert_same(convolve(TRITON, method, x, weight), exactly(x, weight), 2**-8)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("method", [IN_TIME, IN_SPACE], ids=["time", "space"])
def test_a_value_that_is_not_finite_does_not_set_the_scale(method, value):
    x = 1e6 * values(2, 16, 4, 8, 8)
    weight = values(16, 16, 3, 3, 3, seed=1)
    expected = exactly(x, weight)
    x[0, 0, 0, 0, 0] = value
    result = convolve(TRITON, method, x, weight)
    assert not result[0].isfinite().all()
    assert_same(result[1], expected[1], ERRORS[method])


@pytest.mark.parametrize("taps", [(3, 3, 3), (3, 1, 1), (1, 3, 3), (1, 1, 1)])
@pytest.mark.parametrize("size", [1e-4, 1e6])
def test_every_route_of_float32_errs_at_most_twice_as_much_as_tf32(taps, size):
    # Channels of very different sizes, as trained layers have.
    x = size * F.silu(values(1, 128, 4, 4, 4, dtype=torch.float32) * values(128, 1, 1, 1, seed=1).exp())
    weight = values(128, 128, *taps, seed=2, dtype=torch.float32) * values(128, 1, 1, 1, 1, seed=3).exp()
    expected = exactly(x, weight)
    allowed = 2 * relative_error(exactly(to_tf32(x), to_tf32(weight)), expected)

    on_gpu = weight.to("meta")
    for route in (routes.Route(), *routes.allowed_routes(on_gpu, torch.float32, 2**29)):
        method = routes.method_of(route, on_gpu, torch.float32)
        assert method.dtype == torch.float16
        assert_same(convolve(TRITON, method, x, weight), expected, allowed)


@pytest.mark.parametrize("stride", [1, 2])
def test_a_layer_in_scaled_float16_has_float32s_gradients(stride, monkeypatch):
    monkeypatch.setattr(routes, "uses_tf32", lambda device: True)
    conv = Conv(4, 6, 3, stride, fill="first").to(DEVICE)
    x = values(1, 4, 3, 4, 6, dtype=torch.float32).requires_grad_()
    results = []
    for backend in (TritonBackend(), Backend()):
        y = conv(x, Region.of_shards(x, Grid()).with_execution(backend=backend))
        results.append([y, *torch.autograd.grad(1e-9 * weighted_sum(y), (x, *conv.parameters()))])
    assert not torch.equal(results[0][0], results[1][0])
    for ours, expected in zip(*results, strict=True):
        assert_same(ours, expected, 1e-3)


@pytest.mark.full
def test_the_benchmark_finds_a_models_layers_and_times_each_route():
    setting = Setting("wan", (21, 480, 832), "meta", torch.bfloat16, 1)
    calls = benchmark.layers_of([(setting, "decode")])
    # Six such layers, in two chunks of two latents after frame 0.
    assert calls[benchmark.Layer((96, 96, 3, 3, 3), (8, 480, 832))] == 12

    layer = benchmark.Layer((4, 4, 1, 2, 2), (1, 3, 3))
    seconds = {
        route: benchmark.time_route(layer, route, DEVICE.type)
        for route in (routes.Route(), layer.routes()[0])
    }
    assert min(seconds.values()) > 0
    table = benchmark.report([benchmark.Timing(layer, 7, dict(zip(seconds, (0.002, 0.001), strict=True)))])
    assert "| 4 to 4, 1x2x2, on 1x3x3 | 7 | direct | s3 | direct 2.00 (0.01), s3 1.00 (0.03) |" in table
    assert "0.014 s by the chosen routes, and 0.007 s by the fastest" in table
