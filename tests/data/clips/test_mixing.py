"""Training on several shapes and on weighted sources."""

import itertools
import tracemalloc
from collections import Counter

import pytest
import torch

from sgm.config import instantiate_from_config
from sgm.data import Bucket, ClipDataset, load_batches
from sgm.errors import UserError
from tests.helpers.media import encode, numbered

BUCKETS = [{"frames": 9, "size": 16, "weight": 3}, {"frames": 1, "size": [32, 48]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for name, frames, side in [("long", 20, 16), ("large", 5, 32), ("both", 12, 32)]:
        encode(folder / f"{name}.mp4", numbered(frames, side, side * 3 // 2))
    return folder


def dataset_of(sources, **params):
    config = {"target": "sgm.data.ClipDataset", "params": {"cache_bytes": 10**7, **params}}
    return instantiate_from_config(config, sources=sources, seed=0)


def test_steps_follow_the_buckets_weights(folder):
    dataset = dataset_of(folder, buckets=BUCKETS)
    counts = Counter(str(dataset.step_bucket(index)) for index in range(0, 4000, 4))
    assert counts == pytest.approx({"9x16x16": 750, "1x32x48": 250}, abs=45)
    assert {clip.shape for clip in dataset.validation_clips()} == {(3, 9, 16, 16)}


def test_a_bucket_takes_only_the_videos_that_fit_and_the_others_are_not_failures(folder):
    dataset = dataset_of(folder, buckets=BUCKETS)
    for bucket, fitting in zip(dataset.buckets, [{"long", "both"}, {"large", "both"}], strict=True):
        samples = [dataset.sample(index, bucket=bucket) for index in range(12)]
        assert {sample.path.stem for sample in samples} == fitting
        assert not any(sample.failures for sample in samples)


def test_steps_are_the_same_on_any_number_of_ranks_and_after_a_resume(folder):
    def fresh():
        return dataset_of([f"{folder / 'long.mp4'}::1", f"{folder}::2"], buckets=BUCKETS)

    steps = [clips for clips, _ in itertools.islice(load_batches(fresh(), 0, 4), 12)]
    assert {step.shape[2:] for step in steps[4:]} == {(9, 16, 16), (1, 32, 48)}
    ranks = [load_batches(fresh(), 16, 1, rank, 2, accumulation=2) for rank in range(2)]
    for step in steps[4:]:
        assert torch.equal(torch.cat([next(rank)[0] for _ in range(2) for rank in ranks]), step)


def test_a_bucket_that_no_video_fits_is_named(folder):
    with pytest.raises(UserError, match="bucket 17x32x32"):
        next(load_batches(ClipDataset(folder, buckets=[Bucket(17, 32)]), 0, 1))


def test_a_sources_share_follows_its_weight_and_not_its_size(folder):
    (folder / "two.txt").write_text("large.mp4\nboth.mp4\n")
    dataset = dataset_of([f"{folder / 'long.mp4'}::3", f"{folder / 'two.txt'}::1"], num_frames=1, size=8)
    counts = Counter(dataset.sample(index).path.stem for index in range(800))
    assert counts == pytest.approx({"long": 600, "large": 100, "both": 100}, abs=40)


@pytest.mark.parametrize(
    ("weights", "buckets", "cause"),
    [
        (["::1", ""], [], "every source a weight"),
        (["::0"], [], "weight above 0"),
        (["::heavy"], [], "weight above 0"),
        ([""], [{"frames": 0, "size": 8}], "frames must be"),
        ([""], [{"frames": 1, "size": 8, "weight": -1}], "weight must be"),
        ([""], [{"frame": 1, "size": 8}], "nearest valid key is frames"),
    ],
)
def test_bad_weights_and_buckets(folder, weights, buckets, cause):
    with pytest.raises(UserError, match=cause):
        ClipDataset([f"{folder}{weight}" for weight in weights], buckets=buckets)


def test_a_manifests_rows_take_little_memory_and_their_captions_none(tmp_path):
    rows = 5000
    (tmp_path / "m.csv").write_text("path,text\n" + "".join(f"{i}.mp4,{'x' * 999}\n" for i in range(rows)))
    ClipDataset(tmp_path / "m.csv")  # fills the caches
    tracemalloc.start()
    dataset = ClipDataset(tmp_path / "m.csv")
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert dataset.paths[-1] == tmp_path / f"{rows - 1}.mp4"
    assert held / rows < len(str(tmp_path)) + 150
