"""Decoders that look ahead or take conditions, and history that grows."""

import re

import pytest
import torch

from sgm.errors import UserError
from tests.helpers.marks import full
from tests.helpers.memory import Watch, least_budget
from tests.helpers.models import assert_same, model, noise, random_model
from vae_modules import Plan
from vae_modules.ltx import LTXDecoder


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def test_the_published_decoder_is_22_latents_late():
    with torch.device("meta"):
        assert LTXDecoder().lag_latents == 22


@pytest.mark.parametrize("latents", [1, 2, 3, 12])
def test_a_stream_is_late_by_its_reach_and_catches_up_a_chunk_at_a_time(latents):
    vae, z, given = model("ltx2", Plan(chunk_frames=4)), noise(1, 4, latents, 2, 2), []
    lag, expected = vae.decoder.lag_latents, model("ltx2", Plan(chunk_frames=99)).decode(z)

    def one_by_one():
        for latent in z.split(1, dim=2):
            given.append(latent)
            yield latent

    pieces = [(len(given), frames) for frames in vae.decode_stream(one_by_one())]
    assert_same(torch.cat([frames for _, frames in pieces], dim=2), expected)
    assert pieces[0][0] == min(latents, 1 + lag)
    assert all(0 < frames.shape[2] <= 5 for _, frames in pieces)


def test_a_late_decoder_reconstructs_any_length_and_refuses_to_keep_a_cache():
    vae, x = model("ltx2", Plan(chunk_frames=8)), noise(1, 3, 19, 13, 16)
    expected = vae.decode(vae.encode(x, sample=False))[:, :, :19, :13]
    assert_same(torch.cat(list(vae.reconstruct_stream(x.split(4, dim=2))), dim=2), expected)
    assert re.search(r"Lag: +\d+ latents", vae.describe_plan("decode", 99, 16, 16))
    with pytest.raises(UserError, match="Use decode_stream"):
        vae.decode(noise(1, 4, 3, 2, 2), clear_fake_cp_cache=False)


def test_each_clip_has_its_timestep_and_all_frames_share_the_noise():
    vae, z = model("ltx091", Plan(chunk_frames=4, micro_batch=1)), noise(2, 4, 4, 2, 3)
    whole, sizes = model("ltx091"), [(4, 6)] * 2 + [(8, 12)] * 2
    torch.manual_seed(0)
    pictures = [torch.randn(size, dtype=torch.float64) for size in sizes]
    expected = torch.cat(
        [whole.decode(clip[None], timestep=t, noise=pictures) for clip, t in zip(z, (0.01, 0.2), strict=True)]
    )
    torch.manual_seed(0)
    assert_same(torch.cat(list(vae.decode_stream([z], timestep=[0.01, 0.2])), dim=2), expected)
    quiet = whole.decode(z, noise=False)
    assert_same(quiet, whole.decode(z, timestep=0.05, noise=[0 * picture for picture in pictures]))
    assert not torch.allclose(quiet, whole.decode(z))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ltx2", {"timestep": 0.05}, "takes no timestep"),
        ("ltx091", {"timestep": [0, 1, 2]}, "3 timesteps for 2 clips"),
        ("ltx091", {"noise": [torch.zeros(3, 3)]}, r"needs \[\[4, 4\]"),
    ],
)
def test_conditions_that_do_not_fit_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        model(name).decode(noise(2, 4, 1, 2, 2), **options)


@pytest.mark.parametrize("name", full("hunyuan", "ltx2", "ltx090", "ltx091"))
def test_the_least_budget_holds(name, tmp_path):
    # Short, or joining the result would be the peak under any plan.
    vae, x = model(name).float(), noise(1, 3, 25, 64, 64).float()
    z = vae.encode(x, seeds=[0])
    for run in (lambda: vae.encode(x, seeds=[0]), lambda: vae.decode(z, noise=False)):
        vae.plan = None
        with Watch() as free:
            expected = run()
        vae.plan = Plan(memory=least_budget(vae, run, offload=tmp_path), offload=tmp_path)
        with Watch() as watch:
            result = run()
        assert watch.peak <= vae.plan.memory
        assert watch.peak < free.peak  # a model this small would fit even if the budget were ignored
        assert_same(result, expected, 1e-4)


def test_a_stream_whose_keys_outgrow_its_budget_stops_before_they_do():
    params = {
        "block_out_channels": [32],
        "layers_per_block": 1,
        "temporal_compression": 1,
        "latent_channels": 2,
    }
    vae = random_model("vae_modules.hunyuan.Hunyuan{}", params).to("meta", torch.bfloat16)
    latent, taken = torch.empty(1, 2, 1, 64, 64, device="meta"), []

    def stream(length):
        return vae.decode_stream(taken.append(index) or latent for index in range(length))

    vae.plan = Plan(
        memory=int(1.3 * least_budget(vae, lambda: next(stream(9)), offload=False)), offload=False
    )
    with Watch() as watch, pytest.raises(UserError, match="does not fit"):
        for _ in stream(200):
            pass
    assert taken[-1] >= 8  # so many latents were accepted before it
    assert watch.peak <= vae.plan.memory
