import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sgm.errors import UserError
from sgm.inference import ALONE, ParallelHelper, TileProcessor
from sgm.parallel import Plan
from sgm.parallel.groups import initialize_context_parallel
from tests.helpers.ranks import launch
from vae_modules.autoencoder import VideoAutoencoder


def pointwise_codec(time, space, sr_ratio=1, lone_first=False):
    """Each latent depends on its own block of the video alone, so tiles cannot change the answer."""

    def encode(x):
        if lone_first:
            x = torch.cat([x[:, :, :1]] * (time - 1) + [x], 2)
        return x.unfold(2, time, time).unfold(3, space, space).unfold(4, space, space).mean((5, 6, 7))

    def decode(z):
        for dim, factor in ((2, time), (3, space * sr_ratio), (4, space * sr_ratio)):
            z = z.repeat_interleave(factor, dim)
        return z[:, :, time - 1 :] if lone_first else z

    return encode, decode


def noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.data())
def test_a_pointwise_codec_gives_the_untiled_values(data):
    time, space, sr_ratio = (data.draw(st.integers(1, most)) for most in (4, 3, 2))
    lone_first = data.draw(st.booleans())
    overlaps = [data.draw(st.floats(0, 0.95)) for _ in range(2)]
    tile = [data.draw(st.integers(factor, 5 * factor)) for factor in (space, space, time)]
    frames = data.draw(st.integers(1 if lone_first else time, 7 * time))
    height, width = (data.draw(st.integers(space, 8 * space)) for _ in range(2))

    encode, decode = pointwise_codec(time, space, sr_ratio, lone_first)
    tiler = TileProcessor(encode, decode, *tile, space, time, *overlaps, sr_ratio, lone_first)
    x = noise(2, 1, frames, height, width)
    z = encode(x)
    torch.testing.assert_close(tiler.tiled_encode(x), z, rtol=0, atol=1e-13)
    torch.testing.assert_close(tiler.tiled_decode(z), decode(z), rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_49_frames_and_240_pixel_tiles(dtype):
    encode, decode = pointwise_codec(4, 8, lone_first=True)
    tiler = TileProcessor(encode, decode, 240, 240, 16, 8, 4, first_frame_as_image=True)
    z = noise(1, 1, 13, 60, 90).to(dtype)
    video = tiler.tiled_decode(z)
    assert (video.shape[2:], video.dtype) == ((49, 480, 720), dtype)
    assert torch.equal(video, decode(z))


def test_a_codec_that_rounds_sizes_up():
    def encode(x):
        return x[..., ::4, ::4]

    x = noise(1, 1, 1, 37, 50)
    torch.testing.assert_close(TileProcessor(encode, None, 16, 16, 1, 4).tiled_encode(x), encode(x))


@pytest.mark.parametrize(("method", "width", "scale"), [("tiled_encode", 24, 1), ("tiled_decode", 12, 2)])
def test_the_fade_spans_the_whole_overlap(method, width, scale):
    numbers = itertools.count()

    def numbered(_):
        return torch.full((1, 1, 1, scale, 8 * scale), float(next(numbers)))

    tiler = TileProcessor(numbered, numbered, 2, 16, 1, 2, spatial_tile_overlap_factor=0.5)
    row = getattr(tiler, method)(torch.zeros(1, 1, 1, 2 // scale, width))[0, 0, 0, 0]
    overlap = 4 * scale
    assert row.tolist() == [0] * overlap + [n / overlap for n in range(overlap)] + [1] * overlap


def test_a_tiled_plan_samples_once_so_overlaps_keep_their_variance():
    params = {"ch": 4, "ch_mult": [1, 1, 1], "num_res_blocks": 1, "z_channels": 4, "norm_groups": 2}
    encoder, decoder = (
        {"target": f"vae_modules.cp_enc_dec.ContextParallel{half}3D", "params": params}
        for half in ("Encoder", "Decoder")
    )
    torch.manual_seed(0)
    vae = VideoAutoencoder(encoder, decoder).double().eval().requires_grad_(False)
    x = noise(1, 3, 1, 56, 56)

    def moments_and_noise():
        moments, _ = vae.encode(x, unregularized=True)
        mean, log_variance = moments.chunk(2, 1)
        return moments, (vae.encode(x, seeds=[1]) - mean) / (log_variance / 2).exp()

    whole_moments, whole_noise = moments_and_noise()
    vae.plan = Plan(tiles=32)
    tiled_moments, tiled_noise = moments_and_noise()
    assert not torch.allclose(tiled_moments, whole_moments)
    torch.testing.assert_close(tiled_noise, whole_noise, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("method", "dim"), [("blend_t", 2), ("blend_v", 3), ("blend_h", 4)])
@pytest.mark.parametrize("extent", [0, 3, 9])
def test_blends_match_a_loop(method, dim, extent):
    a, b = noise(2, 1, 5, 5, 5), noise(2, 1, 5, 5, 5, seed=1)
    expected, used = b.clone(), min(extent, 5)
    for n in range(used):
        expected.select(dim, n).mul_(n / used).add_(a.select(dim, 5 - used + n) * (1 - n / used))
    torch.testing.assert_close(getattr(TileProcessor(None, None), method)(a, b, extent), expected)


def test_indices_are_row_major():
    for flat, index in enumerate(np.ndindex(2, 3, 4)):
        assert ParallelHelper.index_dot(index, [2, 3, 4]) == flat
        assert ParallelHelper.index_undot(flat, [2, 3, 4]) == list(index)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(UserError, match="height of 4 is less than one latent"):
        TileProcessor(None, None, tile_sample_min_height=4)
    with pytest.raises(UserError, match="overlap of 1"):
        TileProcessor(None, None, spatial_tile_overlap_factor=1)
    with pytest.raises(UserError, match=r"\[B, C, T, H, W\]"):
        TileProcessor(None, None).tiled_encode(torch.zeros(3, 8, 8))
    with pytest.raises(UserError, match="downsample factors"):
        TileProcessor(*pointwise_codec(1, 4), 16, 16).tiled_encode(torch.zeros(1, 1, 1, 40, 40))


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.down = nn.Conv3d(1, 2, 3, stride=(1, 2, 2), padding=1, dtype=torch.float64)
        self.up = nn.Conv3d(2, 1, 3, padding=1, dtype=torch.float64)

    def decode(self, z):
        return self.up(F.interpolate(z.tanh(), scale_factor=(1, 2, 2))).to(
            memory_format=torch.channels_last_3d
        )

    def forward(self, x, group=None):
        tiler = TileProcessor(self.down, self.decode, 8, 8, 2, 2, 1, 0.25, 0.5, parallel_group=group)
        return tiler.tiled_decode(tiler.tiled_encode(x))


def test_gradients_match_finite_differences():
    assert torch.autograd.gradcheck(Codec(), noise(1, 1, 3, 10, 12).requires_grad_(), fast_mode=True)


TILE_SIZES = [1, 9, 2, 7, 4, 5, 8]
SHAPES = {"many tiles": (3, 14, 18), "two tiles": (1, 8, 12), "one tile": (1, 4, 4)}


def round_trips(group=None, seed=0):
    results = {}
    for name, shape in SHAPES.items():
        codec, x = Codec(), noise(2, 1, *shape, seed=seed).requires_grad_()
        y = codec(x, group)
        y.square().sum().backward()
        with torch.no_grad():
            assert torch.equal(codec(x, group), y)
        results[name] = y.detach(), x.grad, torch.cat([p.grad.flatten() for p in codec.parameters()])
    return results


def on_four_ranks():
    rank = dist.get_rank()
    three = dist.new_group([1, 2, 3])
    results = {"world": round_trips(), "alone": round_trips(ALONE, seed=rank)}
    results["three"] = round_trips(three) if rank else None

    mine, order = ParallelHelper.split_tile_list(dict(enumerate(TILE_SIZES)))
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        frames = ParallelHelper.gather_frames([torch.full((n + 1, 2), float(n)).T for n in mine], order)
    results["helper"] = mine, order, frames, sum(call.args[0].numel() for call in broadcast.call_args_list)

    initialize_context_parallel(2)
    results["context"] = round_trips(seed=rank // 2)
    return results


@pytest.fixture(scope="module")
def ranks():
    return launch(on_four_ranks, 4)


@pytest.mark.parametrize(
    ("case", "members", "seed"),
    [
        ("world", [0, 1, 2, 3], 0),
        ("three", [1, 2, 3], 0),
        ("context", [0, 1], 0),
        ("context", [2, 3], 1),
        ("alone", [3], 3),
    ],
)
def test_ranks_give_one_process_outputs_and_gradients(ranks, case, members, seed):
    for name, expected in round_trips(seed=seed).items():
        outputs, input_gradients, shares = zip(*(ranks[rank][case][name] for rank in members), strict=True)
        for found in zip(outputs, input_gradients, itertools.repeat(sum(shares))):
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-10)


def test_tiles_are_balanced_and_sent_once(ranks):
    shares = [rank["helper"][0] for rank in ranks]
    assert [sum(TILE_SIZES[n] for n in share) for share in shares] == [9] * 4
    expected = [torch.full((2, n + 1), float(n)) for n in range(len(TILE_SIZES))]
    for _, order, frames, sent in (rank["helper"] for rank in ranks):
        assert order == list(itertools.chain(*shares))
        torch.testing.assert_close(frames, expected)
        assert sent == sum(frame.numel() for frame in expected)


@pytest.mark.gpu
def test_cuda_gives_the_cpus_result():
    x = noise(1, 1, 3, 14, 18)
    torch.testing.assert_close(Codec().cuda()(x.cuda()).cpu(), Codec()(x), rtol=0, atol=1e-10)
