"""The layers for users' own networks, against the PyTorch modules that they wrap."""

import copy
import functools
import subprocess
import sys

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from sgm.errors import UserError
from sgm.layers import DistriGroupNorm, PatchConv, SafeConv3d
from sgm.parallel import DePatchify, Patchify
from tests.helpers.models import assert_same, assert_same_gradients, gradients, noise, weighted_sum
from tests.helpers.paths import ROOT
from tests.helpers.ranks import launch


def run(module, x):
    x = x.clone().requires_grad_()
    y = module(x)
    weighted_sum(y).backward()
    return y.detach(), x.grad


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=60)
@given(
    size=triples(1, 7),
    kernel=triples(1, 3),
    stride=triples(1, 3),
    dilation=triples(1, 2),
    padding=triples(0, 2) | st.sampled_from(["same", "valid"]),
    mode=st.sampled_from(["zeros", "zeros", "replicate", "reflect", "circular"]),
    groups=st.sampled_from([1, 2]),
    batch=st.sampled_from([(), (2,)]),
    max_bytes=st.sampled_from([1, 2000, 6000]),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_safe_conv3d_equals_conv3d(size, kernel, stride, dilation, padding, mode, groups, batch, max_bytes):
    arguments = (
        2,
        4,
        kernel,
        1 if padding == "same" else stride,
        padding,
        dilation,
        groups,
        groups == 1,
        mode,
    )
    reference, safe = nn.Conv3d(*arguments).double(), SafeConv3d(*arguments).double()
    safe.load_state_dict(reference.state_dict())
    safe.max_bytes = max_bytes
    x = noise(*batch, 2, *size)
    try:
        expected = run(reference, x)
    except RuntimeError:
        assume(False)
    for ours, theirs in zip(run(safe, x), expected, strict=True):
        assert_same(ours, theirs)
    assert_same_gradients(gradients(safe), gradients(reference))
    with torch.no_grad():
        assert_same(safe(x), expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_safe_conv3d_counts_real_bytes_of_input_and_output(dtype, monkeypatch):
    calls, conv3d = [], torch.nn.functional.conv3d

    def recorded(x, *arguments):
        y = conv3d(x, *arguments)
        calls.append(x.nbytes + y.nbytes)
        return y

    monkeypatch.setattr(torch.nn.functional, "conv3d", recorded)
    safe = SafeConv3d(1, 16, 3, padding=1, dtype=dtype)
    safe.max_bytes = 20_000
    safe(torch.ones(1, 1, 8, 12, 12, dtype=dtype))
    assert len(calls) > 1
    assert max(calls) <= safe.max_bytes


def dark_top_bright_bottom():
    return noise(2, 4, 9, 5) * 0.01 + torch.linspace(-1, 1, 9)[:, None]


CASES = {
    "3x3": (lambda: nn.Conv2d(4, 3, 3, padding=1), noise(2, 4, 9, 5)),
    "strided": (lambda: nn.Conv2d(4, 3, 4, stride=2, padding=1), noise(1, 4, 11, 6)),
    "unpadded": (lambda: nn.Conv2d(4, 4, 5, groups=2), noise(1, 4, 6, 6)),
    "overpadded": (lambda: nn.Conv2d(4, 4, 1, padding=2), noise(1, 4, 3, 3)),
    "halo past the neighbour": (lambda: nn.Conv2d(4, 3, 3, padding="same", dilation=3), noise(1, 4, 5, 4)),
    "empty bands": (lambda: nn.Conv3d(4, 3, 3, padding=1), noise(1, 4, 3, 2, 4)),
    "reflect": (lambda: nn.Conv2d(4, 3, 5, padding=2, padding_mode="reflect"), noise(1, 4, 3, 4)),
    "circular": (lambda: nn.Conv3d(4, 3, 3, padding=1, padding_mode="circular"), noise(1, 4, 2, 7, 4)),
    "norm": (lambda: nn.GroupNorm(2, 4), dark_top_bright_bottom()),
    "norm, 5-D, empty bands": (lambda: nn.GroupNorm(2, 4), noise(2, 4, 3, 2, 5)),
    "norm, no affine": (lambda: nn.GroupNorm(4, 4, affine=False), noise(1, 4, 7, 2) + 1000),
}


def build(name):
    torch.manual_seed(0)
    module = CASES[name][0]().double()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def over_bands(module):
    wrapper = DistriGroupNorm if isinstance(module, nn.GroupNorm) else PatchConv
    return nn.Sequential(Patchify(), wrapper(module), DePatchify())


def run_cases():
    results = {"rows": Patchify()(torch.zeros(1, 1, 9, 1)).shape[2]}
    for name, (_, x) in CASES.items():
        module = build(name)
        results[name] = (*run(over_bands(module), x), gradients(module))
    results["band sizes"] = {
        PatchConv(nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode))(torch.zeros(1, 1, 4, 4)).shape[2]
        for mode in ("zeros", "replicate", "reflect", "circular")
    }
    results["far from zero"] = over_bands(nn.GroupNorm(2, 4))((noise(1, 4, 9, 8) + 1000).float()).detach()
    return results


@functools.cache
def on_ranks(world):
    return [run_cases()] if world == 1 else launch(run_cases, world)


@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_bands_equal_the_whole(name, world):
    module = build(name)
    expected = run(module, CASES[name][1])
    for results in on_ranks(world):
        for ours, theirs in zip(results[name], expected, strict=False):
            assert_same(ours, theirs, 1e-9 if "no affine" in name else 1e-10)
    for key, gradient in gradients(module).items():
        assert_same(sum(results[name][2][key] for results in on_ranks(world)), gradient)


def test_bands_are_balanced():
    assert [results["rows"] for results in on_ranks(4)] == [3, 2, 2, 2]


def test_bands_keep_their_rows_so_that_a_residual_can_be_added():
    assert [results["band sizes"] for results in on_ranks(4)] == [{4}] * 4


def test_a_module_that_does_more_than_its_class_is_refused():
    class Causal(nn.Conv3d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (0, 0, 0, 0, 2, 0)))

    for module in (Causal(1, 1, 3), nn.utils.spectral_norm(nn.Conv2d(1, 1, 3))):
        with pytest.raises(UserError, match="would skip"):
            PatchConv(module)
    module, x = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3).double()), noise(1, 4, 5, 5)
    assert_same(PatchConv(module)(x), module(x))


def test_a_mean_of_1000_keeps_its_precision_in_float32():
    expected = nn.GroupNorm(2, 4).double()((noise(1, 4, 9, 8) + 1000).float().double())
    assert_same(on_ranks(4)[0]["far from zero"], expected, 2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_type(dtype):
    x = noise(1, 4, 6, 6)
    for name in ("3x3", "norm"):
        module = build(name)
        y, gradient = run(over_bands(copy.deepcopy(module).to(dtype)), x.to(dtype))
        assert y.dtype == gradient.dtype == dtype
        assert_same(y, module(x), 4 * torch.finfo(dtype).eps)


def test_a_network_of_bands_can_be_compiled():
    conv, norm, x = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), noise(1, 4, 6, 6).float()
    bands = nn.Sequential(PatchConv(conv), nn.SiLU(), DistriGroupNorm(norm))
    compiled = torch.compile(lambda x: 2 * bands(x), backend="eager")
    with torch.no_grad():
        assert_same(compiled(x), 2 * norm(nn.functional.silu(conv(x))), 1e-5)


@pytest.mark.full
def test_the_example_runs():
    example = ROOT / "examples" / "own_network.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", example]
    output = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert "2 ranks equal one process" in output
