"""Validation, and the video that it writes."""

import pytest

from sgm.data import read_video
from sgm.errors import UserError
from tests.helpers.training import (
    GAN,
    everything_saved,
    train,
)


def test_frames_of_any_count_and_size_train(tmp_path, data):
    train(tmp_path, data, *GAN, "args.train_iters=2", "data.params.num_frames=6", "data.params.size=[17,27]")
    assert read_video(tmp_path / "validation/2.mp4")[0].shape == (3, 6, 17, 54)
    assert everything_saved(tmp_path)["adversarial/mean_real"] != 0


def test_validation_videos_that_give_no_clip_are_an_error(tmp_path, data):
    with pytest.raises(UserError, match="None of the videos for validation"):
        train(tmp_path, data, "data.params.num_frames=61")
