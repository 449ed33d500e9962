"""Latents for our own data set, for musubi-tuner and for ComfyUI."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from sgm.data import BucketSampler, LatentDataset, ReadOptions, decode_latents, encode_videos
from sgm.errors import UserError
from tests.ranks import launch
from tests.reference import tiny_diffusers_model
from tests.sampling.helpers import assert_shows, files_in, frames_of, make_clip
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


@pytest.fixture(scope="module")
def latents(wan, videos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("latents")
    encode_videos(load_vae(wan), videos, folder, clip_frames=5)
    return folder


@pytest.mark.parametrize("scaled", [False, True])
def test_items_are_fresh_scaled_samples_of_diffusers_posterior(scaled, wan, videos, tmp_path):
    encode_videos(load_vae(wan), videos, tmp_path, ReadOptions(max_frames=5), scaled=scaled)
    dataset, posterior = LatentDataset(tmp_path), wan.encode(frames_of(videos / "a_cat.mp4")[None, :, :5])
    torch.manual_seed(0)
    item, again = dataset[0], dataset[0]
    torch.manual_seed(0)
    torch.testing.assert_close(
        item["latent"], (posterior.latent_dist.sample()[0] - 0.1) / 2, rtol=0, atol=1e-4
    )
    assert (item["caption"], item["source"], len(dataset)) == ("a cat", "a_cat.mp4", 2)
    assert not torch.equal(item["latent"], again["latent"])


def test_a_folder_of_the_first_release_is_a_data_set():
    (item,) = LatentDataset(Path(__file__).with_name("released") / "latents")
    assert (item["latent"].shape, item["caption"], item["source"]) == ((2, 3, 2, 3), "", "x.mp4")


def test_a_folder_without_a_manifest_or_a_damaged_latent_says_so(latents, tmp_path):
    with pytest.raises(UserError, match=r"no manifest\.json"):
        LatentDataset(tmp_path)
    path = shutil.copytree(latents, tmp_path / "copy") / "a_cat.mp4.00000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match="checksum"):
        LatentDataset(path.parent)[0]


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 5), st.booleans()
)
def test_ranks_take_equal_batches_of_one_bucket_and_cover_the_epoch(sizes, batch, ranks, drop_last):
    bucket_of = np.repeat(np.arange(len(sizes)), sizes)
    dataset = SimpleNamespace(buckets={key: np.flatnonzero(bucket_of == key) for key in range(len(sizes))})
    options = {"drop_last": drop_last, "num_replicas": ranks}
    if drop_last and max(sizes) < batch * ranks:
        with pytest.raises(UserError, match="full step"):
            BucketSampler(dataset, batch, rank=0, **options)
        return
    samplers = [BucketSampler(dataset, batch, rank=rank, **options) for rank in range(ranks)]
    steps = [np.array(step) for step in zip(*samplers, strict=True)]  # ragged ones would raise
    assert len(steps) == len(samplers[0])
    assert all(len(set(bucket_of[step].flat)) == 1 and step.shape[1] <= batch for step in steps)
    taken = np.concatenate(steps, axis=1).flatten()
    if drop_last:
        assert len(set(taken)) == len(taken) == sum(size - size % (batch * ranks) for size in sizes)
    else:
        assert len(set(taken)) == sum(sizes) and len(taken) == sum(size + -size % ranks for size in sizes)


def test_each_epoch_has_an_order_of_its_own():
    sampler = BucketSampler(SimpleNamespace(buckets={0: np.arange(20), 1: np.arange(20, 30)}), 4)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first


def train_an_epoch(folder):
    dataset = LatentDataset(folder)
    network, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv3d(4, 1, 1)), []
    for batch in DataLoader(dataset, batch_sampler=BucketSampler(dataset, 2)):
        network(batch["latent"]).sum().backward()
        seen.append((batch["latent"].shape, batch["caption"]))
    return seen


def test_an_epoch_under_ddp(latents):
    first, second = launch(train_an_epoch, 2, latents, timeout=90)
    assert first == second and sorted(first) == [((1, 4, 2, 2, 3), ["a cat"]), ((2, 4, 2, 3, 2), ["", ""])]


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
