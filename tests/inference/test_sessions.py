"""Sessions: what a push returns and when, forks, and every plan."""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from sgm.errors import UserError
from sgm.inference.open_calls import OpenCall
from sgm.inference.stripes import Stripes
from tests.helpers.marks import full
from tests.helpers.memory import Watch
from tests.helpers.models import SPILL_ALL, assert_same, model, noise, restore, saved, scheduled
from tests.helpers.paths import ROOT, VIDEOS
from tests.helpers.ranks import launch
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import frames_of
from vae_modules import Plan, accelerate, load_vae


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def pushed(session, x, sizes=1):
    return [*map(session.push, x.split(sizes, dim=2)), session.close()]


def joined(parts):
    return torch.cat(parts, dim=2)


def lengths(parts):
    return [part.shape[2] for part in parts]


@pytest.mark.parametrize(
    ("name", "frames"),
    [
        ("wan21", [1, 4, 4, 4, 0]),
        ("cogvideox", [0, 0, 9, 0, 4]),
        ("clip_norms", [0, 0, 0, 0, 13]),
        ("ltx2", [0, 0, 0, 0, 13]),
        ("image", [1, 1, 1, 1, 0]),
    ],
)
def test_a_push_returns_all_that_is_determined(name, frames):
    vae = model(name)
    z = noise(2, vae.latent_channels, 4, 2, 1)
    parts = pushed(vae.decode_session(), z)
    assert lengths(parts) == frames
    assert_same(joined(parts), vae.decode(z))


@pytest.mark.parametrize(
    "name", ["wan21", *full("wan22", "cogvideox", "hunyuan", "ltx2", "clip_norms", "image")]
)
def test_an_encoder_gives_the_whole_calls_sample_at_any_size(name):
    vae, x = model(name), noise(2, 3, 11, 9, 15)
    parts = pushed(vae.encode_session(seeds=[3, 4]), x, [1, 3, 1, 6])
    assert_same(joined(parts), vae.encode(x, seeds=[3, 4]))
    assert name != "wan21" or lengths(parts) == [1, 0, 1, 1, 1]
    moments = pushed(vae.encode_session(unregularized=True), x, 5)
    assert_same(joined(moments), vae.encode(x, unregularized=True)[0])


SCHEDULES = {"plain": {}, "spilled": SPILL_ALL, "striped": {"stripes": Stripes(2, 4, 3)}}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["wan21", *full("cogvideox", "hunyuan", "seedvr2", "ltx2", "ltx091")])
def test_forks_go_their_own_ways_on_threads(name, schedule, tmp_path):
    vae = model(name, Plan(offload=tmp_path))
    count = 2 + vae.decoder.lag_latents
    start, *endings = (noise(1, 4, count if seed == 0 else 2, 2, 1, seed=seed) for seed in range(3))
    expected = [vae.decode(joined([start, ending]), noise=False) for ending in endings]
    with scheduled(**SCHEDULES[schedule]):
        session = vae.decode_session(noise=False)
        first = session.push(start)
        with Watch() as watch:
            forks = [session.fork() for _ in endings]
        assert watch.peak == 0
        pushed(session, -endings[0])
        with ThreadPoolExecutor(2) as pool:
            rests = list(pool.map(torch.no_grad()(pushed), forks, endings))
    for rest, video in zip(rests, expected, strict=True):
        assert_same(joined([first, *rest]), video)


def test_a_rolled_back_session_repeats_its_replayed_chunks():
    vae, z = model("wan21"), noise(1, 4, 9, 1, 1)
    session = vae.decode_session()
    for latent in z[:, :, :6].split(1, dim=2):
        session.push(latent)
    bookmark = session.fork()
    assert torch.equal(joined(pushed(session, z[:, :, 6:])), joined(pushed(bookmark, z[:, :, 6:])))


def test_a_refused_chunk_changes_nothing_and_a_failed_one_closes_the_session():
    vae, z = model("wan21"), noise(1, 4, 2, 2, 1)
    session = vae.decode_session()
    first = session.push(z[:, :, :1])
    with pytest.raises(UserError, match="may differ only in length"):
        session.push(noise(1, 4, 1, 3, 1))
    bookmark = session.fork()
    with vae.decoder.conv_out.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        session.push(z[:, :, 1:])
    with pytest.raises(UserError, match="failed in the middle of a chunk"):
        session.push(z[:, :, 1:])
    assert_same(joined([first, bookmark.close(z[:, :, 1:])]), vae.decode(z))
    with pytest.raises(UserError, match="is closed"):
        bookmark.push(z)


def test_a_refused_close_can_be_repeated():
    vae, z = model("cogvideox", Plan(memory="1GiB")), noise(1, 4, 2, 1, 1)
    session = vae.decode_session()
    session.push(z[:, :, :1])
    refusal = mock.patch.object(OpenCall, "_check_graph_fits", side_effect=UserError("Too large."))
    with refusal, torch.enable_grad(), pytest.raises(UserError, match="Too large"):
        session.close(z[:, :, 1:])
    assert_same(session.close(z[:, :, 1:]), vae.decode(z))


def test_a_refusal_while_the_late_frames_are_made_closes_the_session():
    vae = model("ltx2")
    session = vae.decode_session()
    session.push(noise(1, 4, 1, 1, 1))
    full_disk = mock.Mock(side_effect=UserError("Cannot spill."))
    with vae.decoder.conv_in.register_forward_hook(full_disk), pytest.raises(UserError, match="Cannot spill"):
        session.close()
    with pytest.raises(UserError, match="failed in the middle of a chunk"):
        session.close()


@pytest.mark.parametrize("name", ["wan21", *full("cogvideox", "ltx2", "clip_norms")])
def test_a_session_has_the_whole_calls_tiles(name):
    vae = model(name, Plan(tiles=True))
    z = noise(1, vae.latent_channels, 11, 1, 1)
    assert_same(joined(pushed(vae.decode_session(), z)), vae.decode(z))


def test_the_carried_cache_does_not_wait_for_a_whole_tile():
    vae = model("wan21", Plan(tiles=True))
    assert vae.decode(noise(1, 4, 2, 1, 1), clear_fake_cp_cache=False).shape[2] == 5


def test_a_result_with_no_frames_has_autocasts_type():
    session = model("cogvideox").float().decode_session()
    with torch.autocast("cpu", torch.bfloat16):
        parts = pushed(session, noise(1, 4, 2, 1, 1).float())
    assert [part.dtype for part in parts] == [torch.bfloat16] * 3


def test_a_session_may_leave_inference_mode():
    vae, z = model("cogvideox"), noise(1, 4, 4, 1, 1)
    session = vae.decode_session()
    with torch.inference_mode():
        first = session.push(z)
    with torch.enable_grad():
        rest = session.close()
    assert_same(joined([first, rest]), vae.decode(z))


def test_gradients_pass_through_a_session():
    vae, z = model("wan21"), noise(1, 4, 2, 1, 1).requires_grad_()
    with torch.enable_grad():
        videos = (joined(pushed(vae.decode_session(), z)), vae.decode(z))
        assert_same(*(torch.autograd.grad(video.square().sum(), z)[0] for video in videos))


def test_an_accelerated_model_has_sessions():
    reference = tiny_diffusers_model("wan21")
    fast, x = accelerate(reference), noise(1, 3, 5, 8, 16).float()
    z = joined(pushed(fast.encode_session(sample=False), x))
    assert_same(z, reference.encode(x).latent_dist.mode(), 1e-5)
    assert_same(joined(pushed(fast.decode_session(), z)), reference.decode(z).sample, 1e-5)


@pytest.mark.full
def test_an_offloaded_models_session_goes_on_as_a_stream():
    from accelerate import cpu_offload

    reference, z = tiny_diffusers_model("wan21"), noise(1, 4, 3, 1, 1).float()
    expected = reference.decode(z).sample
    session = cpu_offload(accelerate(reference), torch.device("cpu")).decode_session()
    assert_same(joined([session.push(z[:, :, :1]), *session.stream([z[:, :, 1:]])]), expected, 1e-5)
    with pytest.raises(UserError, match="has become a stream"):
        session.push(z)


@torch.no_grad()
def with_mistakes(state, image_state, z):
    vae = restore(*state, Plan(time=2))
    session = vae.decode_session()
    with pytest.raises(UserError, match="The ranks disagree on the call"):
        session.push(z[:, :, : 3 if vae.grid.rank else 1])  # only one rank has a whole norm window
    with pytest.raises(UserError, match="The plan splits time"):
        restore(*image_state, Plan(time=2)).decode(z[:, :, 0], input_cp=True)
    return joined(pushed(session, z))


@pytest.mark.full
def test_a_mistake_is_refused_on_all_ranks_and_changes_nothing():
    z = noise(1, 4, 4, 2, 1)
    for video in launch(with_mistakes, 2, saved("cogvideox"), saved("image"), z):
        assert_same(video, model("cogvideox").decode(z))


@torch.no_grad()
def on_ranks(state, z, plans):
    results = []
    for plan in plans:
        session = restore(*state, plan).decode_session()
        first = session.push(z[:, :, :1])
        bookmark = session.fork()
        session.push(-z)
        results.append(joined([first, *pushed(bookmark, z[:, :, 1:])]))
    return results


@pytest.mark.full
@pytest.mark.parametrize("name", ["wan21", "cogvideox", "ltx2"])
def test_sessions_run_on_ranks(name):
    z = noise(1, 4, 4, 3, 2)
    for results in launch(on_ranks, 2, saved(name), z, [Plan(time=2), Plan(height=2)]):
        for video in results:
            assert_same(video, model(name).decode(z))


def test_the_example_keeps_two_of_its_three_takes(tmp_path, monkeypatch, capsys):
    tiny_diffusers_model("wan21").save_pretrained(tmp_path / "model")
    arguments = [tmp_path / "model", VIDEOS / "clean.mp4", tmp_path / "live.mp4", "--latents", 2]
    monkeypatch.setattr(sys, "argv", ["live_session.py", *map(str, arguments)])
    runpy.run_path(ROOT / "examples" / "live_session.py")
    assert capsys.readouterr().out.count("4 frames after") == 5
    assert frames_of(tmp_path / "live.mp4").shape[1] == 13


@pytest.mark.parametrize("name", ["image", "qwen"])
def test_an_image_vae_takes_four_axes_and_returns_them(name):
    reference = tiny_diffusers_model(name)
    vae, x = load_vae(reference), noise(2, 3, 16, 8).float()
    z = vae.encode(x, seeds=[0, 1])
    assert torch.equal(z, vae.encode(x[:, :, None], seeds=[0, 1])[:, :, 0])
    assert torch.equal(vae.decode(z), vae.decode(z[:, :, None])[:, :, 0])
    assert [each.shape for each in vae(x)[:2]] == [z.shape, x.shape]
    with pytest.raises(UserError, match=r"takes \[B, 3, T, H, W\]"):
        model("wan21").encode(x)  # which might be one clip
