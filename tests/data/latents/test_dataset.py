"""Training on a folder of latents."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from sgm.data import BucketSampler, LatentDataset, ReadOptions, decode_latents, encode_videos
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from tests.helpers.paths import RELEASED
from tests.helpers.ranks import launch
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import frames_of, make_clip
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


def test_the_latent_of_a_frozen_end_is_left_out_and_still_decodes(wan, tmp_path):
    vae, video = load_vae(wan), frames_of(make_clip(tmp_path / "in/x.mp4", 14, 8, 8))
    make_clip(tmp_path / "in/y.mp4", 13, 8, 8)
    encode_videos(vae, tmp_path / "in", tmp_path / "out")
    dataset, posterior = LatentDataset(tmp_path / "out"), wan.encode(video[None]).latent_dist
    assert {shape: list(items) for shape, items in dataset.buckets.items()} == {(4, 1, 1): [0, 1]}
    torch.manual_seed(0)
    latent = dataset[0]["latent"]
    torch.manual_seed(0)
    torch.testing.assert_close(latent, (posterior.sample()[0] - 0.1) / 2, rtol=0, atol=1e-4)
    decode_latents(vae, tmp_path / "out/x.mp4.safetensors", tmp_path / "x.mp4", lossless=True)
    assert frames_of(tmp_path / "x.mp4").shape[1] == 14


def test_the_scale_is_the_last_runs_or_the_callers_and_never_a_guess(wan, tmp_path):
    vae, source, out = load_vae(wan), make_clip(tmp_path / "in/x.mp4", 1).parent, tmp_path / "out"

    def was_encoded(scale, **options):
        vae.latent_scale = scale
        (latent,) = encode_videos(vae, source, out, store="sample", **options).done.values()
        return latent.was_encoded

    def assert_gives(factor, **options):
        torch.testing.assert_close(LatentDataset(out, **options)[0]["latent"], factor * z)

    assert was_encoded(LatentScale(0.5))
    (z,) = load_file(out / "x.mp4.safetensors")["sample"]
    assert not was_encoded(LatentScale(3.0))
    assert_gives(3)
    assert not was_encoded(LatentScale.unknown())
    with pytest.raises(UserError, match=r"unknown.*scale=0.7.*scaled=False"):
        LatentDataset(out)
    assert_gives(0.7, scale=0.7)
    assert_gives(1, scaled=False)

    assert was_encoded(LatentScale(0.5), scaled=True) and was_encoded(LatentScale(3.0), scaled=True)
    assert_gives(3)
    assert_gives(2, scale=LatentScale(2.0))
    assert_gives(1, scaled=False)
    with pytest.raises(UserError, match="Leave out `scale`"):
        LatentDataset(out, scale=2, scaled=False)


def test_a_folder_of_the_first_release_is_a_data_set():
    (item,) = LatentDataset(RELEASED / "sampling/latents")
    assert (item["latent"].shape, item["caption"], item["source"]) == ((2, 2, 2, 3), "", "x.mp4")  # 6 frames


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
