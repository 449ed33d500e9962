"""The fast paths in PyTorch's operations, against their plain forms."""

import pytest
import torch
import torch.nn.functional as F

from sgm.kernels.algorithms import Winograd
from sgm.kernels.backend import Backend, Method, TorchBackend
from sgm.kernels.cost import cheapest_block, cpu_rates
from sgm.layers import Conv
from sgm.parallel import Grid, Region
from sgm.parallel.execution import Execution
from tests.helpers.models import (
    always_in_time,
    assert_same,
    assert_same_gradients,
    cogvideox,
    gradients,
    model,
    noise,
    restore,
    saved,
    weighted_sum,
)
from tests.helpers.ranks import launch
from tests.helpers.reference import TINY, relative_error, tiny_diffusers_model
from vae_modules import Plan, load_vae

pytestmark = pytest.mark.usefixtures("without_cpu_kernels")


@pytest.mark.parametrize(
    ("taps", "tile"),
    [
        ((3, 3, 3), (4, 4, 4)),
        ((3, 3, 3), (2, 3, 4)),
        ((1, 3, 3), (1, 4, 2)),
        ((1, 2, 2), (1, 4, 3)),
        ((3, 1, 1), (3, 1, 1)),
    ],
)
@pytest.mark.parametrize("size", [(3, 3, 3), (7, 10, 12)])
def test_winograd_equals_conv3d(taps, tile, size, monkeypatch):
    monkeypatch.setattr("sgm.kernels.algorithms._PAIRS_IN_CACHE", 4)
    x, weight = noise(2, 3, *size).requires_grad_(), noise(5, 3, *taps, seed=1).requires_grad_()
    expected = F.conv3d(x, weight)
    gradient = noise(*expected.shape, seed=2)
    expected.backward(gradient)
    with torch.no_grad():
        winograd = Winograd(weight, tile, torch.float64)
        assert_same(winograd.multiply(x)[0], expected, 1e-13)
        total = winograd.zero_total()
        assert_same(winograd.backward(x, gradient, True, total), x.grad, 1e-13)
        assert_same(winograd.weight_gradient(total), weight.grad, 1e-13)


def outputs_and_gradients(vae, x):
    z, reconstruction, _ = vae.train()(x, seeds=[0])
    weighted_sum(z, reconstruction).backward()
    with torch.no_grad():
        return reconstruction.detach(), vae(x, seeds=[0])[1], gradients(vae)


def assert_equals_plain(name, plan, x, tolerance=1e-10):
    ours, plain = (outputs_and_gradients(model(name, each), x) for each in (plan, Plan(kernels="plain")))
    assert_same(ours[0], plain[0], tolerance)
    assert_same(ours[1], plain[0], tolerance)
    assert_same_gradients(ours[2], plain[2], tolerance)


def always_winograd(backend, weight, dtype, *_):
    return Method(dtype, tuple(1 if taps == 1 else 4 for taps in weight.shape[2:]))


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, always_winograd) for name in [*TINY, "patched"]),
        ("cogvideox", always_in_time),
        ("wan22", always_in_time),
    ],
)
def test_models_in_small_winograd_slices_equal_the_plain_path(name, method, monkeypatch):
    monkeypatch.setattr(TorchBackend, "method", method)
    monkeypatch.setattr("sgm.inference.schedule.default_slice_bytes", lambda device: 60_000)
    assert_equals_plain(name, Plan(chunk_frames=8), noise(1, 3, 2 if name == "image" else 13, 32, 16))


def winograd_on_ranks(weights, x):
    TorchBackend.method = always_winograd
    return outputs_and_gradients(restore(*weights, Plan(time=2, height=2)), x)


def test_winograd_on_ranks_with_empty_shards_equals_the_plain_path():
    x = noise(1, 3, 5, 4, 4)
    plain = outputs_and_gradients(model("patched", Plan(kernels="plain")), x)
    ranks = launch(winograd_on_ranks, 4, saved("patched"), x)
    for trained, sampled, _ in ranks:
        assert_same(trained, plain[0])
        assert_same(sampled, plain[0])
    assert_same_gradients({name: sum(rank[2][name] for rank in ranks) for name in plain[2]}, plain[2])


@pytest.mark.full
@pytest.mark.parametrize("name", ["cogvideox", "wan21"])
def test_compiled_kernels_equal_the_plain_path(name):
    assert_equals_plain(name, Plan(kernels="compiled"), noise(1, 3, 5, 16, 16))


def chosen(backend, channels=128, dtype=torch.float32, device="cpu", frames=8):
    weight = torch.empty(channels, channels, 3, 3, 3, dtype=dtype, device=device)
    return backend.method(weight, dtype, 1, (frames, 64, 64), 2**24)


def test_the_rule_picks_float32_winograd_only_where_it_was_measured_to_win():
    assert chosen(TorchBackend()) == Method(torch.float32, (4, 4, 4))
    direct = [
        chosen(TorchBackend(), channels=3),
        chosen(TorchBackend(), dtype=torch.float64),
        chosen(TorchBackend(), device="meta"),
        chosen(Backend()),
    ]
    assert {method.tile for method in direct} == {None}


@torch.no_grad()
def test_a_model_wide_enough_for_winograd_matches_diffusers_and_repeats():
    reference = tiny_diffusers_model("cogvideox", block_out_channels=(64, 64, 64, 64))
    z = noise(1, 4, 3, 3, 4).float()
    expected, vae = reference.decode(z).sample, load_vae(reference)
    decoded = vae.decode(z)
    assert (decoded - expected).abs().max() < 1e-4
    assert torch.equal(decoded, vae.decode(z))
    vae.plan = Plan(kernels="plain")
    assert not torch.equal(decoded, vae.decode(z))


@pytest.fixture
def cpu_feature(request, monkeypatch):
    """The rule sees a CPU with only this feature. PyTorch emulates what the real one lacks."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {request.param: True}, raising=False)
    cpu_rates.cache_clear()
    yield
    cpu_rates.cache_clear()


@pytest.mark.parametrize(
    ("cpu_feature", "narrow", "wide"),
    [
        ("avx2", Method(torch.float32), Method(torch.float32, (4, 4, 4))),
        ("avx512_bf16", Method(torch.bfloat16), Method(torch.bfloat16, 4)),
        ("amx_bf16", Method(torch.bfloat16), Method(torch.bfloat16, 4)),
    ],
    indirect=["cpu_feature"],
)
def test_the_rule_uses_bfloat16_only_where_the_cpu_has_it(cpu_feature, narrow, wide):
    assert [chosen(TorchBackend(), channels, torch.bfloat16) for channels in (3, 256)] == [narrow, wide]


@pytest.mark.parametrize("cpu_feature", ["avx2", "avx512_bf16"], indirect=True)
@pytest.mark.parametrize("family", TINY)
@torch.no_grad()
def test_bfloat16_is_as_near_float32_as_diffusers_is(family, cpu_feature):
    reference, z = tiny_diffusers_model(family), noise(1, 4, 1, 4, 4).float()
    given = z[:, :, 0] if family == "image" else z
    expected = reference.decode(given).sample
    ours = load_vae(reference, torch.bfloat16).decode(z)
    theirs = reference.bfloat16().decode(given.bfloat16()).sample
    assert ours.dtype == torch.bfloat16
    assert relative_error(ours.view_as(expected), expected) <= 1.5 * relative_error(theirs, expected)


def test_autocast_gives_float32_gradients_near_the_true_ones():
    x = noise(1, 3, 5, 16, 16).float()
    expected = outputs_and_gradients(cogvideox().float(), x)
    vae = cogvideox().float()
    with torch.autocast("cpu", torch.bfloat16):
        reconstruction, sampled, ours = outputs_and_gradients(vae, x)
    assert reconstruction.dtype == sampled.dtype == torch.bfloat16
    flat, expected_flat = (
        torch.cat([part.flatten() for part in parts.values()]) for parts in (ours, expected[2])
    )
    assert flat.dtype == torch.float32
    assert_same(flat, expected_flat, 0.1)


@torch.no_grad()
def test_transformed_weights_follow_the_parameters():
    vae, z = cogvideox(ch=64, ch_mult=[1, 1, 1]).float(), noise(1, 2, 3, 6, 6).float()
    before = vae.decode(z)
    for parameter in vae.parameters():
        parameter.data.mul_(1.1)  # as ZeRO does it, unseen by version counters
    after = vae.decode(z)
    assert relative_error(after, before) > 1e-2
    assert_same(after, vae.double().decode(z), 1e-4)


@torch.no_grad()
def test_a_wide_layer_goes_in_blocks_of_channels_and_strips_of_rows(monkeypatch):
    monkeypatch.setattr("sgm.kernels.cost._WIDE", 64)
    monkeypatch.setattr("sgm.kernels.algorithms._STRIP_BYTES", 2**17)
    conv, x, residual = Conv(96, 250, 3), torch.randn(1, 96, 9, 30, 16), torch.randn(1, 250, 9, 30, 16)
    region = Region(Grid(), tuple((0, length) for length in x.shape[2:]), Execution(2**20))
    assert cheapest_block(tuple(conv.weight.shape), 1, (8, 30, 16), region.execution.slice_bytes) < 250
    expected = torch.conv3d(torch.nn.functional.pad(x, (1, 1, 1, 1, 2, 0)), conv.weight, conv.bias) + residual
    assert_same(conv(x, region, add_to=residual), expected, 1e-5)
