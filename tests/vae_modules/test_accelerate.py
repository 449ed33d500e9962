import copy
import functools
import json
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import torch
import torch.distributed as dist
from diffusers.models.attention_processor import PAGIdentitySelfAttnProcessor2_0

from sgm.errors import UserError
from sgm.inference.schedule import OverBudgetError, schedule_of
from sgm.parallel import Grid
from sgm.parallel.plan import parse_bytes
from tests.helpers.pipelines import PIPELINES, generate
from tests.helpers.ranks import launch
from tests.helpers.reference import TINY, diffusers_in_float64, relative_error, tiny_diffusers_model
from tests.helpers.weights import assert_same_weights
from vae_modules import Plan, accelerate, load_vae


def forbid_diffusers_networks(vae):
    """By a subclass of the same name, since a hook would be refused."""
    for network in (vae.encoder, vae.decoder):
        network.__class__ = type(type(network).__name__, (type(network),), {"forward": fail})


def fail(*args, **kwargs):
    raise AssertionError("diffusers' own layers ran")


def pipeline_errors(name, plans):
    pipe, inputs = PIPELINES[name]()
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


def sample_input(family, batch=2, frames=9):
    shape = (batch, 3, 16, 32) if family == "image" else (batch, 3, frames, 16, 32)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_gives_the_same_output(name):
    assert max(pipeline_errors(name, [None, Plan(chunk_frames=4)])) < 1e-4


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


@pytest.mark.parametrize("family", ["cogvideox", "wan21"])
def test_checkpointing_keeps_less_and_marks_the_modules_that_diffusers_marks(family):
    def marked(vae):
        return {name for name, module in vae.named_modules() if hasattr(module, "gradient_checkpointing")}

    def saved_values():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: None):
            vae.decode(torch.randn(1, 4, 1, 2, 2))
        return sum(sizes)

    reference = tiny_diffusers_model(family)
    vae = copy.copy(type(accelerate(reference))).from_config(reference.config)
    forbid_diffusers_networks(vae)
    everything = saved_values()
    vae.enable_gradient_checkpointing()
    assert saved_values() < everything
    assert marked(vae) - marked(reference) == ({""} if family == "wan21" else set())  # which has no support


def test_a_call_in_tiles_changes_nothing_that_another_thread_could_see(monkeypatch):
    vae, seen = accelerate(tiny_diffusers_model("image")), []
    vae.enable_tiling()
    vae.enable_gradient_checkpointing()
    before = dict(vars(vae._model))

    def only_tiles_fit(call, budget):
        seen.append(dict(vars(vae._model)))
        if not call.plan.tiles:
            raise OverBudgetError
        return schedule_of(call, budget)

    monkeypatch.setattr("sgm.inference.recovery.schedule_of", only_tiles_fit)
    vae.decode(torch.randn(1, 4, 2, 2))
    assert seen == [before, before]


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
    with torch.device("meta"), pytest.raises(UserError, match=r"AutoencoderDC is not.*AutoencoderKLWan"):
        accelerate(diffusers.AutoencoderDC())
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


def compile_forward(vae):
    vae.decoder.forward = torch.compile(vae.decoder.forward)


@pytest.mark.parametrize("add", [compile_decoder, compile_forward, lambda vae: vae.decoder.compile()])
@torch.no_grad()
def test_a_compiled_sub_module_changes_no_result(add):
    original, z = tiny_diffusers_model("image"), torch.randn(1, 4, 2, 2)
    expected = original.decode(z).sample
    add(original)
    assert relative_error(accelerate(original).decode(z).sample, expected) < 1e-4


def wrap_forward(vae):
    forward = vae.decoder.forward
    vae.decoder.forward = functools.wraps(forward)(lambda z: 2 * forward(z))


def hook_compiled_decoder(vae):
    compile_decoder(vae)
    vae.decoder.register_forward_hook(print)


def add_own_hook_of_accelerate(vae):
    hooks = pytest.importorskip("accelerate").hooks
    hooks.add_hook_to_module(vae.decoder, hooks.ModelHook())


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda vae: vae.decoder.conv_in.register_forward_hook(print), "decoder.conv_in has a hook"),
        (lambda vae: vae.encoder.register_full_backward_hook(print), "encoder has a hook"),
        (hook_compiled_decoder, "decoder has a hook"),
        (add_own_hook_of_accelerate, "decoder has a hook"),
        (wrap_forward, "decoder has a `forward` of its own"),
        (lambda vae: vae.set_attn_processor(PAGIdentitySelfAttnProcessor2_0()), "processor PAGIdentity"),
    ],
)
def test_what_would_run_with_diffusers_layers_is_refused(add, message):
    original = tiny_diffusers_model("image")
    vae = accelerate(original)
    add(original)
    with pytest.raises(UserError, match=message):
        accelerate(original)
    with pytest.raises(UserError, match=message):
        vae.decode(torch.randn(1, 4, 2, 2))


def test_dropout_is_refused_while_it_would_drop():
    vae, z = accelerate(tiny_diffusers_model("wan21", dropout=0.5)), torch.randn(1, 4, 1, 2, 2)
    vae.decode(z)
    with pytest.raises(UserError, match="drops values"):
        vae.train().decode(z)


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
    ("family", "backend"),
    [
        ("cogvideox", "aot_eager"),
        pytest.param("wan22", "aot_eager", marks=pytest.mark.full),
        pytest.param("image", "inductor", marks=pytest.mark.full),
    ],
)
@torch.no_grad()
def test_compiled_sampling_is_one_graph(family, backend):
    torch.compiler.reset()  # all models share diffusers' wrapper, and with it one limit on recompiling
    reference, x = tiny_diffusers_model(family), sample_input(family, 1, frames=6)
    vae = accelerate(reference)
    z = reference.encode(x).latent_dist.mean
    encode, decode = (
        torch.compile(call, backend=backend, fullgraph=True) for call in (vae.encode, vae.decode)
    )
    assert relative_error(encode(x).latent_dist.mean, z) < 1e-4
    if family == "cogvideox":
        ragged = x[:, :, :5, :13, :30]
        assert (
            relative_error(encode(ragged).latent_dist.mean, reference.encode(ragged).latent_dist.mean) < 1e-4
        )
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
