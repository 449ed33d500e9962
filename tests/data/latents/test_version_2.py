"""Folders of latents with a manifest of version 2 still open, and a rerun encodes only what would differ.

They were made in released/sampling/version_2, by `encode_videos` of the release that wrote it:

    listed/      lists/all.txt, with ../model
    unit_scale/  home/ann/x, with that model and the scale of 1 that a 3d-vae.pt was given
    musubi/      home/ann/x, with a tiny Wan and fingerprint=["wan"] * 3

long.mp4 has 14 frames, sub/short.mp4 has 9, and logo.png is transparent.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sgm.data import LatentDataset, decode_latents, encode_videos
from sgm.data.latents.file import LatentReader
from sgm.errors import UserError
from tests.helpers.paths import RELEASED
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import files_in, frames_of
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder

STORED = RELEASED / "sampling"
VIDEOS = Path("home/ann/x")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "version_2", tmp_path / "released"))
    for latent in Path("unit_scale").rglob("*.safetensors"):  # git does not keep times
        source = LatentReader(latent).info.source
        os.utime(VIDEOS / source.name, ns=(source.modified_ns, source.modified_ns))


@pytest.fixture(scope="module")
def vae():
    return load_vae(STORED / "model")


def encoded(*args, **options):
    results = encode_videos(*args, **options)
    assert not results.failed
    return [file.name for file, latent in results.done.items() if latent.was_encoded]


def test_a_recorded_scale_of_one_is_unknown_until_it_is_given(vae):
    with pytest.raises(UserError, match=r"unknown.*scaled=False"):
        LatentDataset("unit_scale")
    draws = []
    for options in ({"scaled": False}, {"scale": 0.7}):
        torch.manual_seed(0)
        draws.append([item["latent"] for item in LatentDataset("unit_scale", **options)])
    assert [z.shape[1] for z in draws[0]] == [1, 4, 3]
    torch.testing.assert_close(draws[1], [0.7 * z for z in draws[0]])

    encoded(vae, VIDEOS, "unit_scale")
    torch.manual_seed(0)
    after = [item["latent"] for item in LatentDataset("unit_scale")]
    torch.testing.assert_close(after[1:], draws[1][1:])


def test_only_the_picture_that_is_read_differently_is_stale_and_all_lose_their_paths(vae, monkeypatch):
    before = load_file("unit_scale/long.mp4.safetensors")
    assert encoded(vae, VIDEOS, "unit_scale") == ["logo.png"]
    torch.testing.assert_close(load_file("unit_scale/long.mp4.safetensors"), before, rtol=0, atol=0)
    assert not any(
        b"home/ann" in Path("unit_scale", name).read_bytes() for name in files_in(Path("unit_scale"))
    )
    monkeypatch.delattr("av.open")
    assert encoded(vae, VIDEOS, "unit_scale") == []


def test_a_latent_that_the_user_added_to_is_left_as_it_is(vae):
    path = Path("unit_scale/long.mp4.safetensors")
    with safe_open(path, "pt") as file:
        tensors, metadata = {"moments": file.get_tensor("moments").clone()}, file.metadata()
    save_file(tensors, path, metadata | {"rating": "5"})
    before = path.read_bytes()
    assert encoded(vae, VIDEOS, "unit_scale") == ["logo.png"]
    assert path.read_bytes() == before


def test_a_job_that_is_killed_leaves_no_latent_under_its_old_name(vae):
    def kill(*_):
        raise KeyboardInterrupt

    with Path("lists/all.txt").open("a") as file:
        file.write(f"\n../{VIDEOS}/logo.png")
    with vae.encoder.conv_in.register_forward_pre_hook(kill), pytest.raises(KeyboardInterrupt):
        encode_videos(vae, "lists/all.txt", "listed")
    assert encoded(vae, "lists/all.txt", "listed")[0].endswith("logo.png")
    assert len(files_in(Path("listed"))) == 4 and not Path("listed/home").exists()


def test_under_another_norm_window_all_decode_and_only_longer_clips_are_stale(vae):
    params = vae.architecture["params"]
    params["encoder_config"]["params"]["norm_window"] = "clip"
    whole = VideoAutoencoder(**params).eval()
    whole.load_state_dict(vae.state_dict())
    videos = decode_latents(whole, "unit_scale", "videos", lossless=True).done.values()
    assert [frames_of(video.path).shape[1] for video in videos] == [1, 14, 9]
    (VIDEOS / "logo.png").unlink()
    assert encoded(whole, VIDEOS, "unit_scale") == ["long.mp4"]


def test_latents_under_the_folders_of_a_list_move_and_keep_their_values(vae):
    def values():
        return [
            load_file(path) for path in sorted(Path("listed").rglob("*.safetensors"), key=lambda p: p.name)
        ]

    before = values()
    assert encoded(vae, "lists/all.txt", "listed") == []
    torch.testing.assert_close(values(), before, rtol=0, atol=0)
    assert len(list(LatentDataset("listed"))) == 2 and not Path("listed/home").exists()
    assert not any(b"home/ann" in Path("listed", name).read_bytes() for name in files_in(Path("listed")))


def test_musubis_latents_leave_their_sub_folders_and_lose_their_frozen_ends():
    (VIDEOS / "logo.png").unlink()
    wan = load_vae(tiny_diffusers_model("wan21"))
    assert encoded(wan, VIDEOS, "musubi", format="musubi", fingerprint=["wan"] * 3) == ["long.mp4"]
    assert files_in(Path("musubi")) == [
        "logo_0008x0008_wan.safetensors",
        "long_00000-013_0008x0008_wan.safetensors",
        "manifest.json",
        "short_00000-009_0008x0008_wan.safetensors",
    ]
