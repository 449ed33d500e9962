import copy
import json
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist

from sgm.errors import UserError
from sgm.parallel import Grid
from sgm.parallel.plan import parse_bytes
from tests.core.test_families import diffusers_in_float64
from tests.ranks import launch
from tests.reference import TINY, relative_error, tiny_diffusers_model
from tests.weights.helpers import assert_same_weights
from tests.weights.pipelines import NEWER_PIPELINES, PIPELINES, generate
from vae_modules import Plan, accelerate, load_vae


def forbid_diffusers_networks(vae):
    def fail(module, inputs):
        raise AssertionError("diffusers' own layers ran")

    for network in (vae.encoder, vae.decoder):
        network.register_forward_pre_hook(fail)


def pipeline_errors(name, plans):
    pipe, inputs = (PIPELINES | NEWER_PIPELINES)[name]()
    expected = generate(pipe, inputs)
    forbid_diffusers_networks(pipe.vae)
    errors = []
    for plan in plans:
        pipe.vae = accelerate(pipe.vae, plan=plan)
        errors.append(relative_error(generate(pipe, inputs), expected))
    return errors


def check_mistakes_on_two_ranks():
    rank, z = dist.get_rank(), torch.ones(1, 4, 2, 2)
    vae = accelerate(tiny_diffusers_model("image"), Plan(height=2, memory=1))
    vae.use_tiling = rank == 1
    with pytest.raises(UserError, match="does not fit"):
        vae.decode(z)
    vae = accelerate(vae, Plan(height=2))
    with pytest.raises(UserError, match="same seed"):
        vae.decode(torch.randn(z.shape, generator=torch.Generator().manual_seed(rank)))
    vae.decoder.conv_in.padding_mode = ["zeros", "circular"][rank]
    with pytest.raises(UserError, match="padding_mode"):
        vae.decode(z)

    gpu = torch.device("cuda", 0)
    with (
        mock.patch("vae_modules.diffusers_adapter._execution_device", return_value=gpu),
        mock.patch.object(Grid, "wire", return_value=gpu),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(uuid="the same")),
        pytest.raises(UserError, match="Ranks 0 and 1 are on the same GPU"),
    ):
        accelerate(tiny_diffusers_model("image"), Plan(height=2))


def errors_on_two_ranks():
    check_mistakes_on_two_ranks()
    return {name: pipeline_errors(name, [Plan(time=2), Plan(height=2)]) for name in PIPELINES}


@pytest.mark.parametrize("name", NEWER_PIPELINES)
def test_a_newer_familys_pipeline_gives_the_same_pictures(name):
    assert max(pipeline_errors(name, [None, Plan(chunk_frames=4)])) < 1e-4


def sample_input(family, batch=2, frames=9):
    shape = (batch, 3, 16, 32) if family == "image" else (batch, 3, frames, 16, 32)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_the_same_output(name):
    assert max(pipeline_errors(name, [None])) < 1e-4


@pytest.mark.full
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


@pytest.mark.parametrize("family", ["cogvideox", "wan21"])
def test_gradients_reach_diffusers_parameters(family):
    reference, x = diffusers_in_float64(family), sample_input(family, 1).double()
    vae = accelerate(tiny_diffusers_model(family).double())
    vae.enable_gradient_checkpointing()
    gradients = []
    for model in (vae, reference):
        model(x).sample.square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert relative_error(*gradients) < 1e-10
    assert vae._model.checkpoint_activations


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


def group_offload(vae):
    vae.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def layerwise_cast(vae):
    vae.enable_layerwise_casting(torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("enable", "name"), [(group_offload, "group_offloading"), (layerwise_cast, "layerwise_casting")]
)
def test_diffusers_hooks_are_refused_by_whichever_call_comes_second(enable, name):
    original = tiny_diffusers_model("image")
    vae = accelerate(original)
    with pytest.raises(UserError, match=name):
        enable(vae)
    enable(original)
    with pytest.raises(UserError, match=name):
        accelerate(original)
    with pytest.raises(UserError, match=name):
        vae.encode(sample_input("image"))


@pytest.mark.parametrize(
    ("family", "path", "value", "message"),
    [
        ("image", "decoder.conv_in.padding_mode", "circular", "conv_in has the padding_mode 'circular'"),
        ("image", "decoder.conv_in._conv_forward", torch.conv2d, "conv_in has a `_conv_forward` of its own"),
        ("image", "decoder.conv_act", torch.nn.ReLU(), "conv_act has the class 'ReLU' in place of 'SiLU'"),
        ("cogvideox", "num_latent_frames_batch_size", 4, "num_latent_frames_batch_size 4 in place of 2"),
    ],
)
def test_a_change_to_the_layers_is_refused_and_never_ignored(family, path, value, message):
    original, (owner, _, name) = tiny_diffusers_model(family), path.rpartition(".")
    vae = accelerate(original)
    for model in (original, vae):
        setattr(model.get_submodule(owner), name, value)
    with pytest.raises(UserError, match=message):
        accelerate(original)
    with pytest.raises(UserError, match=message):
        vae(sample_input(family))


def test_a_replaced_method_of_the_vae_is_refused():
    vae = tiny_diffusers_model("image")
    vae.decode = lambda z, decode=vae.decode: decode(z)
    with pytest.raises(UserError, match="`decode` has been replaced"):
        accelerate(vae)


@pytest.mark.parametrize(
    "decode",
    [
        lambda self, z: SimpleNamespace(sample=self.decoder(z)),
        lambda self, z: self._decode(2 * z),
        lambda self, z: self._decode(z, cache=None),
        lambda self, z: SimpleNamespace(sample=self._decode(z).sample.clamp(0, 1)),
    ],
)
def test_a_diffusers_that_calls_other_methods_is_refused(decode, monkeypatch):
    monkeypatch.setattr(diffusers.AutoencoderKL, "decode", decode)
    with pytest.raises(UserError, match="does not run its networks through `_encode` and `_decode`"):
        accelerate(tiny_diffusers_model("image"))


def compile_decoder(vae):
    vae.decoder = torch.compile(vae.decoder)


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (compile_decoder, "`torch.compile` of vae.decoder"),
        (lambda vae: vae.decoder.compile(), "`torch.compile` of vae.decoder"),
        (lambda vae: vae.decoder.conv_in.register_forward_hook(print), "the hook on vae.decoder.conv_in"),
    ],
)
@pytest.mark.parametrize("first", [True, False])
@torch.no_grad()
def test_what_has_no_effect_is_warned_of_once_and_early(add, message, first, caplog):
    original, z = tiny_diffusers_model("image"), torch.randn(1, 4, 2, 2)
    expected = original.decode(z).sample
    if first:
        add(original)
    vae = accelerate(original)
    assert (message in caplog.text) == first
    if not first:
        add(vae)
    for _ in range(2):
        assert relative_error(vae.decode(z).sample, expected) < 1e-4
    assert caplog.text.count(message) == 1


def fused(vae):
    vae.fuse_qkv_projections()
    return accelerate(vae)


def offloaded(vae):
    pytest.importorskip("accelerate").cpu_offload_with_hook(vae, "cpu")
    return accelerate(vae)


def offloaded_and_restored(vae):
    return pytest.importorskip("accelerate").hooks.remove_hook_from_module(offloaded(vae))


def compiled_first(vae):
    vae.decode = torch.compile(vae.decode)
    return accelerate(torch.compile(vae))


def pickled(vae):
    return pickle.loads(pickle.dumps(accelerate(vae)))


def copied(vae):
    return copy.deepcopy(accelerate(vae))


@pytest.mark.parametrize(
    "prepare", [fused, offloaded, offloaded_and_restored, compiled_first, pickled, copied]
)
@torch.no_grad()
def test_habits_of_scripts_run_on_our_networks(prepare, caplog):
    original, x = tiny_diffusers_model("image"), sample_input("image", 1)
    expected = original(x).sample
    vae = prepare(original)
    assert not caplog.text
    forbid_diffusers_networks(vae)
    assert relative_error(vae(x).sample, expected) < 1e-4
    assert set(vae._model.parameters()) <= set(vae.parameters())


@pytest.mark.parametrize(
    ("family", "backend"), [("wan22", "aot_eager"), pytest.param("image", "inductor", marks=pytest.mark.full)]
)
@torch.no_grad()
def test_compiled_sampling_is_one_graph(family, backend):
    reference, x = tiny_diffusers_model(family), sample_input(family, 1, frames=6)
    vae = accelerate(reference)
    z = reference.encode(x).latent_dist.mean
    encode, decode = (
        torch.compile(call, backend=backend, fullgraph=True) for call in (vae.encode, vae.decode)
    )
    assert relative_error(encode(x).latent_dist.mean, z) < 1e-4
    for latent in (z, z.mT):
        assert relative_error(decode(latent).sample, reference.decode(latent).sample) < 1e-4


def test_dynamo_sees_none_of_our_layers_with_gradients_either():
    reference, graphs = tiny_diffusers_model("image").double(), []
    z = torch.randn(1, 4, 2, 2, dtype=torch.float64, requires_grad=True)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    ours = torch.compile(load_vae(reference, torch.float64).decode, backend=backend)(z[:, :, None])
    accelerated = torch.compile(accelerate(reference).decode, backend=backend)(z).sample
    (expected,) = torch.autograd.grad(reference.decode(z).sample.sum(), z)
    for video in (ours, accelerated):
        assert relative_error(torch.autograd.grad(video.sum(), z)[0], expected) < 1e-10
    assert "conv" not in "".join(graphs)
