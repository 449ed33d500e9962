"""The CUDA path against the CPU's."""

import copy

import pytest
import torch

from sgm.errors import UserError
from sgm.inference.stripes import Stripes
from tests.helpers.models import (
    assert_same,
    assert_same_gradients,
    gradients,
    model,
    noise,
    restore,
    saved,
    scheduled,
    weighted_sum,
)
from tests.helpers.ranks import launch
from tests.helpers.reference import TINY, random_diffusers_model, relative_error
from vae_modules import Plan, load_vae

pytestmark = pytest.mark.gpu


def train(vae, x):
    x = x.to(vae.device).requires_grad_()
    reconstruction = vae.train()(x, seeds=[0])[1]
    weighted_sum(reconstruction).backward()
    return (
        reconstruction.detach().cpu(),
        x.grad.cpu(),
        {name: part.cpu() for name, part in gradients(vae).items()},
    )


def train_on_cuda(weights, plan):
    vae = restore(*weights, plan).cuda()
    vae.checkpoint_activations = True
    with torch.no_grad():
        sampled = vae.train()(noise(1, 3, 21, 32, 32), seeds=[0])[1].cpu()
    return sampled, *train(vae, noise(1, 3, 21, 32, 32))


@pytest.mark.parametrize(
    ("name", "plan"),
    [*((name, Plan(chunk_frames=8)) for name in TINY), ("cogvideox", Plan(time=2, height=2, chunk_frames=8))],
)
def test_cuda_equals_the_cpu(name, plan):
    expected = train(model(name), noise(1, 3, 21, 32, 32))
    weights = saved(name)
    ranks = (
        [train_on_cuda(weights, plan)]
        if plan.ranks == 1
        else launch(train_on_cuda, plan.ranks, weights, plan)
    )
    for sampled, reconstruction, x_gradient, _ in ranks:
        assert_same(sampled, expected[0])
        assert_same(reconstruction, expected[0])
        assert_same(x_gradient, expected[1])
    assert_same_gradients({key: sum(rank[3][key] for rank in ranks) for key in expected[2]}, expected[2])


@torch.no_grad()
def test_stripes_on_cuda_equal_whole_frames():
    vae, z = model("wan22").float().cuda(), noise(1, 4, 13, 24, 8).float().cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = vae.decode(z)
        with scheduled(stripes=Stripes(3, 4, 1)):
            assert_same(vae.decode(z), expected, 1e-5)


@pytest.mark.parametrize("class_name", ["AutoencoderKLCogVideoX", "AutoencoderKLWan"])
@torch.no_grad()
def test_full_size_matches_diffusers_and_repeats(class_name):
    reference, z = random_diffusers_model(class_name).cuda(), noise(1, 16, 5, 32, 48).float().cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = reference.decode(z).sample
        assert (load_vae(reference, device="cuda").decode(z) - expected).abs().max() < 1e-4
    for dtype in (torch.bfloat16, torch.float16):
        vae = load_vae(reference, dtype, "cuda")
        ours, theirs = vae.decode(z), copy.deepcopy(reference).to(dtype).decode(z.to(dtype)).sample
        assert relative_error(ours, expected) <= 1.2 * relative_error(theirs, expected)
        assert torch.equal(ours, vae.decode(z))


@torch.no_grad()
def test_1080p_is_right_past_two_billion_elements_and_within_its_budget():
    vae = load_vae(random_diffusers_model("AutoencoderKLWan"), torch.bfloat16, "cuda", Plan(chunk_frames=16))
    z = noise(1, 16, 5, 135, 240).float().cuda()
    if torch.cuda.mem_get_info()[0] < 50 * 2**30:
        pytest.skip("needs 50 GiB")
    at_once = vae.decode(z)  # 17 frames of 96 channels are 3.4e9 elements
    vae.plan = Plan(memory="18GiB")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    in_chunks = vae.decode(z)
    assert torch.cuda.max_memory_allocated() - before <= vae.plan.memory_bytes
    assert_same(at_once[:, :, -1], in_chunks[:, :, -1], 0.03)


@torch.no_grad()
def test_the_default_budget_is_the_free_memory():
    vae = model("cogvideox").cuda()
    with pytest.raises(UserError, match="least that would do"):
        vae.decode(torch.zeros(1, 4, 5, 1, 1, device="cuda").expand(-1, -1, -1, 4096, 4096))


@pytest.mark.parametrize("name", ["cogvideox", "wan21"])
@torch.no_grad()
def test_a_decode_never_waits_for_the_gpu(name):
    vae, z = model(name, Plan(memory="1GiB")).to("cuda", torch.bfloat16), noise(1, 4, 5, 4, 4).cuda()
    expected = vae.decode(z)  # the first use checks the kernels, which does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = vae.decode(z)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, expected)
