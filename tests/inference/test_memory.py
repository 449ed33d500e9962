"""Memory budgets against the tensors that are really alive, and the size of single kernel calls."""

import gc
import re
from pathlib import Path

import pytest
import torch

from sgm.errors import UserError
from sgm.kernels.norms import frame_moments
from sgm.layers import SafeConv3d
from sgm.volumes.volume import allocate
from tests.helpers.marks import full
from tests.helpers.memory import FULL_SIZE, Watch, full_size, least_budget
from tests.helpers.models import assert_same, model, noise, weighted_sum
from vae_modules import Plan


@pytest.mark.parametrize("name", ["wan22", "image", *full("cogvideox", "wan21")])
@torch.no_grad()
def test_the_least_budget_holds_and_changes_nothing(name):
    vae = model(name).float()
    x = noise(2, 3, 5 if name == "image" else 25, 64, 64).float()
    z = vae.encode(x, seeds=[0, 1])
    for run in (lambda: vae.encode(x, seeds=[0, 1]), lambda: vae.decode(z)):
        vae.plan = None
        expected = run()
        vae.plan = Plan(memory=least_budget(vae, run))
        with Watch() as watch:
            result = run()
        assert watch.peak <= vae.plan.memory
        assert_same(result, expected, 1e-5)


def test_a_budget_in_training_turns_to_checkpointing():
    vae, x = model("wan21").float(), noise(1, 3, 33, 32, 32).float()

    def step():
        vae.zero_grad()
        weighted_sum(vae(x, seeds=[0])[1]).backward()
        return vae.last_layer.grad

    with Watch() as free:
        expected = step()
    vae.plan = Plan(kernels="plain")  # keeps each norm's result, as PyTorch's own layers do
    with Watch() as plain:
        step()
    vae.plan = Plan(memory=least_budget(vae, step))
    with Watch() as bounded:
        assert_same(step(), expected, 1e-4)
    assert bounded.peak <= vae.plan.memory
    assert bounded.peak < plain.peak / 2
    assert bounded.peak < 0.75 * free.peak
    assert free.peak < 0.75 * plain.peak


@torch.no_grad()
def test_padding_never_copies_the_whole_video():
    vae, x = model("cogvideox").float(), torch.zeros(1, 3, 24, 15, 15)
    with Watch() as watch:
        vae.encode(x)
    assert watch.largest[torch.ops.aten.cat.default] < x.numel()


def test_the_budget_counts_the_graph_of_every_tile():
    vae, z = model("image").float(), noise(1, 4, 1, 13, 13).float()

    def least(rows):
        return least_budget(vae, lambda: vae.decode(z[..., :rows, :]), tiles=4 * vae.space_factor)

    vae.plan = Plan(tiles=4 * vae.space_factor, memory=least(13))
    with Watch() as watch:
        vae.decode(z)
    assert watch.peak <= vae.plan.memory
    assert least(13) > 1.5 * least(4)


def test_checkpointed_chunks_are_freed_without_a_backward_pass():
    vae = model("cogvideox", Plan(chunk_frames=8))
    vae.checkpoint_activations = True
    with Watch() as watch:
        vae.decode(noise(1, 4, 4, 1, 1))
    gc.collect()
    assert sum(watch.alive.values()) < 0.01 * watch.peak


@pytest.mark.full
@torch.no_grad()
def test_a_stream_takes_the_same_memory_at_any_length():
    vae, peaks = model("cogvideox").float(), []
    for chunks in (4, 12):
        with Watch() as watch:
            for _ in vae.reconstruct_stream(torch.zeros(1, 3, 8, 16, 16) for _ in range(chunks)):
                pass
        peaks.append(watch.peak)
    assert peaks[1] <= peaks[0]


def resident_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_tensor_leaves_no_hole_in_the_heap():
    torch.ones(30 * 2**18)  # once this is freed, glibc keeps smaller blocks in its heap
    with Watch() as watch:
        tensors = [
            allocate((1, 5, 4, 512, 512), torch.float32, torch.device("cpu")).zero_() for _ in range(8)
        ]
    size, before = tensors[0].nbytes, resident_bytes()
    assert watch.peak >= 8 * size
    assert tensors[0].is_contiguous(memory_format=torch.channels_last_3d)
    del tensors[::2]
    assert before - resident_bytes() > 3.5 * size


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_slices_of_a_norm_share_one_buffer(dtype):
    x = noise(1, 8, 4, 64, 64).to(dtype)
    with torch.profiler.profile(profile_memory=True) as recorded:
        mean, _ = frame_moments(x, 1, 2**17)
    assert sum(max(0, event.self_cpu_memory_usage) for event in recorded.events()) < x.nbytes / 2
    assert_same(mean[..., 0], x.float().mean((1, 3, 4)), 1e-4)


def test_a_large_result_can_be_changed_in_place_under_autograd():
    conv, x = SafeConv3d(1, 8, 1), torch.randn(1, 1, 3, 512, 512)
    conv.max_bytes = 2**22
    results = [
        torch.autograd.grad(run(x).relu_().mean(), conv.weight)[0]
        for run in (conv, lambda x: torch.conv3d(x.double(), conv.weight.double(), conv.bias.double()))
    ]
    assert_same(*results, 1e-4)


def test_running_out_of_memory_gives_the_error_of_pytorch():
    with pytest.raises(RuntimeError, match="allocate"):
        allocate((2**60,), torch.uint8, torch.device("cpu"))


@pytest.mark.parametrize(
    ("family", "height", "width"),
    [
        ("cogvideox", 1080, 1920),
        *(pytest.param(family, 2160, 3840, marks=pytest.mark.full) for family in FULL_SIZE),
    ],
)
@torch.no_grad()
def test_no_kernel_call_nears_the_limits_of_cuda(family, height, width):
    vae = full_size(family)
    x = torch.empty(1, 3, 1 if family == "image" else 9, height, width, device="meta")
    with Watch() as watch:
        assert vae.decode(vae.encode(x, unregularized=True)[0].chunk(2, dim=1)[0]).shape == x.shape
    sizes = watch.largest
    assert max(sizes.values()) < 2**30, sorted(sizes.items(), key=lambda item: item[1])[-3:]


def test_a_dry_run_needs_neither_weights_nor_ranks():
    vae = full_size("cogvideox")

    def peak(**plan):
        text = vae.describe_plan("decode", 161, 1080, 1920, plan=Plan(**plan))
        return Plan(memory=re.search(r"Estimated peak: (\S+)", text)[1]).memory_bytes

    assert peak(height=4) < 0.4 * peak()
    assert peak(tiles=True) < 0.3 * peak()
    with pytest.raises(UserError, match="does not fit in 6GiB"):
        peak(memory="6GiB", offload=False)


@pytest.mark.parametrize(
    ("size", "plan", "frames"),
    [
        ((256, 256), Plan(), 8),
        ((256, 256), Plan(height=2), 16),
        ((1080, 1920), Plan(height=2), 8),
        ((1080, 1920), Plan(time=2), 16),
    ],
)
def test_only_narrow_pieces_lengthen_the_default_chunk(size, plan, frames):
    text = full_size("cogvideox").describe_plan("decode", 161, *size, plan=plan)
    assert re.search(r"Chunks: +(\d+) frames", text)[1] == str(frames)


@torch.no_grad()
def test_the_least_budget_of_a_reconstruction_covers_both_networks():
    vae, x = model("wan21").float(), noise(1, 3, 9, 32, 32).float()
    least = least_budget(vae, lambda: vae(x))
    assert least > least_budget(vae, lambda: vae.encode(x))
    vae.plan = Plan(memory=least)
    with Watch() as watch:
        vae(x)
    assert watch.peak <= least


def test_no_chunk_length_needs_less_than_the_least_budget_and_tiles_are_advised_only_if_they_help():
    vae, z = full_size("wan"), torch.empty(1, 16, 21, 60, 104, device="meta")
    least = least_budget(vae, lambda: vae.decode(z), offload=False)
    assert least == min(
        least_budget(vae, lambda: vae.decode(z), chunk_frames=n, offload=False) for n in range(4, 44, 4)
    )
    vae.plan = Plan(memory=1, offload=False)
    with pytest.raises(UserError, match="needs no less"):
        vae.decode(z)
    vae = full_size("cogvideox")  # which has no stripes
    vae.plan = Plan(memory=1, offload=False)
    with pytest.raises(UserError, match=r"approximate, \S+ would do"), torch.no_grad():
        vae.decode(z)
