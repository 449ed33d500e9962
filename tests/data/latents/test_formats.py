"""Latents for musubi-tuner and for ComfyUI, and from them."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sgm.data import LatentDataset, ReadOptions, decode_latents, encode_videos
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import assert_shows, files_in, frames_of, make_clip
from vae_modules import load_vae


@pytest.fixture(scope="module")
def wan():
    """Its latents have a mean of 0.1 and a deviation of 2."""
    return tiny_diffusers_model("wan21").requires_grad_(False)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    make_clip(folder / "a_cat.mp4", 10, 16, 24, seed=1)
    make_clip(folder / "tall.mov", 15, 24, 16, seed=2)
    (folder / "a_cat.txt").write_text("a cat")
    return folder


def test_musubi_gets_the_scaled_mean_under_the_names_that_it_parses(wan, videos, tmp_path):
    vae, source = load_vae(wan), shutil.copytree(videos, tmp_path / "in")
    make_clip(source / "photo.png", 1)
    encode_videos(vae, source, tmp_path / "out", ReadOptions(max_frames=9), format="musubi")
    names = ["a_cat_00000-009_0024x0016_wan.safetensors", "manifest.json", "photo_0024x0016_wan.safetensors"]
    assert files_in(tmp_path / "out") == [*names, "tall_00000-009_0016x0024_wan.safetensors"]
    mean = wan.encode(frames_of(videos / "a_cat.mp4")[None, :, :9]).latent_dist.mean[0]
    expected = {"latents_3x2x3_float32": (mean - 0.1) / 2}
    torch.testing.assert_close(load_file(tmp_path / "out" / names[0]), expected, rtol=0, atol=1e-4)
    with safe_open(tmp_path / "out" / names[0], "pt") as file:
        metadata = {"architecture": "wan", "width": "24", "height": "16", "frame_count": "9"}
        assert file.metadata().items() >= metadata.items()

    # The trainer would find stale files too, so they go.
    for count in (5, 0):
        results = encode_videos(
            vae, videos, tmp_path / "out", clip_frames=5, format="musubi", overwrite=count > 0
        )
        assert sum(latent.was_encoded for latent in results.done.values()) == count
    assert [name for name in files_in(tmp_path / "out") if name.startswith("a_cat")] == [
        f"a_cat_{first:05}-005_0024x0016_wan.safetensors" for first in (0, 5)
    ]


@pytest.mark.parametrize("family", ["wan21", "image"])
def test_comfyui_gets_the_unscaled_mean_and_it_decodes_again(family, videos, tmp_path):
    model, video = tiny_diffusers_model(family).requires_grad_(False), frames_of(videos / "a_cat.mp4")[:, :5]
    vae, path = load_vae(model), tmp_path / "z.latent"
    encode_videos(vae, videos / "a_cat.mp4", path, ReadOptions(max_frames=5), format="comfyui")
    mean = model.encode(video.transpose(0, 1) if family == "image" else video[None]).latent_dist.mean
    expected = {"latent_tensor": mean, "latent_format_version_0": torch.tensor([])}
    torch.testing.assert_close(load_file(path), expected, rtol=0, atol=1e-4)

    decode_latents(vae, path, tmp_path / "out.mp4", lossless=True)
    frames = model.decode(mean).sample
    assert_shows(tmp_path / "out.mp4", frames.transpose(0, 1) if family == "image" else frames[0])


def test_a_folder_of_the_other_tools_own_files_decodes_without_flags(wan, tmp_path):
    z = torch.randn(1, 4, 4, 2, 3, generator=torch.Generator().manual_seed(0))
    folder = tmp_path / "in"
    folder.mkdir()
    save_file({"latent_tensor": z, "latent_format_version_0": torch.tensor([])}, folder / "new.latent")
    save_file({"latent_tensor": z * 0.18215}, folder / "old.latent", {"prompt": ""})
    cache = {"latents_4x2x3_float32": (z[0] - 0.1) / 2, "latents_image_4x2x3_float32": torch.ones(8, 4, 2, 3)}
    save_file(cache, folder / "x_00000-013_0024x0016_wan.safetensors", {"architecture": "wan"})
    save_file({"varlen_t5_bfloat16": torch.ones(3, 8)}, folder / "x_wan_te.safetensors")
    results = decode_latents(load_vae(wan), folder, tmp_path / "out", lossless=True)
    assert len(results.done) == 3 and not results.failed
    for video in results.done.values():
        assert_shows(video.path, wan.decode(z).sample[0])


def test_musubi_gets_hunyuan_videos_latents_unscaled(videos, tmp_path):
    model = tiny_diffusers_model("hunyuan1").requires_grad_(False)
    encode_videos(load_vae(model), videos, tmp_path / "out", ReadOptions(max_frames=5), format="musubi")
    path = tmp_path / "out" / "a_cat_00000-005_0024x0016_hv.safetensors"
    mean = model.encode(frames_of(videos / "a_cat.mp4")[None, :, :5]).latent_dist.mean
    torch.testing.assert_close(load_file(path), {"latents_2x2x3_float32": mean[0]}, rtol=0, atol=1e-4)
    for index, metadata in enumerate([{"architecture": "hunyuan_video"}, None]):  # then only its name tells
        save_file(load_file(path), theirs := tmp_path / path.name, metadata)
        decode_latents(load_vae(model), theirs, tmp_path / f"{index}.mp4", lossless=True)
        assert_shows(tmp_path / f"{index}.mp4", model.decode(mean).sample[0])


def test_musubi_gets_one_folder_and_no_frozen_end(wan, tmp_path):
    vae, video = load_vae(wan), frames_of(make_clip(tmp_path / "in/a/x.mp4", 7, 8, 8))
    encode_videos(vae, tmp_path / "in", tmp_path / "out", format="musubi")
    assert files_in(tmp_path / "out") == ["manifest.json", "x_00000-005_0008x0008_wan.safetensors"]
    (latent,) = load_file(tmp_path / "out/x_00000-005_0008x0008_wan.safetensors").values()
    expected = (wan.encode(video[None]).latent_dist.mean[0] - 0.1) / 2
    torch.testing.assert_close(latent, expected, rtol=0, atol=1e-4)

    (tmp_path / "spans.csv").write_text("path,start,end\nin/a/x.mp4,0,0.1\n")
    with pytest.raises(UserError, match="would not find the span"):
        encode_videos(vae, tmp_path / "spans.csv", tmp_path / "spans", format="musubi")
    make_clip(tmp_path / "in/b/x.mp4", 1)
    with pytest.raises(UserError, match="would both be written"):
        encode_videos(vae, tmp_path / "in", tmp_path / "out", format="musubi")


def test_musubi_gets_qwen_images_stills_beside_those_for_wan(wan, videos, tmp_path):
    qwen, source, out = tiny_diffusers_model("qwen").requires_grad_(False), tmp_path / "in", tmp_path / "out"
    picture = frames_of(make_clip(source / "photo.png", 1))
    encode_videos(load_vae(wan), source, out, format="musubi")
    encode_videos(load_vae(qwen), source, out, format="musubi")
    names = ["manifest.json", "photo_0024x0016_qi.safetensors", "photo_0024x0016_wan.safetensors"]
    assert files_in(out) == names
    expected = {"latents_1x2x3_float32": (qwen.encode(picture[None]).latent_dist.mean[0] - 0.1) / 2}
    torch.testing.assert_close(load_file(out / names[1]), expected, rtol=0, atol=1e-4)
    with safe_open(out / names[1], "pt") as file:
        assert file.metadata()["architecture"] == "qwen_image"
    with pytest.raises(UserError, match="trains qwen_image on stills"):
        encode_videos(load_vae(qwen), videos, tmp_path / "videos", format="musubi")


def test_musubi_gets_qwen_image_2_1s_stills_as_opaque(tmp_path):
    qwen, out = tiny_diffusers_model("qwen21").requires_grad_(False), tmp_path / "out"
    picture = frames_of(make_clip(tmp_path / "in/photo.png", 1, 16, 32))
    encode_videos(load_vae(qwen), tmp_path / "in", out, format="musubi")
    mean = qwen.encode(torch.cat([picture, torch.ones_like(picture[:1])])[None]).latent_dist.mean[0]
    saved = load_file(out / "photo_0032x0016_qi21.safetensors")
    torch.testing.assert_close(saved, {"latents_1x1x2_float32": (mean - 0.1) / 2}, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", ["ltx2", "flux2"])
def test_comfyuis_normalised_latents_in_both_directions(family, tmp_path):
    model = tiny_diffusers_model(family, **({"scaling_factor": 3.0} if family == "ltx2" else {}))
    vae, out = load_vae(model.requires_grad_(False)), tmp_path / "out"
    video = frames_of(make_clip(tmp_path / "in/x.mp4", 6, 18, 36))[:, :, 1:17, 2:34]  # as VAE Encode crops
    if family == "flux2":
        mean = model.encode(video.transpose(0, 1)).latent_dist.mean
        stock, frames = model.bn(F.pixel_unshuffle(mean, 2)), model.decode(mean).sample.transpose(0, 1)
        scaled = F.pixel_shuffle(stock, 2).transpose(0, 1)
    else:
        mean = model.encode(video[None, :, :5]).latent_dist.mean
        stock = (mean - model.latents_mean.view(-1, 1, 1, 1)) / model.latents_std.view(-1, 1, 1, 1)
        frames, scaled = model.decode(mean).sample[0], 3 * stock[0]

    encode_videos(vae, tmp_path / "in", out, format="comfyui")
    torch.testing.assert_close(load_file(out / "x.mp4.latent")["latent_tensor"], stock, rtol=0, atol=1e-4)
    torch.testing.assert_close(LatentDataset(out)[0]["latent"], scaled, rtol=0, atol=1e-4)
    saved = {"latent_tensor": stock.contiguous(), "latent_format_version_0": torch.tensor([])}
    save_file(saved, out / "stock.latent")
    ours, theirs = decode_latents(vae, out, tmp_path / "videos", lossless=True).done.values()
    assert_shows(ours.path, frames)
    assert_shows(theirs.path, frames)

    vae.latent_scale = LatentScale.unknown()
    with pytest.raises(UserError, match=r"ComfyUI normalises.*unknown"):
        encode_videos(vae, tmp_path / "in", out, format="comfyui")
    with pytest.raises(UserError, match=r"ComfyUI normalises.*unknown"):
        decode_latents(vae, out / "stock.latent", tmp_path / "stock.mp4")
