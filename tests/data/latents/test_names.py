"""Latents know their sources without naming any folder outside the input, and replace only their own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.data import LatentDataset, encode_videos, encoder_fingerprint
from sgm.errors import UserError
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import files_in, make_clip
from vae_modules import load_vae


@pytest.fixture(scope="module")
def vae(model):
    return load_vae(model)


@pytest.fixture
def encode(vae, tmp_path):
    """Encodes into public/, and returns the names of the files that needed it."""

    def again(source, vae=vae, **options):
        results = encode_videos(vae, source, tmp_path / "public", **options)
        return [file.path.name for file, latent in results.done.items() if latent.was_encoded]

    return again


@pytest.fixture
def private(tmp_path):
    folder = tmp_path / "home/annika/clients/acme"
    for seed, name in enumerate(["a.mp4", "sub/b.mp4"]):
        make_clip(folder / name, 1, 8, 8, seed)
    return folder


def assert_discreet(tmp_path):
    for name in files_in(tmp_path / "public"):
        content = name.encode() + (tmp_path / "public" / name).read_bytes()
        assert not [word for word in ("annika", "clients", "acme", tmp_path.name) if word.encode() in content]


def test_a_folder_gives_only_the_names_within_it(encode, private, tmp_path, monkeypatch):
    assert encode(private) == ["a.mp4", "b.mp4"]
    assert [item["source"] for item in LatentDataset(tmp_path / "public")] == ["a.mp4", "sub/b.mp4"]
    assert_discreet(tmp_path)
    monkeypatch.delattr("av.open")
    assert encode(private) == []


@pytest.mark.parametrize("start", ["../", "{}/"], ids=["relative", "absolute"])
def test_a_list_names_no_folder_outside_its_own_and_may_move(start, encode, private, tmp_path):
    make_clip(private.with_name("other") / "a.mp4", 1, 8, 8, seed=7)
    make_clip(tmp_path / "lists/near/c.mp4", 1, 8, 8)
    private.with_name("broken").mkdir()
    (private.with_name("broken") / "a.mp4").write_text("no video")

    def listed(home):
        rows = [f"{home}/annika/clients/{name}/a.mp4" for name in ("acme", "other", "broken", "missing")]
        rows = [start.format(tmp_path) + row for row in rows]
        (tmp_path / "lists/all.txt").write_text("\n".join([*rows, "near/c.mp4"]))
        return tmp_path / "lists/all.txt"

    assert encode(listed("home")) == ["a.mp4", "a.mp4", "c.mp4"]
    before = list(LatentDataset(tmp_path / "public"))
    assert before[0]["source"] != before[1]["source"] and before[2]["source"] == "near/c.mp4"
    (tmp_path / "home").rename(tmp_path / "moved")
    assert encode(listed("moved")) == encode(listed("moved")) == []
    assert len(list(LatentDataset(tmp_path / "public"))) == len(files_in(tmp_path / "public")) - 1 == 3
    assert_discreet(tmp_path)


def test_videos_that_move_and_then_change_are_refreshed(encode, private, tmp_path):
    encode(private)
    moved = private.rename(tmp_path / "moved")
    for name in ("a.mp4", "sub/b.mp4"):
        changed = make_clip(moved / name, 2, 8, 8)
        assert encode(moved) == [changed.name]


def test_a_data_set_that_shares_one_file_does_not_replace_anothers_latents(encode, private, tmp_path):
    make_clip(private / "logo.png", 1, 8, 8)
    encode(private)
    other = shutil.copytree(private, tmp_path / "other")
    for name in ("a.mp4", "sub/b.mp4"):
        make_clip(other / name, 2, 8, 8)
    with pytest.raises(UserError, match="was made from another source"):
        encode(other)
    assert encode(private) == []


def test_a_video_that_takes_anothers_name_does_not_pass_its_latent_on(encode, vae, private, tmp_path):
    make_clip(private / "sub/a.mp4", 2, 8, 8, seed=5)
    listed = private / "all.txt"
    listed.write_text(f"{private}/sub/a.mp4\n{private}/a.mp4")
    encode(listed)
    listed = listed.rename(private / "sub/all.txt")
    moved, fresh = (encode_videos(vae, listed, tmp_path / name).done.values() for name in ("public", "fresh"))
    torch.testing.assert_close(*([load_file(each.path) for each in latents] for latents in (moved, fresh)))


def test_a_namesakes_latent_is_not_replaced_among_those_that_are_recognised(encode, vae, private, tmp_path):
    encode(private)
    encode_videos(vae, make_clip(tmp_path / "other/c.mp4", 1, 8, 8), tmp_path / "public")
    make_clip(private / "c.mp4", 2, 8, 8)
    with pytest.raises(UserError, match=r"c\.mp4\.safetensors was made from another source"):
        encode(private)


def test_a_copy_that_the_user_named_is_not_deleted(encode, private, tmp_path):
    encode(private, clip_frames=1)
    first = tmp_path / "public/a.mp4.00000.safetensors"
    copy = shutil.copy(first, first.with_name("a.mp4.20240101.safetensors"))
    assert encode(private, clip_frames=1, store="sample") == ["a.mp4", "b.mp4"]
    assert copy.exists()


def test_a_later_releases_latent_is_not_taken_for_a_damaged_one(encode, private, tmp_path):
    (tmp_path / "public").mkdir()
    description = {"halo_vae_latent": json.dumps({"version": 99})}
    save_file({"moments": torch.ones(1)}, tmp_path / "public/a.mp4.safetensors", description)
    with pytest.raises(UserError, match="already exists"):
        encode(private)


def test_other_padding_makes_latents_stale(encode, private):
    models = [
        tiny_diffusers_model("ltx2", encoder_spatial_padding_mode=mode) for mode in ("zeros", "replicate")
    ]
    zeros, replicate = map(load_vae, models)
    assert encoder_fingerprint(zeros) == encoder_fingerprint(replicate)
    assert encode(private, zeros) == encode(private, replicate) == ["a.mp4", "b.mp4"]


def test_float16_latents_are_stale_once_the_model_computes_in_float32(encode, private):
    models = [tiny_diffusers_model("image", force_upcast=flag).half() for flag in (False, True)]
    narrow, wide = (load_vae(model, torch.float16) for model in models)
    assert encoder_fingerprint(narrow) == encoder_fingerprint(wide)
    assert encode(private, narrow) == encode(private, wide) == ["a.mp4", "b.mp4"]
    assert encode(private, wide) == []


def test_a_half_precision_copy_shares_its_originals_latents(encode, model, private):
    vae = load_vae(model)
    fingerprint = encoder_fingerprint(vae)
    assert encode(private, vae.to(torch.bfloat16), fingerprint=fingerprint) == ["a.mp4", "b.mp4"]
    assert encode(private, vae) == []
    assert encode(private, vae.float()) == ["a.mp4", "b.mp4"]
