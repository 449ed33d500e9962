"""Alpha and upscaling, which both change the channels next to the pixels: step 0, plans and formats."""

import contextlib
import copy
import pickle

import diffusers
import pytest
import torch
import torch.nn.functional as F

from sgm.errors import UserError
from sgm.inference.stripes import Stripes
from sgm.testing import check_network
from tests.helpers.marks import full
from tests.helpers.models import (
    BY_CHUNKS,
    SPILL_ALL,
    assert_same,
    assert_same_gradients,
    gradients,
    model,
    noise,
    random_model,
    restore,
    scheduled,
    weighted_sum,
)
from tests.helpers.ranks import launch
from tests.helpers.reference import MORE_TINY, TINY, relative_error, tiny_diffusers_model
from tests.helpers.tiny import taehv, taesd
from tests.helpers.weights import assert_same_weights
from vae_modules import Plan, accelerate, load_vae
from vae_modules.conversions.alpha import add_alpha
from vae_modules.conversions.inflation import inflate
from vae_modules.conversions.upscaling import upscale_decoder
from vae_modules.distillation import build_student

FAMILIES = ["patched", "compact", "taesd", *full("taehv", *sorted(TINY | MORE_TINY))]


def tiny(name):
    if name.startswith("tae"):
        return taesd() if name == "taesd" else taehv(patch_size=2)
    params = {"ch": 4, "num_res_blocks": 1, "z_channels": 2, "patch_size": [2, 4]}
    return random_model("vae_modules.compact.Compact{}", params) if name == "compact" else model(name)


def shuffled(video):
    return F.pixel_shuffle(video.transpose(1, 2), 2).transpose(1, 2)


def trained(vae):
    """Until the four copies differ, no order of theirs is wrong."""
    vae.last_layer.data += 0.05 * noise(*vae.last_layer.shape)
    return vae


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_step_0_is_the_old_model(name):
    old = tiny(name)
    x = noise(1, 3, 3, 32, 32)
    moments = old.encode(x, unregularized=True)[0]
    z = old.regularize(moments)
    colours = old.decode(z, noise=False)
    for conversions in (
        [add_alpha],
        [upscale_decoder],
        [add_alpha, upscale_decoder],
        [upscale_decoder, add_alpha],
    ):
        new, given, expected = old, x, colours
        for convert in conversions:
            new = convert(new)
        if add_alpha in conversions:
            given, expected = (F.pad(each, (0, 0, 0, 0, 0, 0, 0, 1), value=1.0) for each in (x, colours))
        if upscale_decoder in conversions:
            expected = F.interpolate(expected, scale_factor=(1, 2, 2))
        assert_same(new.encode(given, unregularized=True)[0], moments)
        assert_same(new.decode(z, noise=False), expected)
        assert new.latent_scale == old.latent_scale
        assert not {each.data_ptr() for each in new.parameters()} & {p.data_ptr() for p in old.parameters()}


@pytest.mark.parametrize("name", ["compact", *full("patched", "taesd", "taehv", *sorted(TINY | MORE_TINY))])
def test_chunks_and_splits_give_the_same_pictures_and_gradients(name):
    check_network(upscale_decoder(add_alpha(tiny(name))).decoder)


def test_streams_sessions_budgets_and_tiles_give_the_shuffled_picture(tmp_path):
    vae = trained(upscale_decoder(model("wan21", Plan(offload=tmp_path))))
    unshuffled = copy.deepcopy(vae)
    unshuffled.decoder.end_with(None)
    z = noise(1, 4, 3, 4, 3)
    expected = shuffled(unshuffled.decode(z))
    weighted_sum(expected).backward()
    with scheduled(chunk=1, **BY_CHUNKS):
        weighted_sum(vae.decode(z)).backward()
    assert_same_gradients(gradients(vae.decoder), gradients(unshuffled.decoder))

    with torch.no_grad():
        assert_same(torch.cat(list(vae.decode_stream(z.split(1, 2))), 2), expected)
        session = vae.decode_session()
        assert_same(torch.cat([session.push(z[:, :, :2]), session.close(z[:, :, 2:])], 2), expected)
        for choices in (SPILL_ALL, {"stripes": Stripes(2, 3, 2)}):
            with scheduled(**choices):
                assert_same(pickle.loads(pickle.dumps(vae)).decode(z), expected)
        x = noise(1, 3, 2, 9, 13)
        assert vae(x)[1].shape == torch.cat(list(vae.reconstruct_stream([x])), 2).shape == (1, 3, 2, 18, 26)
        vae.plan = Plan(tiles=64)
        assert_same(vae.decode(z), expected)  # one tile
        vae.plan = Plan(tiles=48)
        assert 0 < relative_error(vae.decode(z), expected) < 1


def round_trip_with_gradients(saved, plan):
    vae = restore(*saved, plan)
    y = vae(noise(1, 4, 9, 23, 16), seeds=[0])[1]
    weighted_sum(y).backward()
    return y.detach(), gradients(vae)


@pytest.mark.full
@pytest.mark.parametrize("plan", [Plan(time=2), Plan(height=2)], ids=["time", "height"])
def test_ranks_give_one_process_s_result(plan):
    vae = trained(upscale_decoder(add_alpha(model("wan21"))))
    saved = vae.architecture, vae.state_dict()
    expected, whole = round_trip_with_gradients(saved, None)
    (first, one), (second, other) = launch(round_trip_with_gradients, 2, saved, plan)
    assert_same(first, expected)
    assert_same(second, expected)
    assert_same_gradients({name: one[name] + other[name] for name in one}, whole)


@torch.no_grad()
def test_wans_decoders_of_12_channels_load_and_export(tmp_path):
    reference = tiny_diffusers_model("wan21", out_channels=12)
    reference.save_pretrained(tmp_path / "theirs")
    z = noise(1, 4, 2, 2, 3).float()
    channels = reference.decode(z).sample
    vae = load_vae(tmp_path / "theirs")
    assert relative_error(vae.decode(z), shuffled(channels)) < 1e-4
    assert relative_error(accelerate(reference).decode(z).sample, channels) < 1e-4

    vae.save_pretrained(tmp_path / "ours")
    assert torch.equal(
        diffusers.AutoencoderKLWan.from_pretrained(tmp_path / "ours").decode(z).sample, channels
    )
    vae.save_pretrained(tmp_path / "file.safetensors")
    for source in (tmp_path / "file.safetensors", reference.state_dict()):
        assert torch.equal(load_vae(source).decode(z), vae.decode(z))


@pytest.mark.full
@pytest.mark.parametrize("convert", [add_alpha, upscale_decoder])
@pytest.mark.parametrize("name", sorted(TINY | MORE_TINY))
def test_an_export_loads_back_equal_or_is_refused(name, convert, tmp_path):
    vae = convert(load_vae(tiny_diffusers_model(name)))
    for path in (tmp_path / "folder", tmp_path / "file.safetensors", tmp_path / "file.pt"):
        with contextlib.suppress(UserError):
            vae.save_pretrained(path)
        if path.exists():
            loaded = load_vae(path, config=vae.architecture if name == "cogvideox" else None)  # its groups
            assert_same_weights(loaded, vae)
            assert (loaded.upscale, loaded.decoder.out_channels) == (vae.upscale, vae.decoder.out_channels)
    if (name, convert) == ("qwen", upscale_decoder):  # its class has one count for both ends
        assert not (tmp_path / "folder").exists()
    else:
        theirs = diffusers.AutoModel.from_pretrained(str(tmp_path / "folder"))
        assert_same_weights(load_vae(theirs), vae)


@pytest.mark.parametrize("convert", [add_alpha, upscale_decoder])
@pytest.mark.parametrize("name", ["taesd", "taehv"])
def test_a_tiny_file_is_not_taken_for_another_model(name, convert, tmp_path):
    """TAEHV's 12 channels could also be a patch."""
    vae = convert(tiny(name))
    with contextlib.suppress(UserError):
        vae.save_pretrained(tmp_path / "file.safetensors")
    if (tmp_path / "file.safetensors").exists():
        z = noise(1, vae.latent_channels, 1, 2, 2)
        assert_same(load_vae(tmp_path / "file.safetensors", torch.float64).decode(z), vae.decode(z))
    else:
        assert convert is upscale_decoder


@torch.no_grad()
def test_the_conversions_and_inflation_commute():
    image = model("image")
    first = inflate(upscale_decoder(add_alpha(image)))
    last = upscale_decoder(add_alpha(inflate(image)))
    assert first.architecture == last.architecture
    assert_same_weights(first, last)
    assert last(noise(1, 4, 5, 8, 8))[1].shape == (1, 4, 5, 16, 16)


def test_a_conversion_is_made_once_and_a_student_keeps_it():
    vae = upscale_decoder(add_alpha(model("wan22")))
    with pytest.raises(UserError, match="alpha already"):
        add_alpha(vae)
    with pytest.raises(UserError, match="upscales already"):
        upscale_decoder(vae)
    for config in (None, {"target": "vae_modules.compact.CompactDecoder"}):
        assert build_student(vae, config).decode(noise(1, 4, 1, 1, 1)).shape == (1, 4, 1, 32, 32)
    with pytest.raises(UserError, match="one size"):
        build_student(vae, {"target": "vae_modules.wan.WanDecoder", "params": {"image_channels": 4}})
