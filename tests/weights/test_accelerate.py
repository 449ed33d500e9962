import json
import re

import diffusers
import pytest
import torch

from sgm.errors import UserError
from sgm.parallel.plan import parse_bytes
from tests.ranks import launch
from tests.reference import TINY, relative_error, tiny_diffusers_model
from tests.weights.helpers import assert_same_weights
from tests.weights.pipelines import PIPELINES, generate
from vae_modules import Plan, accelerate


def forbid_diffusers_networks(vae):
    def fail(module, inputs):
        raise AssertionError("diffusers' own layers ran")

    for network in (vae.encoder, vae.decoder):
        network.register_forward_pre_hook(fail)


def pipeline_errors(name, plans):
    pipe, inputs = PIPELINES[name]()
    expected = generate(pipe, inputs)
    forbid_diffusers_networks(pipe.vae)
    errors = []
    for plan in plans:
        pipe.vae = accelerate(pipe.vae, plan=plan)
        errors.append(relative_error(generate(pipe, inputs), expected))
    return errors


def errors_on_two_ranks():
    return {name: pipeline_errors(name, [Plan(time=2), Plan(height=2)]) for name in PIPELINES}


def sample_input(family, batch=2, frames=9):
    shape = (batch, 3, 16, 32) if family == "image" else (batch, 3, frames, 16, 32)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_the_same_output(name):
    assert max(pipeline_errors(name, [None])) < 1e-4


def test_pipelines_give_the_same_output_on_two_ranks():
    for errors in launch(errors_on_two_ranks, 2):
        assert max(map(max, errors.values())) < 1e-4, errors


@pytest.mark.parametrize("family", TINY)
@torch.no_grad()
def test_the_calls_that_scripts_make(family):
    reference = tiny_diffusers_model(family)
    vae, x = accelerate(tiny_diffusers_model(family)), sample_input(family)
    forbid_diffusers_networks(vae)
    assert isinstance(vae, type(reference))
    assert (vae.config, vae.dtype, vae.device) == (reference.config, reference.dtype, reference.device)

    z = reference.encode(x).latent_dist.sample(torch.Generator().manual_seed(3))
    expected = reference.decode(z).sample
    (posterior,) = vae.encode(x, return_dict=False)
    assert relative_error(posterior.sample(torch.Generator().manual_seed(3)), z) < 1e-4
    assert relative_error(vae.decode(z, return_dict=False)[0], expected) < 1e-4
    assert vae.decode(z).sample.is_contiguous()

    vae.enable_slicing()
    vae.enable_tiling(
        **{} if family == "image" else {"tile_sample_min_height": 8, "tile_sample_min_width": 8}
    )
    assert vae.use_slicing and vae.use_tiling
    assert relative_error(vae(x).sample, reference(x).sample) < 1e-4

    assert vae.to(torch.float64) is vae
    assert vae.decode(z.double()).sample.dtype == vae.dtype == torch.float64


@pytest.mark.parametrize("family", ["cogvideox", "wan21"])
@torch.no_grad()
def test_every_length_gives_diffusers_latent_count(family):
    reference = tiny_diffusers_model(family)
    vae = accelerate(reference)
    for frames in (2, 6, 8):
        x = sample_input(family, 1, frames)
        latent = vae.encode(x).latent_dist.mean
        assert latent.shape == reference.encode(x).latent_dist.mean.shape
        assert vae.decode(latent).sample.shape[2] == 4 * (latent.shape[2] - 1) + 1


@torch.no_grad()
def test_there_is_one_copy_of_the_weights_and_it_never_goes_stale():
    original, x = tiny_diffusers_model("cogvideox"), sample_input("cogvideox", 1)
    vae = accelerate(original)
    vae(x)
    assert list(vae.state_dict()) == list(original.state_dict())
    assert set(vae._model.parameters()) == set(original.parameters())
    for assign in (False, True):
        vae.load_state_dict({key: 1.1 * value for key, value in vae.state_dict().items()}, assign=assign)
        assert relative_error(vae(x).sample, original(x).sample) < 1e-4


@torch.no_grad()
def test_tiling_is_the_last_resort(caplog):
    reference, z = tiny_diffusers_model("image", mid_block_add_attention=False), torch.randn(1, 4, 96, 96)
    with pytest.raises(UserError) as refusal:
        accelerate(reference, Plan(memory=1)).decode(z)
    least = parse_bytes(re.search(r"\d[\d.]*MiB", str(refusal.value))[0])
    vae = accelerate(reference, Plan(memory=least * 9 // 10))
    with pytest.raises(UserError, match="tiles"):
        vae.decode(z)
    vae.enable_tiling()
    assert torch.equal(
        vae.decode(z).sample, accelerate(reference, Plan(memory=least * 9 // 10, tiles=True)).decode(z).sample
    )
    assert "approximate" in caplog.text
    small = z[..., :40, :40]
    assert relative_error(vae.decode(small).sample, reference.decode(small).sample) < 1e-4


def test_gradients_reach_diffusers_parameters():
    reference, x = tiny_diffusers_model("cogvideox").double(), sample_input("cogvideox", 1).double()
    vae = accelerate(tiny_diffusers_model("cogvideox").double())
    vae.enable_gradient_checkpointing()
    gradients = []
    for model in (vae, reference):
        model(x).sample.square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert relative_error(*gradients) < 1e-10


@pytest.mark.filterwarnings("ignore:.*upcast_vae")
def test_a_half_precision_pipeline_upcasts_its_vae():
    pipe, inputs = PIPELINES["sdxl image to image"]()
    pipe.to(torch.float16)
    expected = generate(pipe, inputs)
    pipe.vae = accelerate(pipe.vae)
    images = generate(pipe, inputs)
    assert (images.dtype, pipe.vae.dtype) == (torch.float32, torch.float16)
    # The latents pass through float16, whose rounding is 1e-3.
    assert relative_error(images, expected) < 1e-3


def test_a_saved_pipeline_is_plain_diffusers(tmp_path):
    pipe, _ = PIPELINES["cogvideox"]()
    pipe.vae = accelerate(pipe.vae)
    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["vae"] == ["diffusers", "AutoencoderKLCogVideoX"]
    assert_same_weights(diffusers.AutoencoderKLCogVideoX.from_pretrained(tmp_path / "vae"), pipe.vae)


def offload_models(pipe, device):
    pipe.enable_model_cpu_offload(device=device)


def offload_layers(pipe, device):
    if device == "cuda":
        pipe.enable_sequential_cpu_offload()
        return
    # The same hooks. diffusers would call the device "cpu:0", and they fail on that with any model.
    for model in (pipe.transformer, pipe.vae):
        pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("offload", "resting_place"), [(offload_models, "cpu"), (offload_layers, "meta")])
@pytest.mark.parametrize("offload_first", [True, False])
def test_cpu_offload(device, offload, resting_place, offload_first):
    pytest.importorskip("accelerate")
    pipe, inputs = PIPELINES["cogvideox image to video"]()
    expected = generate(pipe, inputs)
    if offload_first:
        offload(pipe, device)
    pipe.vae = accelerate(pipe.vae)
    if not offload_first:
        offload(pipe, device)
    forbid_diffusers_networks(pipe.vae)
    inputs["prompt_embeds"] = inputs["prompt_embeds"].to(device)
    for _ in range(2):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert relative_error(generate(pipe, inputs).cpu(), expected) < 1e-4
    assert {parameter.device.type for parameter in pipe.vae._model.parameters()} == {resting_place}


def test_what_cannot_be_accelerated_is_refused_by_name():
    with torch.device("meta"), pytest.raises(UserError, match=r"AutoencoderTiny is not.*AutoencoderKLWan"):
        accelerate(diffusers.AutoencoderTiny())
    with pytest.raises(UserError, match="not a CogVideoXPipeline"):
        accelerate(PIPELINES["cogvideox"]()[0])
    vae = accelerate(tiny_diffusers_model("image"))
    vae.enable_layerwise_casting(torch.bfloat16, torch.float32)
    with pytest.raises(UserError, match="layerwise_casting"):
        vae.encode(sample_input("image"))
