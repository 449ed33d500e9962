"""The nodes, called as ComfyUI calls them, with stubs for its modules. tests/comfyui_server has no stubs."""

import importlib
import json
import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from sgm.data import read_video
from sgm.errors import UserError
from sgm.inference.striped_streams import StripedStream
from tests.helpers import minimax
from tests.helpers.models import seedvr
from tests.helpers.paths import ROOT
from tests.helpers.publishers import TWO_LEVELS, in_original_names
from tests.helpers.reference import relative_error, tiny_diffusers_model
from tests.helpers.seedvr import PlainSeedVR
from vae_modules import load_vae

CPU = torch.device("cpu")
PACKAGE = "integrations.comfyui"


class Interrupted(Exception):
    pass


class Comfy:
    """The nodes, and a record of what they ask of ComfyUI."""

    def __init__(self, folder):
        self.folder = folder
        self.loads = []
        self.steps = []
        self.interrupt_at = None

    def check_interrupt(self):
        if self.interrupt_at is not None and self.steps and self.steps[-1] >= self.interrupt_at:
            raise Interrupted

    def bar(self, total):
        def update_absolute(value):
            bar.current = value
            self.steps.append(value)

        bar = SimpleNamespace(current=0, update_absolute=update_absolute)
        return bar

    def call(self, name, **inputs):
        node = importlib.import_module(PACKAGE).NODE_CLASS_MAPPINGS[name]
        assert inputs.keys() == node.INPUT_TYPES()["required"].keys()
        return getattr(node(), node.FUNCTION)(**inputs)

    def load(self, tensors, memory_gib=0.5, metadata=None):
        save_file(tensors, self.folder / "vae.safetensors", metadata)
        return self.call("HaloVAELoader", vae_name="vae.safetensors", memory_gib=memory_gib, dtype="auto")[0]

    def save_videos(self, z, vae):
        options = {"fps": 8, "filename_prefix": "out", "format": "mkv", "lossless": True}
        shown = self.call("HaloVAEDecodeToVideo", samples={"samples": z}, vae=vae, **options)["ui"]["images"]
        return [read_video(self.folder / file["filename"])[0] for file in shown]


class Patcher:
    def __init__(self, model, load_device, offload_device):
        model.device = offload_device


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    comfy = Comfy(tmp_path)
    folders = SimpleNamespace(
        get_filename_list=lambda kind: sorted(path.name for path in tmp_path.iterdir()),
        get_full_path_or_raise=lambda kind, name: str(tmp_path / name),
        get_output_directory=lambda: str(tmp_path),
        get_save_image_path=lambda prefix, folder, width, height: (folder, prefix, 1, "", prefix),
    )
    management = SimpleNamespace(
        vae_device=lambda: CPU,
        vae_offload_device=lambda: CPU,
        intermediate_device=lambda: CPU,
        vae_dtype=lambda device, allowed: torch.float32,
        load_models_gpu=lambda models, **options: comfy.loads.append((models, options)),
        throw_exception_if_processing_interrupted=comfy.check_interrupt,
    )
    modules = SimpleNamespace(
        model_management=management,
        model_patcher=SimpleNamespace(ModelPatcher=Patcher),
        utils=SimpleNamespace(ProgressBar=comfy.bar),
        diffusers_convert=None,
        sd=None,
    )
    monkeypatch.setitem(sys.modules, "folder_paths", folders)
    monkeypatch.setitem(sys.modules, "comfy", modules)
    with torch.inference_mode():
        yield comfy
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[name]


@pytest.fixture
def wan():
    reference = tiny_diffusers_model("wan21")
    return reference, in_original_names(load_vae(reference))


def image_model(family="image"):
    widths = {"decoder_block_out_channels": None} if family == "flux2" else {}
    return tiny_diffusers_model(family, **TWO_LEVELS, **widths)


def as_pictures(video):
    return (video.movedim(1, -1) / 2 + 0.5).clamp(0, 1)


def as_loaded(tensors, **attributes):
    """ComfyUI's VAE object, by default that of the tiny Wan."""
    stock = {"latent_channels": 4, "latent_dim": 3, "not_video": False, "vae_dtype": torch.float32}
    return SimpleNamespace(
        **stock | attributes,
        device=CPU,
        first_stage_model=torch.nn.Identity(),
        get_sd=lambda: tensors,
        spacial_compression_decode=lambda: 8,
        throw_exception_if_invalid=lambda: None,
    )


def test_a_video_file_loads_and_serves_the_stock_nodes(comfy, wan):
    reference, tensors = wan
    vae = comfy.load(tensors)
    frames = torch.rand(10, 18, 24, 4)
    expected = reference.encode(2 * frames[:9, 1:17, :, :3].permute(3, 0, 1, 2)[None] - 1).latent_dist.mean
    latent = vae.encode(frames)
    assert relative_error(latent, expected) < 1e-4
    assert relative_error(vae.decode(latent), as_pictures(reference.decode(expected).sample)) < 1e-4
    tiles = {"tile_x": 1, "tile_y": 1, "overlap": 0, "tile_t": 2, "overlap_t": 1}
    assert torch.equal(vae.encode_tiled(frames, **tiles), latent)
    assert torch.equal(vae.decode_tiled(latent, **tiles), vae.decode(latent))
    assert (vae.temporal_compression_decode(), vae.spacial_compression_decode()) == (4, 8)
    torch.testing.assert_close(vae.get_sd(), tensors, rtol=0, atol=0)
    assert comfy.loads[-1] == ([vae.patcher], {"memory_required": 2**29, "force_full_load": True})


def test_hunyuan_video_1_gives_the_untiled_result_from_comfyuis_file(comfy):
    reference = tiny_diffusers_model("hunyuan1", block_out_channels=(32,) * 4, norm_num_groups=32)
    reference.use_framewise_encoding = reference.use_framewise_decoding = False
    vae = comfy.load(in_original_names(load_vae(reference)))
    frames = torch.rand(17, 8, 16, 3)
    expected = reference.encode(2 * frames.permute(3, 0, 1, 2)[None] - 1).latent_dist.mean
    pictures = as_pictures(reference.decode(expected).sample)
    assert relative_error(vae.encode(frames), expected) < 1e-4
    assert relative_error(vae.decode(expected), pictures) < 1e-4
    assert comfy.save_videos(expected, vae)[0].shape == (3, 17, 8, 16)


def test_minimax_h3_has_normalised_latents_and_a_bar_that_counts_its_overlaps(comfy, tmp_path):
    reference = minimax.reference_of(**minimax.TINY | minimax.PUBLISHED_SHAPE)
    load_vae(reference).save_pretrained(tmp_path / "exported.safetensors")
    tensors = load_file(tmp_path / "exported.safetensors")
    vae = comfy.load(tensors)
    for length in (3, 19, 24):  # ComfyUI pads and drops frames as diffusers does
        frames = torch.rand(length, 32, 32, 3)
        mean = minimax.their_moments(reference, 2 * frames.permute(3, 0, 1, 2)[None] - 1)[:, :4]
        torch.testing.assert_close(vae.encode(frames), (mean - 0.25) / 2, rtol=0, atol=1e-4)
    assert comfy.steps[-2:] == [99, 100]
    assert vae.decode(vae.encode(frames[:1])).shape == (1, 1, 32, 32, 3)

    z = torch.randn(1, 4, 12, 1, 17)  # two clips of two tiles
    seen = []
    vae.vae.decoder.pixels.register_forward_hook(lambda *_: seen.append(comfy.steps[-1]))
    pictures = as_pictures(minimax.their_pictures(reference, 2 * z + 0.25))
    assert relative_error(vae.decode(z), pictures) < 1e-4
    assert seen == [25, 50, 74, 99]
    assert comfy.save_videos(z, vae)[0].shape == (3, 39, 16, 272)
    with pytest.raises(UserError, match="or use a smaller size"):
        comfy.load(tensors, memory_gib=0.001).decode_tiled(z)


def test_seedvr2_has_scaled_latents_as_it_does_in_comfyui(comfy):
    tensors = seedvr(block_out_channels=[32] * 4, norm_groups=32, latent_channels=16).float().state_dict()
    vae, plain = comfy.load(tensors), PlainSeedVR(tensors, groups=32)
    frames = torch.rand(5, 16, 16, 3)
    mean = plain.encode(2 * frames.permute(3, 0, 1, 2)[None] - 1)[:, :16]
    assert vae.get_sd().keys() == tensors.keys()
    assert relative_error(vae.encode(frames), 0.9152 * mean) < 1e-4
    assert relative_error(vae.decode(0.9152 * mean), as_pictures(plain.decode(mean))) < 1e-4


def test_a_decoder_of_12_channels_gives_pictures_twice_the_size(comfy):
    reference = tiny_diffusers_model("wan21", out_channels=12)
    vae = comfy.load(in_original_names(load_vae(reference)))
    latent = vae.encode(torch.rand(5, 16, 24, 3))
    expected = F.pixel_shuffle(reference.decode(latent).sample.transpose(1, 2), 2).transpose(1, 2)
    assert expected.shape == (1, 3, 5, 32, 48)
    assert relative_error(vae.decode(latent), as_pictures(expected)) < 1e-4
    assert comfy.save_videos(latent, vae)[0].shape == expected.shape[1:]
    assert (vae.spacial_compression_encode(), vae.spacial_compression_decode()) == (8, 16)


@pytest.mark.parametrize("family", ["image", "flux2"])
def test_an_image_vae_takes_a_batch_of_pictures(comfy, family):
    reference = image_model(family)
    pictures = torch.rand(3, 8, 16, 3)
    vae = comfy.load(reference.state_dict())
    mean = reference.encode(2 * pictures.movedim(-1, 1) - 1).latent_dist.mean
    expected = reference.bn(F.pixel_unshuffle(mean, 2)) if family == "flux2" else mean
    assert relative_error(vae.encode(pictures), expected) < 1e-4
    assert relative_error(vae.decode(expected), as_pictures(reference.decode(mean).sample)) < 1e-4
    assert comfy.steps[-2:] == [99, 100]
    assert vae.temporal_compression_decode() is None
    assert (vae.latent_channels, 8 // vae.spacial_compression_decode()) == expected.shape[1:3]
    (video,) = comfy.save_videos(expected, vae)
    assert video.shape == (3, 3, 8, 16)


def test_qwen_image_2_1_takes_and_gives_alpha(comfy, tmp_path):
    reference = tiny_diffusers_model("qwen21")
    load_vae(reference).save_pretrained(tmp_path / "exported.safetensors")
    tensors = load_file(tmp_path / "exported.safetensors")
    stock = as_loaded(tensors, latent_dim=2)
    stock.spacial_compression_decode = lambda: 16
    pictures = torch.rand(2, 16, 32, 4)
    pictures[1, ..., 3] = 1
    mean = reference.encode(2 * pictures.movedim(-1, 1)[:, :, None] - 1).latent_dist.mean
    expected = as_pictures(reference.decode(mean).sample)[:, 0]
    for vae in (comfy.load(tensors), *comfy.call("HaloVAEMakeExact", vae=stock, memory_gib=1)):
        latent = vae.encode(pictures)
        assert relative_error(latent, mean[:, :, 0]) < 1e-4
        assert relative_error(vae.encode(pictures[1:, ..., :3]), mean[1:, :, 0]) < 1e-4  # opaque
        assert relative_error(vae.decode(latent), expected) < 1e-4
    comfy.save_videos(latent, vae)
    (saved,) = tmp_path.glob("out*.mkv")
    assert (as_pictures(read_video(saved, channels=4)[0][None])[0] - expected).abs().max() < 1 / 255


def test_a_loaded_vae_is_made_exact_unless_comfyui_runs_it_otherwise(comfy, wan):
    reference, tensors = wan
    stock = as_loaded(tensors)
    (vae,) = comfy.call("HaloVAEMakeExact", vae=stock, memory_gib=1)
    (vae,) = comfy.call("HaloVAEMakeExact", vae=vae, memory_gib=2)
    z = torch.randn(2, 4, 2, 2, 2)
    assert relative_error(vae.decode(z), as_pictures(reference.decode(z).sample)) < 1e-4
    assert vae.first_stage_model is stock.first_stage_model
    for other in (as_loaded(tensors, not_video=True), as_loaded({"weight": torch.zeros(1)})):
        with pytest.raises(UserError, match="cannot be made exact"):
            comfy.call("HaloVAEMakeExact", vae=other, memory_gib=1)


@pytest.mark.parametrize("stated", [None, "zeros"])
def test_ltx_video_reflects_unless_its_file_says_otherwise_and_takes_noise(comfy, stated):
    reference = tiny_diffusers_model("ltx095")
    header = {"config": json.dumps({"vae": {"spatial_padding_mode": stated}})} if stated else None
    vae = comfy.load(reference.state_dict(), metadata=header)
    for layer in reference.decoder.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.padding_mode = stated or "reflect"
    z = torch.randn(1, 4, 3, 2, 2)
    torch.manual_seed(1)
    noisy = 0.975 * z + 0.025 * torch.randn_like(z)
    raw = noisy * reference.latents_std.view(-1, 1, 1, 1) + reference.latents_mean.view(-1, 1, 1, 1)
    expected = as_pictures(reference.decode(raw, torch.tensor([0.05])).sample)
    torch.manual_seed(1)
    assert relative_error(vae.decode(z), expected) < 1e-4
    assert comfy.steps[-2:] == [99, 100]


def test_an_unknown_scale_is_refused_where_comfyui_applies_it(comfy):
    with pytest.raises(UserError, match="unknown"):
        comfy.load(in_original_names(load_vae(tiny_diffusers_model("ltx2"))))


def test_a_small_picture_and_another_models_latent_are_refused(comfy):
    vae = comfy.load(image_model().state_dict())
    with pytest.raises(UserError, match="is 5x1, and this VAE needs at least 2x2"):
        vae.encode(torch.rand(1, 1, 5, 3))
    with pytest.raises(UserError, match="has 3 frames"):
        vae.decode(torch.rand(1, 4, 3, 2, 2))
    with pytest.raises(UserError, match="4 latent channels"):
        vae.decode(torch.rand(1, 16, 2, 2))


@pytest.mark.full
def test_tiles_are_for_what_does_not_fit_and_messages_name_the_inputs(comfy):
    reference = image_model()
    z = torch.randn(1, 4, 160, 160)
    vae = comfy.load(reference.state_dict(), memory_gib=0.05)
    with pytest.raises(UserError, match=r"Raise memory_gib to [\d.]+, or use ComfyUI's tiled") as refusal:
        vae.decode(z)
    with pytest.raises(UserError, match="lower tile_size"):
        vae.decode_tiled(z, tile_x=160)
    tiled = vae.decode_tiled(z, tile_x=32)
    enough = float(re.findall(r"to ([\d.]+),", str(refusal.value))[0])
    exact = comfy.load(reference.state_dict(), memory_gib=enough).decode(z)
    assert relative_error(exact, as_pictures(reference.decode(z).sample)) < 1e-4
    assert 1e-4 < relative_error(tiled, exact) < 0.2


def test_each_video_of_a_batch_is_a_file_and_an_interrupt_leaves_none(comfy, wan):
    reference, tensors = wan
    vae = comfy.load(tensors)
    z = torch.randn(2, 4, 4, 2, 2)
    comfy.interrupt_at = 50
    with pytest.raises(Interrupted):
        comfy.save_videos(z, vae)
    assert comfy.steps[-1] < 55
    assert [path.name for path in comfy.folder.iterdir()] == ["vae.safetensors"]
    comfy.interrupt_at = None
    videos = torch.stack(comfy.save_videos(z, vae))
    assert (videos - reference.decode(z).sample).abs().max() < 1 / 255 + 1e-4
    with pytest.raises(UserError, match="Make VAE Exact"):
        comfy.save_videos(z, as_loaded(tensors))


def test_a_video_file_never_replaces_another(comfy, wan):
    _, tensors = wan
    earlier = comfy.folder / "out_00001_.mkv"
    earlier.write_bytes(b"earlier")
    comfy.save_videos(torch.randn(1, 4, 1, 2, 2), comfy.load(tensors))
    assert earlier.read_bytes() == b"earlier"
    assert (comfy.folder / "out_00002_.mkv").exists()


@pytest.mark.parametrize("latents", [1, 4])
def test_the_bar_counts_wans_upsamplers(comfy, wan, latents):
    _, tensors = wan
    comfy.load(tensors).decode(torch.randn(1, 4, latents, 2, 2))
    assert comfy.steps == sorted(set(comfy.steps))
    assert comfy.steps[-2:] == [99, 100]


def test_a_norm_over_the_whole_clip_runs_whole_and_still_shows_progress(comfy):
    ours = load_vae(tiny_diffusers_model("cogvideox", block_out_channels=(32,) * 4, norm_num_groups=32))
    vae = comfy.load(in_original_names(ours))
    assert vae.vae.norm_window == "clip"
    frames = torch.rand(17, 16, 16, 3)
    expected = load_vae(comfy.folder / "vae.safetensors").encode(
        2 * frames.permute(3, 0, 1, 2)[None] - 1, sample=False
    )
    assert relative_error(vae.encode(frames), expected) < 1e-4
    assert len(comfy.steps) > 10
    assert comfy.steps[-2:] == [99, 100]


@pytest.mark.full
def test_stripes_stay_exact_and_move_the_bar(comfy, wan, monkeypatch):
    reference, tensors = wan
    run_stripe = StripedStream._run_stripe
    steps_at_stripes = []

    def noted(stream, *arguments):
        steps_at_stripes.append(len(comfy.steps))
        return run_stripe(stream, *arguments)

    monkeypatch.setattr(StripedStream, "_run_stripe", noted)
    z = torch.randn(1, 4, 4, 64, 32)
    with pytest.raises(UserError) as refusal:
        comfy.load(tensors, memory_gib=0.001).decode(z)
    least = float(re.findall(r"to ([\d.]+),", str(refusal.value))[0])
    pictures = comfy.load(tensors, memory_gib=least).decode(z)
    assert relative_error(pictures, as_pictures(reference.decode(z).sample)) < 1e-4
    assert len(set(steps_at_stripes)) > 1


def test_the_requirements_are_the_packages_own_without_pytorch():
    lines = (ROOT / "integrations" / "comfyui" / "requirements.txt").read_text().splitlines()
    required = {line for line in lines if not line.startswith("#")}
    package = set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert required < package
    left_out = {re.split("[>=<]", line)[0] for line in package - required}
    assert left_out == {"torch", "huggingface_hub", "pyarrow", "scipy", "torchmetrics"}
