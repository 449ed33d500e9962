"""Whole tiny models on the Triton kernels, against the plain backend and diffusers."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sgm.kernels import convolve
from sgm.kernels.backend import Method, TorchBackend
from sgm.kernels.cost import cpu_rates
from sgm.kernels.triton import routes
from sgm.kernels.triton.backend import TritonBackend
from tests.helpers.devices import DEVICE, to_tf32
from tests.helpers.marks import full
from tests.helpers.models import (
    always_in_time,
    assert_same,
    assert_same_gradients,
    gradients,
    noise,
    random_model,
    restore,
    weighted_sum,
)
from tests.helpers.ranks import launch
from tests.helpers.reference import relative_error, shallow_diffusers_model
from vae_modules import Plan, load_vae

pytestmark = pytest.mark.triton

# The interpreter takes its time for each launch, so these have as few layers as show every kind.
_WAN = {"base_dim": 3, "z_dim": 2, "dim_mult": [2, 2], "num_res_blocks": 1, "temporal_downsample": [True]}
_CAUSAL = {"block_out_channels": [6, 6], "layers_per_block": 1, "norm_groups": 2, "temporal_compression": 2}
TWO_LEVELS = {
    "cogvideox": (
        "cp_enc_dec.ContextParallel{}3D",
        {"ch": 6, "ch_mult": [1, 2], "num_res_blocks": 1, "norm_groups": 2, "temporal_compress_times": 2},
    ),
    "wan21": ("wan.Wan{}", _WAN),
    "wan22": ("wan.Wan{}", {**_WAN, "is_residual": True, "patch_size": 2}),
    "image": ("image_vae.Image{}", {"block_out_channels": [6, 6], "layers_per_block": 1, "norm_groups": 2}),
    "hunyuan1": ("hunyuan1.Hunyuan1{}", _CAUSAL),
    "seedvr2": ("seedvr.SeedVR{}", _CAUSAL),
    "hunyuan": (
        "hunyuan.Hunyuan{}",
        {
            "block_out_channels": [4, 8],
            "layers_per_block": 1,
            "latent_channels": 2,
            "temporal_compression": 2,
        },
    ),
}


@functools.cache
def saved(family):
    if family == "ltx":
        shared = {
            "widths": [4, 8],
            "depths": [1, 1],
            "steps": ["spatiotemporal"],
            "latent_channels": 2,
            "patch_size": 1,
        }
        own = {"upsample_factor": [2], "upsample_residual": [True], "inject_noise": [False] * 2}
        vae = random_model("vae_modules.ltx.LTX{}", shared, timestep_conditioning=True, **own)
    else:
        target, params = TWO_LEVELS[family]
        vae = random_model(f"vae_modules.{target}", params)
    return vae.architecture, vae.state_dict()


def train(vae, shape):
    x = noise(1, 3, *shape).to(vae.device, vae.dtype).requires_grad_()
    z, reconstruction, _ = vae.train()(x, seeds=[0])
    weighted_sum(z, reconstruction).backward()
    results = [tensor.detach().cpu() for tensor in (z, reconstruction, x.grad)]
    return results, {name: share.cpu() for name, share in gradients(vae).items()}


def train_on_triton(cases):
    TritonBackend.method = always_in_time
    convolve._OVERLAP_BYTES = 2**13  # so that the larger layers compute their interior first
    return [train(restore(*weights, plan).to(DEVICE), shape) for weights, shape, plan in cases]


# By the number of ranks: the family, the video's size, and the plan's fields.
CASES = {
    2: [
        ("cogvideox", (5, 4, 4), {"time": 2}),
        ("wan21", (5, 6, 2), {"height": 2, "chunk_frames": 2}),
        ("wan22", (3, 4, 4), {"width": 2}),  # one rank has nothing
        ("image", (1, 6, 4), {"height": 2}),
        ("ltx", (5, 4, 4), {"time": 2}),
    ],
    4: [
        ("cogvideox", (13, 10, 6), {"height": 2, "width": 2, "chunk_frames": 8}),
        ("wan22", (9, 12, 4), {"time": 2, "height": 2, "chunk_frames": 4}),
        ("hunyuan", (7, 6, 4), {"time": 2, "height": 2, "chunk_frames": 4}),
        ("hunyuan1", (5, 6, 4), {"time": 2, "height": 2}),
        ("ltx", (7, 6, 4), {"height": 2, "width": 2, "chunk_frames": 4}),
    ],
}


@functools.cache
def on_ranks(world):
    cases = [(saved(family), shape, Plan(kernels="triton", **plan)) for family, shape, plan in CASES[world]]
    return launch(train_on_triton, world, cases, timeout=900)


@pytest.mark.parametrize(
    ("world", "index"),
    [
        pytest.param(world, index, id=f"{world}ranks-{case[0]}", marks=[pytest.mark.full] * (world > 2))
        for world in CASES
        for index, case in enumerate(CASES[world])
    ],
)
def test_a_model_split_over_ranks_equals_the_plain_backend(world, index):
    family, shape, _ = CASES[world][index]
    expected, expected_gradients = train(restore(*saved(family), Plan(kernels="plain")), shape)
    ranks = [results[index] for results in on_ranks(world)]
    for results, _ in ranks:
        for ours, theirs in zip(results, expected, strict=True):
            assert_same(ours, theirs)
    summed = {name: sum(shares[name] for _, shares in ranks) for name in expected_gradients}
    assert_same_gradients(summed, expected_gradients)


@torch.no_grad()
def sample(vae, shape):
    return vae(noise(1, 3, *shape).to(vae.device, vae.dtype), seeds=[0])[1].cpu()


def sample_on_triton(weights, shape, plan):
    TritonBackend.method = always_in_time
    return sample(restore(*weights, plan).to(DEVICE), shape)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "shape", "plan"),
    [
        ("cogvideox", (11, 4, 6), {"time": 2, "chunk_frames": 8}),
        ("cogvideox", (3, 6, 10), {"width": 2}),
        ("wan22", (5, 12, 4), {"height": 2, "chunk_frames": 2}),
        ("wan22", (3, 4, 4), {"time": 2}),
        ("hunyuan", (3, 6, 4), {"height": 2}),
        ("hunyuan1", (5, 6, 4), {"time": 2}),
        ("seedvr2", (5, 6, 4), {"height": 2, "chunk_frames": 2}),
    ],
)
def test_the_fusions_of_sampling_hold_over_ranks(family, shape, plan):
    expected = sample(restore(*saved(family), Plan(kernels="plain")), shape)
    for ours in launch(
        sample_on_triton, 2, saved(family), shape, Plan(kernels="triton", **plan), timeout=900
    ):
        assert_same(ours, expected)


def decode_and_gradient(decode, z, parameter):
    z = z.clone().requires_grad_()
    video = decode(z)
    return [
        each.detach().cpu() for each in (video, *torch.autograd.grad(weighted_sum(video), (z, parameter)))
    ]


def errors_beside_diffusers(family, dtype, plan, device):
    """Of a decode, the latent's gradient and a weight's: ours over diffusers' own, both against float32."""
    reference, z = shallow_diffusers_model(family, 16), noise(1, 4, 3, 6, 6).bfloat16().float()
    peer = copy.deepcopy(reference).to(device, dtype)
    vae = load_vae(reference, dtype, device, plan)

    def of_diffusers(model, z):
        weight = next(model.decoder.conv_in.parameters())
        return decode_and_gradient(lambda z: model.decode(z).sample, z, weight)

    ours = decode_and_gradient(vae.decode, z.to(device, dtype), next(vae.decoder.conv_in.parameters()))
    triples = zip(ours, of_diffusers(peer, z.to(device, dtype)), of_diffusers(reference, z), strict=True)
    return [relative_error(a, exact) / relative_error(b, exact) for a, b, exact in triples]


def in_tiles(dtype, frames, space=None):
    """A `Backend.method` for these narrow layers. As in the rule, small slices rule out tiles in space."""

    def method(backend, weight, given, batch, outputs, slice_bytes):
        if weight.shape[2] != 3:
            return backend.strided_method(weight, given)
        return Method(dtype, frames, space=space if slice_bytes and weight.shape[3] == 3 else None)

    return method


@pytest.mark.parametrize(
    ("family", "dtype", "frames", "space"),
    [
        ("cogvideox", torch.bfloat16, 4, None),
        pytest.param("cogvideox", torch.bfloat16, 2, 4, marks=pytest.mark.full),
        pytest.param("wan21", torch.bfloat16, 4, 4, marks=pytest.mark.full),
        pytest.param("cogvideox", torch.float16, 2, None, marks=pytest.mark.full),
        pytest.param("wan21", torch.float16, 2, None, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_sixteen_bits_are_as_near_float32_as_diffusers_is(family, dtype, frames, space, monkeypatch):
    monkeypatch.setattr(
        TritonBackend, "method", in_tiles(torch.float16, frames, space)
    )  # as at the real widths
    assert max(errors_beside_diffusers(family, dtype, Plan(kernels="triton"), DEVICE)) <= 1.2


class EmulatedTF32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.convolution.default:
            args = (to_tf32(args[0]), to_tf32(args[1]), *args[2:])
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", full("cogvideox", "wan21"))
@torch.no_grad()
def test_float32_in_scaled_float16_errs_at_most_twice_as_much_as_tf32(family, monkeypatch):
    monkeypatch.setattr(routes, "uses_tf32", lambda device: True)
    monkeypatch.setattr(TritonBackend, "method", in_tiles(torch.float16, 2))
    reference, z = shallow_diffusers_model(family, 16), noise(1, 4, 3, 6, 6).float()
    exact = reference.decode(z).sample
    with EmulatedTF32():
        theirs = relative_error(reference.decode(z).sample, exact)
    ours = relative_error(
        load_vae(reference, device=DEVICE, plan=Plan(kernels="triton")).decode(z).cpu(), exact
    )
    assert theirs / 4 < ours <= 2 * theirs  # the first shows that float16 was used


@pytest.mark.parametrize("family", ["cogvideox", "wan21"])
def test_winograd_in_bfloat16_on_a_cpu_is_nearly_as_near(family, monkeypatch, without_cpu_kernels):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    monkeypatch.setattr("sgm.kernels.cost.cpu_rates", cpu_rates.__wrapped__)
    monkeypatch.setattr(TorchBackend, "method", in_tiles(torch.bfloat16, 4))
    assert max(errors_beside_diffusers(family, torch.bfloat16, Plan(), "cpu")) <= 1.5


@torch.no_grad()
def test_a_stream_in_float32_equals_diffusers():
    reference, z = shallow_diffusers_model("wan21", 6), noise(1, 4, 3, 3, 2).float()
    vae = load_vae(reference, device=DEVICE, plan=Plan(kernels="triton", chunk_frames=4))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        video = torch.cat(list(vae.decode_stream(z.split(1, dim=2))), dim=2)
    assert (video.cpu() - reference.decode(z).sample).abs().max() < 1e-4
