"""An image VAE as a causal video VAE."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from sgm.errors import UserError
from sgm.parallel import Grid, Region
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
from tests.helpers.reference import diffusers_in_float64, tiny_diffusers_model
from tests.helpers.training import SMALL_DATA, assert_identical, train
from vae_modules import Plan, load_vae
from vae_modules.conversions.alpha import add_alpha
from vae_modules.conversions.inflation import inflate
from vae_modules.conversions.upscaling import upscale_decoder
from vae_modules.inflated import InflatedDecoder, TemporalConv

NARROW = {"block_out_channels": [2, 4, 4], "layers_per_block": 1, "latent_channels": 2, "norm_groups": 2}


def trained(time_strides=(2, 2)):
    return random_model("vae_modules.inflated.Inflated{}", NARROW | {"time_strides": list(time_strides)})


def round_trip(vae, x):
    return vae.decode(vae.encode(x, sample=False))


def by_diffusers(reference, x):
    """The moments and the pictures of each frame of one video."""
    latent = reference.encode(x[0].transpose(0, 1)).latent_dist
    return (each.transpose(0, 1)[None] for each in (latent.parameters, reference.decode(latent.mean).sample))


@torch.no_grad()
@pytest.mark.parametrize(("family", "time"), [("image", 1), ("image", 2), ("image", 4), ("flux2", 4)])
def test_it_starts_as_the_image_vae(family, time):
    reference = diffusers_in_float64(family)
    image = load_vae(reference, torch.float64)
    vae = inflate(image, time)
    still = noise(1, 3, 1, 16, 8)
    for x in (still, noise(1, 3, 5, 16, 8) if time == 1 else still.repeat(1, 1, 9, 1, 1)):
        moments, pictures = by_diffusers(reference, x)
        assert_same(vae.encode(x, unregularized=True)[0], moments[:, :, ::time])
        assert_same(round_trip(vae, x), pictures)
    assert vae.time_factor == time
    assert vae.latent_scale.is_known and vae.latent_scale == image.latent_scale
    assert vae.other_tools == image.other_tools
    assert not {each.data_ptr() for each in vae.parameters()} & {
        each.data_ptr() for each in image.parameters()
    }


@torch.no_grad()
def test_the_other_conversions_go_before_or_after_it():
    image = model("image")
    x = noise(1, 4, 5, 8, 8)
    first = round_trip(upscale_decoder(add_alpha(inflate(image))), x)
    assert first.shape == (1, 4, 5, 16, 16)
    assert_same(first, round_trip(inflate(upscale_decoder(add_alpha(image))), x))


def test_a_temporal_convolution_is_its_formula():
    torch.manual_seed(0)
    conv = TemporalConv(3).double()
    for parameter in conv.parameters():
        parameter.data.normal_()
    x = noise(2, 3, 4, 2, 2)
    padded = F.pad(x, (0, 0, 0, 0, 2, 0), "replicate")
    expected = x
    for tap in range(2):
        matrix = conv.weight[:, :, tap] + conv.blend[tap] * torch.eye(3, dtype=torch.float64)
        expected = expected + torch.einsum("oi,bithw->bothw", matrix, padded[:, :, tap : tap + 4] - x)
    y = conv(x, Region.of_shards(x, Grid()))
    assert_same(y, expected)
    ours, theirs = (torch.autograd.grad(weighted_sum(each), [*conv.parameters()]) for each in (y, expected))
    torch.testing.assert_close(ours, theirs)


@torch.no_grad()
def test_training_the_new_layers_changes_motion_and_no_still():
    start = inflate(model("image"), 4)
    vae = inflate(model("image"), 4)
    for name, parameter in vae.named_parameters():
        if ".temporal." in name:
            parameter.normal_(std=0.1)
    moving = noise(1, 3, 5, 8, 8)
    held = moving[:, :, :1].repeat(1, 1, 5, 1, 1)
    assert_same(round_trip(vae, held), round_trip(start, held))
    assert (round_trip(vae, moving) - round_trip(start, moving)).abs().max() > 1e-2


@torch.no_grad()
def test_it_is_causal_and_streams_and_spills(tmp_path):
    vae = trained()
    x = noise(1, 3, 33, 8, 8)  # enough chunks for some to be replayed
    whole = round_trip(vae, x)
    assert_same(round_trip(vae, x[:, :, :5]), whole[:, :, :5])
    z = torch.cat(list(vae.encode_stream(x.split(3, dim=2), sample=False)), dim=2)
    assert_same(torch.cat(list(vae.decode_stream(z.split(1, dim=2))), dim=2), whole)
    vae.plan = Plan(chunk_frames=4, offload=tmp_path)
    with scheduled(**SPILL_ALL):
        assert_same(round_trip(vae, x[:, :, :9]), whole[:, :, :9])


@pytest.mark.parametrize("time_strides", [(2, 2), *full((1, 1), (1, 4))], ids=str)
def test_chunks_and_splits_give_one_process(time_strides):
    vae = trained(time_strides)
    check_network(vae.encoder)
    check_network(vae.decoder)


def outputs_and_gradients(architecture, state, plan):
    vae = restore(architecture, state, plan)
    with scheduled(**BY_CHUNKS):
        y = round_trip(vae, noise(1, 3, 17, 12, 8))
        weighted_sum(y).backward()
    return y.detach(), gradients(vae)


@pytest.mark.full
def test_real_ranks_give_one_process():
    vae = trained()
    saved = (vae.architecture, vae.state_dict())
    expected, expected_gradients = outputs_and_gradients(*saved, None)
    ranks = launch(outputs_and_gradients, 4, *saved, Plan(time=2, height=2, chunk_frames=8))
    for y, _ in ranks:
        assert_same(y, expected)
    sums = {name: sum(shares[name] for _, shares in ranks) for name in expected_gradients}
    assert_same_gradients(sums, expected_gradients)


def test_the_decoder_resamples_time_at_the_encoders_levels():
    vae = inflate(model("image"), [4, 2, 1])
    assert [stage.zoom[0] for stage in vae.encoder.stages() if stage.zoom[1] != 1] == [1 / 4, 1 / 2, 1]
    assert [stage.zoom[0] for stage in vae.decoder.stages() if stage.zoom[1] != 1] == [1, 2, 4]


def test_float16_is_avoided_where_the_image_vae_avoids_it():
    for upcasts, weights in ((True, torch.float32), (False, torch.float16)):
        vae = inflate(load_vae(tiny_diffusers_model("image", force_upcast=upcasts), torch.float16))
        assert vae.dtype == torch.float16
        assert {parameter.dtype for parameter in vae.parameters()} == {weights}


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "time", "name"), [("image", [1, 2, 2], "vae.safetensors"), ("flux2", 2, "vae.pth")]
)
def test_a_single_file_loads_back_equal(family, time, name, tmp_path):
    vae = inflate(load_vae(tiny_diffusers_model(family)), time)
    for parameter in vae.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    path = tmp_path / name
    vae.save_pretrained(path)
    loaded = load_vae(path)
    assert loaded.architecture == vae.architecture
    assert loaded.latent_scale == vae.latent_scale
    assert_identical(loaded.state_dict(), vae.state_dict())

    tensors = load_file(path) if path.suffix == ".safetensors" else dict(torch.load(path))
    assert not any(key.startswith(("encoder.", "decoder.")) for key in tensors)  # as an image VAE's are
    with pytest.raises(UserError, match="time_strides"):
        load_vae(tensors)
    with pytest.raises(UserError, match=r"Export to a \.safetensors file"):
        vae.save_pretrained(tmp_path / "folder")


def test_mistakes_are_refused():
    shallow = random_model("vae_modules.image_vae.Image{}", NARROW | {"block_out_channels": [2, 4]})
    assert inflate(shallow, [4]).time_factor == 4
    for mistake, message in (
        (lambda: inflate(trained()), "inflated already"),
        (lambda: inflate(model("wan21")), "Only an image VAE"),
        (lambda: inflate(shallow, 3), "1, 2 or 4"),
        (lambda: inflate(shallow, 4), "at most 2"),
        (lambda: InflatedDecoder(**NARROW, time_strides=[2]), "each of the 2 steps"),
    ):
        with pytest.raises(UserError, match=message):
            mistake()


def test_a_run_inflates_trains_resumes_and_loads(tmp_path, data):
    source = tmp_path / "source"
    tiny_diffusers_model("image", scaling_factor=0.3).save_pretrained(source)
    run = tmp_path / "run"

    def train_to(step, time=4):
        options = (f"args.load={source}", f"args.inflate_time={time}", f"args.train_iters={step}")
        return train(run, data, *options, "deepspeed.train_batch_size=1", shrink=SMALL_DATA)

    train_to(0)
    assert_identical(load_vae(run).state_dict(), inflate(load_vae(source), 4).state_dict())
    assert train_to(1).resumed_from == 0
    vae = load_vae(run)
    assert (vae.time_factor, vae.latent_scale.scaling_factor) == (4, 0.3)
    assert vae.encoder.temporal[0].weight.any() and vae.decoder.temporal[-1].blend.any()
    with pytest.raises(UserError, match="inflate_time"):
        train_to(2, time=2)
    with pytest.raises(UserError, match="1, 2 or 4"):
        train_to(2, time=8)
