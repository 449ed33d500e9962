"""Streams, the carried history, and tiles."""

import itertools

import pytest
import torch

from sgm.errors import UserError
from tests.helpers.models import assert_same, model, noise, restore, saved, weighted_sum
from tests.helpers.ranks import launch
from vae_modules import Plan


def joined(chunks):
    return torch.cat(list(chunks), dim=2)


@pytest.mark.parametrize("name", ["cogvideox", "wan21"])
@torch.no_grad()
def test_streams_do_not_meet(name):
    vae = model(name)
    videos = [noise(1, 4, 7, 1, 1, seed=seed) for seed in range(2)]
    expected = [model(name).decode(z) for z in videos]

    abandoned = vae.decode_stream(noise(1, 4, 9, 2, 2).split(1, dim=2))
    next(abandoned)
    streams = (
        vae.decode_stream(videos[0].split([0, 1, 4, 2], dim=2)),
        vae.decode_stream(videos[1].split(3, dim=2)),
    )
    in_turn = list(zip(*streams, strict=True))
    for index in range(2):
        assert_same(joined(chunks[index] for chunks in in_turn), expected[index])


@torch.no_grad()
def test_a_stream_reads_no_further_than_it_must():
    vae, taken = model("cogvideox"), []
    endless = (taken.append(index) or noise(1, 4, 1, 1, 1) for index in itertools.count())
    frames = [chunk.shape[2] for chunk in itertools.islice(vae.decode_stream(endless), 3)]
    assert (frames, len(taken)) == ([9, 8, 8], 7)


def test_a_stream_carries_gradients():
    vae, z = model("cogvideox"), noise(1, 4, 5, 1, 1).requires_grad_()
    (expected,) = torch.autograd.grad(weighted_sum(vae.decode(z)), z)
    assert_same(
        torch.autograd.grad(weighted_sum(joined(vae.decode_stream(z.split(2, dim=2)))), z)[0], expected
    )


def test_a_stream_that_keeps_its_graph_unasked_says_so(caplog):
    vae, z = model("cogvideox"), noise(1, 4, 1, 1, 1)
    with torch.no_grad():
        list(vae.decode_stream([z]))
    assert not caplog.text
    list(vae.decode_stream([z]))
    assert "torch.no_grad()" in caplog.text


def test_a_frozen_model_passes_gradients_back_through_its_history():
    vae = model("cogvideox").requires_grad_(False)
    first, second = noise(1, 4, 3, 1, 1).requires_grad_(), noise(1, 4, 1, 1, 1, seed=1)
    (expected,) = torch.autograd.grad(weighted_sum(vae.decode(joined([first, second]))), first)
    x = joined([vae.decode(first, clear_fake_cp_cache=False), vae.decode(second)])
    assert_same(torch.autograd.grad(weighted_sum(x), first)[0], expected)


@torch.no_grad()
def test_decode_carries_its_history_when_asked():
    vae, z = model("cogvideox"), noise(1, 4, 8, 1, 1)
    expected = vae.decode(z)
    with pytest.raises(UserError, match="norm window"):
        vae.decode(z[:, :, :2], clear_fake_cp_cache=False)
    first, second, last = z.split([3, 4, 1], dim=2)
    parts = [
        vae.decode(first, clear_fake_cp_cache=False),
        vae.decode(second, clear_fake_cp_cache=False),
        vae.decode(last),
    ]
    assert_same(joined(parts), expected)
    assert_same(vae.decode(z), expected)


def test_what_cannot_stream_says_so():
    z = noise(1, 2, 5, 1, 1)
    with pytest.raises(UserError, match="cannot stream"):
        next(model("clip_norms").decode_stream([z]))
    with pytest.raises(UserError, match="cannot stream"):
        model("clip_norms", Plan(chunk_frames=8)).decode(z)
    with pytest.raises(UserError, match="only in length"):
        list(model("frame_norms").decode_stream([z, noise(1, 2, 1, 2, 1)]))


@pytest.mark.parametrize(("name", "has_setting"), [("clip_norms", True), ("hunyuan1", False)])
def test_another_window_is_advised_only_where_it_can_be_set(name, has_setting):
    vae = model(name, Plan(chunk_frames=8))
    with pytest.raises(UserError, match="cannot stream") as refusal:
        vae.decode(noise(1, vae.latent_channels, 5, 1, 1))
    assert ("norm_window" in str(refusal.value)) == has_setting


def tiled_round_trip(weights, plan):
    vae = restore(*weights, plan)
    with torch.no_grad():
        moments, _ = vae.encode(noise(1, 3, 45, 40, 24), unregularized=True)
        z = noise(1, 4, 12, 5, 3)
        return moments, vae.decode(z), joined(vae.decode_stream(z.split(5, dim=2)))


@pytest.mark.full
def test_tiles_approximate_the_same_way_on_any_ranks(caplog):
    weights = saved("wan21")
    tiled = tiled_round_trip(weights, Plan(tiles=32))
    assert "approximate" in caplog.text
    assert [tuple(result.shape[2:]) for result in tiled] == [(12, 5, 3), (45, 40, 24), (45, 40, 24)]
    # Above the overlap, the first tile stands alone: 9 latents, then the last 3 after 3 old ones.
    vae, tile = restore(*weights), noise(1, 4, 12, 5, 3)[:, :, :, :4]
    alone = joined([vae.decode(tile[:, :, :9]), vae.decode(tile[:, :, 6:])[:, :, 9:]])
    assert_same(tiled[1][:, :, :, :24], alone[:, :, :, :24])
    assert_same(tiled[2], tiled[1])
    for results in launch(tiled_round_trip, 3, weights, Plan(time=3, tiles=32)):
        for ours, expected in zip(results, tiled, strict=True):
            assert_same(ours, expected)


def test_one_tile_is_exact():
    z = noise(1, 4, 5, 2, 2)
    assert_same(model("cogvideox", Plan(tiles=True)).decode(z), model("cogvideox").decode(z))
