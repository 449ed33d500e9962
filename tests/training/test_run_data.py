"""Which videos a run trains on, and which it scores."""

import shutil

import pytest
from PIL import Image

from sgm.data import ClipDataset
from sgm.data.synthetic import write_clips
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.training.run_data import CLIP_DATASET, DataRecord, open_data
from tests.helpers.paths import RELEASED
from tests.helpers.training import assert_identical, curves, everything_saved, train

SECTION = {"target": CLIP_DATASET, "params": {"num_frames": 5, "size": 16}}
STORED = Checkpoint(RELEASED / "training/run/2")


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twenty")
    write_clips(folder, count=20, frames=5, size=16)
    return folder


@pytest.fixture
def videos(twenty, tmp_path):
    return shutil.copytree(twenty, tmp_path / "videos")


def opened(source, earlier=None, **args):
    return open_data(SECTION, TrainArgs(train_data=[str(source)], **args), earlier)


def drawn(dataset, count=24):
    return [dataset.sample(index).path.name.partition("@")[0] for index in range(count)]


def test_a_tenth_is_scored_and_never_trained_on_even_when_the_folder_grows_and_moves(videos):
    data = opened(videos)
    unseen = sorted({path.name for path in videos.iterdir()} - {*drawn(data.train)})
    assert data.is_validation and len(unseen) == 2
    expected = list(ClipDataset([videos / name for name in unseen], num_frames=5, size=16).validation_clips())
    assert_identical(list(data.valid.validation_clips(8)), expected)

    write_clips(videos / "a", count=1, seed=1, frames=5, size=16)
    resumed = opened(videos.rename(videos.with_name("moved")), data.record, seed=3, eval_iters=1)
    assert not {*unseen} & {*drawn(resumed.train)}
    assert_identical(list(resumed.valid.validation_clips(8)), expected)


def test_all_spans_of_a_video_are_held_out_together(videos):
    rows = [f"{path.name},0,{end}" for path in sorted(videos.iterdir()) for end in (1, 2)]
    (videos / "spans.csv").write_text("\n".join(["path,start,end", *rows]))
    data = opened(videos / "spans.csv", eval_iters=2)
    assert len({*drawn(data.train, 40)}) == 18


def test_a_broken_video_is_not_held_out(videos):
    for path in sorted(videos.iterdir())[1:6]:
        path.write_bytes(b"no video")
    assert len(list(opened(videos).valid.validation_clips(8))) == 2


def test_a_new_run_uses_stills_and_one_of_format_1_takes_the_samples_that_it_had(videos):
    Image.new("RGB", (16, 16)).save(videos / "photo.png")
    assert opened(videos).train.image_share == pytest.approx(1 / 21)
    data = opened(videos, DataRecord.continued(STORED))
    assert not data.is_validation and data.train.image_share == 0
    assert drawn(data.train) == drawn(ClipDataset([videos], num_frames=5, size=16))


@pytest.mark.full
def test_a_run_inside_its_data_folder_resumes_on_the_same_samples(videos, tmp_path, caplog):
    words = [f"args.train_data={videos}", "args.lr_decay_iters=2"]
    with caplog.at_level("INFO", "sgm"):
        train(tmp_path / "unbroken", *words, "args.train_iters=2")
    assert "2 of the videos are held out" in caplog.text and "Validation at step 2" in caplog.text
    for steps in (1, 2):
        train(videos / "run", *words, f"args.train_iters={steps}")
    assert_identical(everything_saved(videos / "run"), everything_saved(tmp_path / "unbroken"))


def test_the_scores_of_training_videos_are_not_called_validation(data, tmp_path, caplog):
    with caplog.at_level("INFO", "sgm"):
        train(tmp_path, data, "args.train_iters=0")
    messages = " ".join(caplog.messages).lower()
    assert "scores on training videos at step 0" in messages and "validation" not in messages
    tags = curves(tmp_path)
    assert "training_videos/psnr" in tags and not any("validation" in tag for tag in tags)
