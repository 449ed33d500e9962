"""load_vae on diffusers folders, the Hub and diffusers models in memory."""

import inspect
import json
import shutil

import diffusers
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.reference import TINY, tiny_diffusers_model
from tests.helpers.weights import assert_same_result, assert_same_weights, edit_config, snapshot
from vae_modules import Plan, load_vae
from vae_modules.weights.folders import MAX_JSON_BYTES, read_json
from vae_modules.weights.registry import FAMILIES

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize("family", TINY)
def test_a_folder_gives_diffusers_parameters_one_to_one(saved, family):
    reference, folder = saved(family)
    vae = load_vae(folder)
    assert not vae.training
    assert all(parameter.requires_grad for parameter in vae.parameters())

    def contents(model):
        return sorted((tuple(p.shape), p.detach().numpy().tobytes()) for p in model.parameters())

    assert contents(vae) == contents(reference)
    assert_same_weights(load_vae(reference), vae)


@pytest.mark.parametrize(
    "family",
    [each for each in FAMILIES if each.diffusers_defaults],
    ids=lambda family: family.diffusers_class,
)
def test_omitted_options_take_diffusers_defaults(family):
    options = inspect.signature(getattr(diffusers, family.diffusers_class).__init__).parameters
    defaults = {name: option.default for name, option in options.items() if name != "self"}
    assert json.loads(json.dumps(family.diffusers_defaults)) == json.loads(json.dumps(defaults))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("image", {"use_quant_conv": False, "use_post_quant_conv": False}),
        ("image", {"use_quant_conv": False, "mid_block_add_attention": False, "layers_per_block": 2}),
        ("cogvideox", {"block_out_channels": (4, 4, 12, 8), "layers_per_block": 2}),
        ("cogvideox", {"temporal_compression_ratio": 2, "norm_eps": 1e-2}),
        ("wan21", {"temperal_downsample": [True, True, False], "dim_mult": [1, 2, 2, 4]}),
    ],
)
def test_options_carry_over(family, overrides):
    reference = tiny_diffusers_model(family, **overrides)
    assert_same_result(load_vae(reference), reference, frames=17)


def test_a_pipelines_folder_gives_its_vae(saved):
    reference, folder = saved(name="pipeline/vae")
    (folder.parent / "config.json").write_text('{"_class_name": "CogVideoXTransformer3DModel"}')
    assert_same_weights(load_vae(folder.parent), load_vae(reference))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("shard_size", ["10GB", "50KB"])
def test_shards_variants_and_pytorch_files(saved, variant, safe, shard_size):
    options = {"variant": variant, "safe_serialization": safe, "max_shard_size": shard_size}
    reference, folder = saved("image", options=options)
    assert (len(list(folder.iterdir())) > 2) == (shard_size == "50KB")
    assert_same_weights(load_vae(folder, variant=variant), load_vae(reference))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_weights_and_choosing_a_variant(saved, half):
    reference, folder = saved()
    whole = load_vae(reference)
    reference.to(half).save_pretrained(folder, variant="half")
    assert_same_weights(load_vae(folder), whole)
    assert load_vae(folder, half).dtype == half
    widened = load_vae(folder, torch.float64, variant="half")
    assert widened.dtype == torch.float64
    assert_same_weights(widened, whole.to(half).double())
    with pytest.raises(UserError, match=r"no diffusion_pytorch_model\.ema\.safetensors.*variant: half"):
        load_vae(folder, variant="ema")
    (folder / WEIGHTS).unlink()
    assert_same_weights(load_vae(folder, torch.float64), widened)


def test_a_shard_that_is_missing_or_elsewhere_is_refused(saved):
    _, folder = saved(options={"max_shard_size": "50KB"})
    shard = sorted(folder.glob("*-of-*"))[1]
    shard.rename(folder.parent / shard.name)
    with pytest.raises(UserError, match=f"{shard.name} does not exist"):
        load_vae(folder)
    index = folder / f"{WEIGHTS}.index.json"
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    with pytest.raises(UserError, match="files beside it"):
        load_vae(folder)


def test_the_image_vaes_legacy_attention_names(saved):
    reference, folder = saved("image")
    tensors = reference.state_dict()
    for new, old in (("to_q", "query"), ("to_k", "key"), ("to_v", "value"), ("to_out.0", "proj_attn")):
        tensors = {key.replace(new, old): value for key, value in tensors.items()}
    save_file(tensors, folder / WEIGHTS)
    assert_same_weights(load_vae(folder), load_vae(diffusers.AutoencoderKL.from_pretrained(folder)))
    assert_same_weights(load_vae(folder), load_vae(reference))


def test_faulty_weights_are_named_as_the_file_names_them(saved):
    _, folder = saved()
    tensors = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
    del tensors["decoder.up_blocks.0.resnets.1.conv1.conv.bias"]
    tensors["encoder.spare.weight"] = torch.zeros(1)
    tensors["encoder.norm_out.weight"] = torch.zeros(5)
    tensors["encoder.norm_out.bias"] = torch.zeros(8, dtype=torch.int8)
    save_file(tensors, folder / WEIGHTS)
    with pytest.raises(UserError) as refusal:
        load_vae(folder)
    assert str(refusal.value).splitlines()[1:5] == [
        "  1 missing: decoder.up_blocks.0.resnets.1.conv1.conv.bias",
        "  1 unexpected: encoder.spare.weight",
        "  1 of another shape: encoder.norm_out.weight is [5], not [8]",
        "  1 quantised: encoder.norm_out.bias is torch.int8",
    ]


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("cogvideox", "act_fn", "relu"),
        ("cogvideox", "use_quant_conv", True),
        ("cogvideox", "block_out_channels", "wide"),
        ("cogvideox", "layers_per_block", 10**9),
        ("cogvideox", "scaling_factor", "1"),
        ("wan21", "attn_scales", [1.0]),
        ("wan21", "temperal_downsample", [True]),
        ("wan21", "temperal_downsample", [True, True, True]),
        ("wan21", "patch_size", 2),
        ("image", "down_block_types", ["AttnDownEncoderBlock2D"] * 4),
        ("image", "quantization_config", {"quant_method": "bitsandbytes"}),
    ],
)
def test_an_unsupported_option_is_refused_by_name(tmp_path, family, option, value):
    class_name, config = TINY[family]
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": class_name, **config, option: value}))
    with pytest.raises(UserError, match=f"{tmp_path}.*`{option}`"):
        load_vae(tmp_path)


def test_an_unsupported_model_is_refused_with_those_supported(tmp_path):
    (tmp_path / "config.json").write_text('{"_class_name": "AutoencoderKLMochi"}')
    with pytest.raises(UserError, match=r"AutoencoderKLMochi is not.*CogVideoX.*Wan.*Flux"):
        load_vae(tmp_path)


def test_keys_that_diffusers_ignores_are_ignored(saved):
    reference, folder = saved("wan22")
    edit_config(folder, clip_output=False, target="os.getcwd")
    assert_same_weights(load_vae(folder), load_vae(reference))


def test_the_latent_scale_is_the_configs(saved):
    assert load_vae(saved("wan21")[1]).latent_scale == LatentScale(mean=(0.1,) * 4, std=(2.0,) * 4)
    _, folder = saved("image", scaling_factor=0.3611, shift_factor=0.1159)
    assert load_vae(folder).latent_scale == LatentScale(0.3611, 0.1159)


@pytest.mark.parametrize("safe", [True, False])
def test_the_model_owns_its_weights(saved, safe):
    reference, folder = saved(options={"safe_serialization": safe})
    vae, expected = load_vae(folder), load_vae(reference)
    (path,) = folder.glob("diffusion_pytorch_model.*")
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    reference.requires_grad_(False).encoder.conv_in.conv.weight.zero_()
    assert_same_weights(vae, expected)
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in vae.parameters())


def test_the_meta_device_reads_no_weights(saved):
    _, folder = saved()
    (folder / WEIGHTS).unlink()
    vae = load_vae(folder, torch.bfloat16, "meta", Plan(micro_batch=1))
    assert (vae.device.type, vae.dtype, vae.plan) == ("meta", torch.bfloat16, Plan(micro_batch=1))


@pytest.mark.parametrize("subfolder", ["", "vae"])
def test_a_hub_id_loads_from_the_cache(saved, hub_cache, subfolder):
    reference, folder = saved()
    shutil.copytree(folder, snapshot(hub_cache) / subfolder)
    assert_same_weights(load_vae("someone/tiny-vae"), load_vae(reference))


def test_a_revision_and_a_subfolder_choose_the_model(saved, hub_cache):
    reference, folder = saved("image")
    _, other = saved(name="other")
    for revision in ("main", "v2"):
        shutil.copytree(other, snapshot(hub_cache, revision) / "vae")
    shutil.copytree(folder, snapshot(hub_cache, "v2") / "vae_1_0")
    assert_same_weights(load_vae("someone/tiny-vae", revision="v2", subfolder="vae_1_0"), load_vae(reference))
    assert_same_weights(load_vae(snapshot(hub_cache, "v2"), subfolder="vae_1_0"), load_vae(reference))
    with pytest.raises(UserError, match=r"offline.*the cache lacks the files"):
        load_vae("someone/tiny-vae", subfolder="vae_1_0")
    with pytest.raises(UserError, match=r"A revision \(v2\) is for a Hugging Face id"):
        load_vae(folder, revision="v2")


def test_being_offline_is_reported_as_that(saved, hub_cache):
    with pytest.raises(UserError, match=r"you are offline.*HF_HUB_OFFLINE"):
        load_vae("someone/tiny-vae")
    shutil.copytree(saved()[1], snapshot(hub_cache), ignore=shutil.ignore_patterns(WEIGHTS))
    with pytest.raises(UserError, match=f"has no {WEIGHTS}.*offline"):
        load_vae("someone/tiny-vae")


def test_only_the_vaes_own_files_are_downloaded(saved, tmp_path, monkeypatch):
    reference, folder = saved(name="remote/vae", options={"max_shard_size": "100KB"})
    wanted = {f"vae/{file.name}" for file in folder.iterdir()}
    saved(name="remote/vae", options={"variant": "fp16"})
    saved(name="remote/transformer")
    remote = [file.relative_to(folder.parent).as_posix() for file in folder.parent.glob("*/*")]
    downloaded = set()

    def hf_hub_download(repo_id, name, revision):
        if name not in remote:
            raise huggingface_hub.errors.EntryNotFoundError(name)
        downloaded.add(name)
        (tmp_path / "local/vae").mkdir(parents=True, exist_ok=True)
        return shutil.copy(folder.parent / name, tmp_path / "local" / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    load_vae("someone/tiny-pipeline", device="meta")
    assert downloaded == {"vae/config.json"}
    assert_same_weights(load_vae("someone/tiny-pipeline"), load_vae(reference))
    assert downloaded == wanted


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("runs/demmo", r"^runs/demmo does not exist\. Did you mean runs/demo\?$"),
        ("weights/3d-vae.pt", r"^weights/3d-vae\.pt does not exist\. Check the path\.$"),
        ("rnus/demo", "^rnus/demo does not exist as a file or folder, and could not be fetched"),
        ("runs/demo", "^runs/demo holds no model"),
    ],
)
def test_a_mistyped_path_is_called_one(tmp_path, monkeypatch, source, message):
    (tmp_path / "runs/demo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        load_vae(source)


@pytest.mark.gpu
def test_weights_load_onto_cuda(saved):
    _, folder = saved()
    vae = load_vae(folder, device="cuda")
    assert all(parameter.is_cuda for parameter in vae.parameters())
    assert_same_weights(vae.cpu(), load_vae(folder))


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"a": ', "not valid"), ("[" * 10**5, "not valid"), ("[]", "object"), (None, "too large")],
    ids=["cut short", "nested", "list", "huge"],
)
def test_bad_json_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text or " " * (MAX_JSON_BYTES + 1))
    with pytest.raises(UserError, match=cause):
        read_json(tmp_path / "config.json")


def test_json_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1}\r\n', encoding="utf-8-sig")
    assert read_json(tmp_path / "config.json") == {"a": 1}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("ltx090", {"encoder_causal": False}, "`encoder_causal` is False"),
        ("ltx2", {"decoder_spatial_padding_mode": "circular"}, "padding_mode"),
        ("hunyuan", {"spatial_compression_ratio": 4}, "`spatial_compression_ratio` is 4"),
        ("hunyuan1", {"spatial_compression_ratio": 4}, "`spatial_compression_ratio` is 4"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(family, options, message):
    with pytest.raises(UserError, match=message):
        load_vae(tiny_diffusers_model(family, **options))
