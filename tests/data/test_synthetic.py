import pytest
import torch

from sgm.data import find_videos, read_video
from sgm.data.synthetic import draw_clip, main, write_clips


def test_clips_are_distinct_moving_videos(tmp_path):
    paths = write_clips(tmp_path, 3, seed=5, frames=9, size=(32, 48))
    clips = torch.stack([read_video(path)[0] for path in paths])
    assert find_videos(tmp_path) == paths and clips.shape == (3, 3, 9, 32, 48)
    assert torch.pdist(clips.flatten(1), p=torch.inf).min() > 0.5
    assert (clips[:, :, 0] - clips[:, :, -1]).abs().amax(dim=(1, 2, 3)).min() > 0.5


def test_a_second_call_writes_only_what_is_missing(tmp_path):
    first, second = write_clips(tmp_path, 2, frames=2)
    written, frames = first.stat().st_mtime_ns, read_video(second)[0]
    second.unlink()
    write_clips(tmp_path, 2, frames=2)
    assert first.stat().st_mtime_ns == written and torch.equal(read_video(second)[0], frames)


def test_the_command_draws_a_held_out_clip(tmp_path):
    arguments = [str(tmp_path / "out.mp4"), "--seed", "0", "--frames", "5"]
    main(arguments)
    clip = read_video(tmp_path / "out.mp4")[0]
    assert (clip - draw_clip(0, 5)).abs().mean() < 0.04
    for path in write_clips(tmp_path / "train", 3, seed=0, frames=5):
        assert (clip - read_video(path)[0]).abs().mean() > 0.1
    with pytest.raises(SystemExit, match="--overwrite"):
        main(arguments)
