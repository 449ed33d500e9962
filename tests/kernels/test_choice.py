"""Which backend and which algorithm run, and what a call lays out and keeps."""

import gc
import logging
import re
import sys
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sgm.errors import UserError
from sgm.kernels import Backend, choice, choose_backend, cost
from sgm.kernels.backend import Method, TorchBackend
from sgm.kernels.check import compare_with_plain
from sgm.kernels.triton import operators
from sgm.kernels.triton.backend import TritonBackend
from sgm.layers import Conv, GroupNorm, ResidualBlock, RMSNorm
from sgm.parallel import Grid, Region
from tests.helpers.devices import DEVICE
from tests.helpers.models import assert_same, model, noise
from vae_modules import Plan

CPU, CUDA, META = map(torch.device, ("cpu", "cuda:0", "meta"))


@pytest.fixture(autouse=True)
def _first_use():
    yield
    choice.why_no_triton.cache_clear()
    choice._warn_once.cache_clear()


def test_auto_takes_triton_on_gpus_only(monkeypatch, without_cpu_kernels):
    monkeypatch.setattr(choice, "compare_with_plain", lambda *_: None)
    chosen = {
        (device.type, dtype): type(choose_backend("auto", device, dtype))
        for device in (CPU, CUDA, META)
        for dtype in (torch.bfloat16, torch.float64)
    }
    on_triton = {key for key, backend in chosen.items() if backend is TritonBackend}
    assert on_triton == {("cuda", torch.bfloat16), ("meta", torch.bfloat16)}
    assert set(chosen.values()) == {TritonBackend, TorchBackend}


def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "sgm.kernels.triton.programs", None)


def with_an_old_triton(monkeypatch):
    monkeypatch.delattr("triton.knobs")
    monkeypatch.delitem(sys.modules, "sgm.kernels.triton.programs", raising=False)


def with_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(operators, "merge_moments", lambda mean, **_: mean.fill_(5))
    monkeypatch.setattr(
        choice, "compare_with_plain", lambda backend, _, dtype: compare_with_plain(backend, DEVICE, dtype)
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (without_triton, "Triton cannot be imported"),
        (with_an_old_triton, "does not suit.*knobs"),
        (with_a_wrong_kernel, "moments is off by"),
    ],
)
def test_auto_falls_back_and_says_so_once_while_triton_insists(damage, cause, monkeypatch, caplog):
    damage(monkeypatch)
    with caplog.at_level(logging.WARNING):
        assert {type(choose_backend("auto", CUDA, torch.float32)) for _ in range(2)} == {TorchBackend}
    (message,) = caplog.messages
    assert re.search(cause, message)
    with pytest.raises(UserError, match=cause):
        choose_backend("triton", CUDA, torch.float32)


def test_triton_on_the_cpu_asks_for_the_interpreter(monkeypatch):
    monkeypatch.setattr("sgm.kernels.triton.programs.INTERPRETED", False)
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        model("image", Plan(kernels="triton")).decode(noise(1, 4, 1, 1, 1))


@pytest.mark.triton
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernels_pass_their_first_check_and_draw_none_of_the_users_noise(dtype):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE.type):
        compare_with_plain(TritonBackend(), DEVICE, dtype)
    assert torch.equal(state, torch.get_rng_state())


def method_for(channels, outputs, dtype=torch.bfloat16, taps=(3, 3, 3), slice_bytes=2**29):
    weight = torch.empty(channels, channels, *taps, device=META)
    return TritonBackend().method(weight, dtype, 1, outputs, slice_bytes)


@pytest.mark.parametrize(
    ("channels", "outputs", "time", "space"),
    [
        # WinoVAE's published routes for Wan 2.2.
        (1024, (2, 44, 80), 2, 4),
        (512, (8, 176, 320), 4, 4),
        (256, (8, 352, 640), 4, None),
        (128, (8, 480, 480), 4, None),
        (3, (8, 480, 480), None, None),  # its bytes cost more than its arithmetic
        (128, (1, 480, 480), None, None),
        (128, (8, 8, 8), None, None),  # six launches cost more than they save
    ],
)
def test_a_gpu_takes_winograd_only_where_it_clearly_wins(channels, outputs, time, space):
    expected = Method(torch.bfloat16) if time is None else Method(torch.float16, time, space=space)
    assert method_for(channels, outputs) == expected


@pytest.mark.parametrize(("channels", "time", "least", "most"), [(1024, 2, 1.8, 2.4), (512, 4, 1.3, 1.7)])
def test_on_large_frames_the_rule_expects_winovaes_gains_of_tiles_in_space(channels, time, least, most):
    outputs = (time, 512, 512)
    without, tiled = (
        cost.seconds(cost.Route(time, space), (channels, channels, 3, 3, 3), 1, outputs, cost.GPU)
        for space in (None, 4)
    )
    assert least <= without / tiled <= most


def test_tiles_in_space_are_given_up_with_small_slices_float16_sums_and_for_gradients():
    weight, outputs = torch.empty(1024, 1024, 3, 3, 3, device=META), (4, 88, 160)
    in_time = Method(torch.float16, 4)
    assert method_for(1024, outputs).space == 4
    assert method_for(1024, outputs, slice_bytes=2**26) == in_time
    assert TritonBackend().adjoint_method(weight, torch.bfloat16, 1, outputs, 2**29) == in_time
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert method_for(1024, outputs) == in_time
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


def test_types_of_ten_bits_take_only_the_shortest_tiles_and_exact_float32_none():
    outputs = (8, 176, 320)
    assert method_for(512, outputs, torch.float16) == Method(torch.float16, 2)
    assert method_for(512, outputs, torch.float16, taps=(1, 3, 3)) == Method(torch.float16)
    assert method_for(512, outputs, torch.float32) == Method(torch.float16, 2)
    assert method_for(512, outputs, torch.float32, taps=(1, 3, 3)) == Method(torch.float16, scaled=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for taps in ((3, 3, 3), (1, 3, 3), (1, 1, 1)):
            assert method_for(512, outputs, torch.float32, taps) == Method(torch.float32)


def test_float32_stays_exact_where_the_environment_turns_tf32_off(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    for taps in ((3, 3, 3), (1, 3, 3)):
        assert method_for(512, (8, 176, 320), torch.float32, taps) == Method(torch.float32)


class WeightReads(TorchDispatchMode):
    """Counts the operators that compute on a convolution's or an RMS norm's weight."""

    def __init__(self, vae):
        super().__init__()
        # A weight with one tap needs no layout, so each chunk multiplies by the parameter itself.
        weights = (
            each for name, each in vae.named_parameters() if "gamma" in name or each.shape[2:].numel() > 1
        )
        self.storages, self.count = {weight.untyped_storage()._cdata for weight in weights}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            tensors = (x for x in args if isinstance(x, torch.Tensor))
            self.count += any(x.untyped_storage()._cdata in self.storages for x in tensors)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", [CPU, META], ids=str)
@pytest.mark.parametrize("name", ["cogvideox", "wan21"])
@torch.no_grad()
def test_weights_are_laid_out_once_however_many_chunks_and_micro_batches_follow(
    name, device, without_cpu_kernels
):
    vae, counts = model(name, Plan(chunk_frames=8, micro_batch=1)).to(device, torch.bfloat16), []
    for clips, latents in ((1, 5), (2, 7)):
        with WeightReads(vae) as reads:
            vae.decode(noise(clips, 4, latents, 1, 1).to(device))
        counts.append(reads.count)
    assert counts[0] == counts[1] > 0


@torch.no_grad()
def test_layouts_go_with_their_call_or_stream(monkeypatch):
    alive, lay_out = weakref.WeakSet(), Backend.lay_out

    def watched(*args):
        alive.add(algorithm := lay_out(*args))
        return algorithm

    monkeypatch.setattr(Backend, "lay_out", watched)
    vae, z = model("wan21"), noise(1, 4, 7, 1, 1)
    gc.disable()  # a cycle would hold GPU memory until the collector comes by
    try:
        vae.decode(z)
        assert not alive
        with torch.enable_grad():
            vae.plan = Plan(chunk_frames=8)
            video = vae.decode(z)
            video.sum().backward()
        assert not alive
        stream = vae.decode_stream([z])
        next(stream)
        assert alive
        del stream
        assert not alive
    finally:
        gc.enable()


@torch.no_grad()
def test_a_stream_follows_weights_that_change_between_its_chunks():
    vae, z = model("wan21").train(), noise(1, 4, 5, 1, 1)
    stream = vae.decode_stream([z])
    done = next(stream).shape[2]
    vae.last_layer.mul_(2)  # the last layer's history is its input, which this leaves as it was
    assert_same(next(stream), vae.decode(z)[:, :, done:])


@pytest.mark.triton
def test_the_first_check_may_fall_inside_activation_checkpointing():
    pending = [lambda: compare_with_plain(TritonBackend(), DEVICE, torch.float32)]

    def layer(x):
        while pending:
            pending.pop()()
        return x.sin()

    x = noise(3).requires_grad_()
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert_same(x.grad, x.cos())


@pytest.mark.parametrize("backend", [TorchBackend, pytest.param(TritonBackend, marks=pytest.mark.triton)])
def test_a_batch_may_be_empty(backend):
    x = torch.zeros(0, 4, 3, 5, 5, device=DEVICE, requires_grad=True)
    block = ResidualBlock(GroupNorm(2, 4), Conv(4, 4, 3), RMSNorm(4), Conv(4, 4, (3, 3)), None).to(DEVICE)
    block(x, Region.of_shards(x, Grid()).with_execution(backend=backend())).sum().backward()
    assert x.grad.shape == x.shape
    assert not any(parameter.grad.any() for parameter in block.parameters())
