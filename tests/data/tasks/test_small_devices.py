"""Tasks in stripes, and on a device that runs out in the middle of a file."""

import pytest
import torch

from sgm.data import decode_latents, encode_videos
from sgm.data.latents import LatentReader
from sgm.data.tasks import cutting
from sgm.inference.stripes import Stripes
from sgm.metrics import reconstruct_videos
from tests.helpers.memory import Watch, running_out
from tests.helpers.models import assert_same, model, restore, saved, scheduled
from tests.helpers.ranks import launch
from tests.helpers.sampling import assert_shows, frames_of, make_clip
from vae_modules import Plan


@pytest.fixture
def vae():
    return model("wan21").float().requires_grad_(False)


@pytest.fixture
def clip(tmp_path):
    return make_clip(tmp_path / "in.mp4", frames=25, height=48, width=48)


def test_a_file_goes_through_stripes_and_back(vae, clip, tmp_path):
    expected = vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0]
    with scheduled(stripes=Stripes(2, 4, 3)):
        reconstruct_videos(vae, clip, tmp_path / "at once.mp4", lossless=True)
        encode_videos(vae, clip, tmp_path / "z.safetensors")
        decode_latents(vae, tmp_path / "z.safetensors", tmp_path / "by a latent.mp4", lossless=True)
    assert_shows(tmp_path / "at once.mp4", expected)
    assert_shows(tmp_path / "by a latent.mp4", expected)


@pytest.mark.full
def test_memory_is_flat_in_stripes_from_file_to_file(vae, tmp_path):
    def peak(frames):
        clip = make_clip(tmp_path / f"{frames}.mp4", frames=frames, height=48, width=16)
        with scheduled(stripes=Stripes(2, 4, 3)), Watch() as watch:
            reconstruct_videos(vae, clip, tmp_path / f"{frames} again.mp4")
        return watch.peak

    short = peak(97)
    assert peak(289) <= 1.01 * short


def test_a_reconstruction_starts_again(vae, clip, tmp_path):
    expected = vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0]
    with running_out(vae.encoder, at=3) as peaks:
        reconstruct_videos(vae, clip, tmp_path / "out.mp4", lossless=True)
    assert peaks[-1] <= 0.75 * peaks[0]
    assert_shows(tmp_path / "out.mp4", expected)


def reconstruct_and_run_out_on_rank_1(state, clip, output):
    vae = restore(*state, Plan(height=2, chunk_frames=8)).float().requires_grad_(False)
    with running_out(vae.encoder, at=0) as peaks:
        reconstruct_videos(vae, clip, output, lossless=True)
    vae.plan = Plan(height=2, chunk_frames=8, memory=int(1.5 * peaks[0]))
    with running_out(vae.encoder, at=3 * vae.grid.rank) as peaks:
        reconstruct_videos(vae, clip, output, lossless=True, overwrite=True)
    return peaks


def test_ranks_that_share_a_file_start_it_again_together(vae, clip, tmp_path):
    output = tmp_path / "out.mp4"
    leader, follower = launch(reconstruct_and_run_out_on_rank_1, 2, saved("wan21"), clip, output, timeout=60)
    assert leader == follower
    assert leader[-1] < leader[0]
    assert_shows(output, vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0])


def test_a_file_that_starts_again_gets_the_same_noise(tmp_path):
    vae = model("ltx091").float().requires_grad_(False)
    clip = make_clip(tmp_path / "in.mp4", frames=41, height=64, width=64)
    torch.manual_seed(0)
    reconstruct_videos(vae, clip, tmp_path / "once.mp4", lossless=True)
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    with running_out(vae.encoder, at=2):
        reconstruct_videos(vae, clip, tmp_path / "twice.mp4", lossless=True)
    assert torch.equal(torch.get_rng_state(), expected)
    assert_shows(tmp_path / "twice.mp4", frames_of(tmp_path / "once.mp4"))


@pytest.mark.parametrize("held_bytes", [2**14, 2**28], ids=["streamed", "held"])
def test_an_encode_starts_again(vae, clip, tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr(cutting, "_HELD_BYTES", held_bytes)
    expected, _ = vae.encode(frames_of(clip)[None], unregularized=True)
    with running_out(vae.encoder, at=3) as peaks:
        encode_videos(vae, clip, tmp_path / "z.safetensors")
    assert peaks[-1] <= 0.75 * peaks[0]
    assert_same(torch.cat(list(LatentReader(tmp_path / "z.safetensors").chunks(8)), dim=2), expected, 1e-5)
