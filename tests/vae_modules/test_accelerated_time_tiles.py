"""An accelerated HunyuanVideo 1 blends tiles in time as diffusers does, by its settings at each call."""

import pytest
import torch

from sgm.errors import UserError
from sgm.inference.schedule import OverBudgetError
from sgm.testing import LiveBytes
from tests.helpers.accelerated import check_case, decoded, encoded
from tests.helpers.marks import full
from tests.helpers.models import SPILL_ALL, assert_same, noise, scheduled
from tests.helpers.ranks import launch
from tests.helpers.reference import relative_error, tiny_diffusers_model
from vae_modules import Plan, accelerate, load_vae


@pytest.fixture
def pair():
    reference = tiny_diffusers_model("hunyuan1").double()
    return accelerate(reference), reference


def assert_as_diffusers(pair, frames, latents):
    inputs = [(encoded, noise(1, 3, count, 8, 16)) for count in frames]
    for run, x in inputs + [(decoded, noise(1, 4, count, 1, 2)) for count in latents]:
        assert_same(*(run(vae, x) for vae in pair))


@pytest.mark.parametrize(
    "lengths",
    [((3, 16, 18, 26), (4, 5, 7)), pytest.param((range(1, 43), range(1, 13)), marks=pytest.mark.full)],
)
@torch.no_grad()
def test_any_length(pair, lengths):
    assert_as_diffusers(pair, *lengths)


@pytest.mark.parametrize("tiling", [(12, 4), *full((10, 6), (8, 8), (4, 12), (2, 4))], ids=str)
@torch.no_grad()
def test_other_tiles(pair, tiling):
    for vae in pair:
        vae.tile_sample_min_num_frames, vae.tile_sample_stride_num_frames = tiling
    assert_as_diffusers(pair, (18,), (6,))


@torch.no_grad()
def test_without_the_flags_the_result_is_that_of_load_vae(pair):
    whole, x, z = load_vae(pair[1], torch.float64), noise(1, 3, 21, 8, 16), noise(1, 4, 6, 1, 2)
    assert relative_error(decoded(pair[0], z), whole.decode(z)) > 0.01
    for vae in pair:
        vae.use_framewise_encoding = vae.use_framewise_decoding = False
        assert_same(encoded(vae, x), whole.encode(x, unregularized=True)[0])
        assert_same(decoded(vae, z), whole.decode(z))


def test_a_stride_below_one_latent_is_refused(pair):
    pair[0].tile_sample_stride_num_frames = 3
    with pytest.raises(UserError, match="tile_sample_stride_num_frames is 3"):
        decoded(pair[0], noise(1, 4, 6, 1, 2))


CASES = [("hunyuan1", encoded, (3, 20, 13, 22)), ("hunyuan1", decoded, (4, 6, 2, 1))]


@pytest.mark.parametrize("case", CASES, ids=["encode", "decode"])
def test_gradients(case):
    check_case(*case, [Plan()])


def check_on_ranks():
    for case in CASES:
        check_case(*case, [Plan(time=3), Plan(height=3), Plan(width=3)])


@pytest.mark.full
def test_on_ranks_with_gradients():
    launch(check_on_ranks, 3)


@torch.no_grad()
def test_spilling_keeps_the_spare_frames(pair, tmp_path):
    spilling = accelerate(pair[1], Plan(offload=str(tmp_path)))
    with scheduled(**SPILL_ALL):
        assert_as_diffusers((spilling, pair[1]), (20,), (6,))


@torch.no_grad()
def test_tiles_in_space_keep_the_spare_frames(pair):
    x = noise(1, 3, 8, 13, 30)
    expected = encoded(pair[1], x)
    assert_same(encoded(accelerate(pair[1], Plan(tiles=32)), x), expected)  # one tile
    assert encoded(accelerate(pair[1], Plan(tiles=16)), x).shape == expected.shape


@pytest.mark.full
@torch.no_grad()
def test_compiled_tiles_are_one_graph(pair):
    torch.compiler.reset()
    vae, reference = pair
    encode, decode = (torch.compile(f, backend="aot_eager", fullgraph=True) for f in (vae.encode, vae.decode))
    for frames, is_tiled in ((20, True), (27, True), (27, False)):
        for each in pair:
            each.use_framewise_encoding = each.use_framewise_decoding = is_tiled
        x = noise(1, 3, frames, 13, 16)
        z = reference.encode(x).latent_dist.mean
        assert_same(encode(x).latent_dist.mean, z)
        assert_same(decode(z).sample, decoded(reference, z))


def decode_on_meta(latents, memory):
    vae = accelerate(tiny_diffusers_model("hunyuan1").to("meta"), Plan(memory=memory, offload=False))
    return vae.decode(torch.empty(1, 4, latents, 8, 8, device="meta")).sample


def least_budget(latents):
    with pytest.raises(OverBudgetError) as refusal:
        decode_on_meta(latents, memory=1)
    return refusal.value.least


def test_the_budget_covers_the_graphs_of_all_tiles():
    least = least_budget(97)
    with LiveBytes() as live:
        decode_on_meta(97, least)
    assert live.peak <= least


@torch.no_grad()
def test_the_budget_covers_the_whole_result():
    added = 4 * (97 - 7) * 3 * 64 * 64 * torch.float32.itemsize
    assert least_budget(97) - least_budget(7) >= 2 * added  # as tiles, and joined
