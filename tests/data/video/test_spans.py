import pytest
import torch
from PIL import Image

from sgm.data import ClipDataset, VideoReader, load_batches, read_video
from sgm.data.video.containers import VideoFile
from sgm.errors import UserError
from tests.helpers.media import encode, numbered, numbers
from tests.helpers.paths import VIDEOS


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Frame `n` shows its number, at `n / 25` seconds."""
    return encode(tmp_path_factory.mktemp("spans") / "numbers.mp4", numbered(100), fps=25)


@pytest.mark.parametrize(("start", "end"), [(1, 2), (0.5, 0.99), (0, 0.01), (3.9, 60)])
def test_a_span_holds_the_frames_from_its_start_up_to_its_end(video, start, end):
    first, last = (round(25 * time + 0.49) for time in (start, min(end, 4)))
    with VideoReader(video, start=start, end=end) as reader:
        assert numbers(torch.cat(list(reader.chunks(7)), dim=1)) == list(range(first, last))
        assert reader.timestamps == pytest.approx([frame / 25 for frame in range(first, last)])
        assert reader.info.frames == last - first


def test_spans_that_touch_share_out_the_frames():
    path = VIDEOS / "variable_rate.mp4"
    parts = [read_video(path, start=a, end=b)[0] for a, b in [(None, 1 / 3), (1 / 3, 0.7), (0.7, None)]]
    assert torch.equal(torch.cat(parts, dim=1), read_video(path)[0])


def test_resampling_and_limits_count_from_the_start(video):
    assert numbers(read_video(video, fps=5, start="0:00:01.01", end="0:02")[0]) == [26, 31, 36, 41, 46]
    assert numbers(read_video(video, max_frames=2, start=2)[0]) == [50, 51]


def test_a_folder_of_frames_has_spans(tmp_path):
    for index, picture in enumerate(numbered(10)):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    assert numbers(read_video(tmp_path, fps=10, start=0.3, end=0.6)[0]) == [3, 4, 5]


def test_the_start_is_sought(video, monkeypatch):
    decoded, stamp = [], VideoFile._timestamp
    monkeypatch.setattr(VideoFile, "_timestamp", lambda *args: decoded.append(1) or stamp(*args))
    assert numbers(read_video(video, start=3, end=3.1)[0]) == [75, 76, 77]
    assert len(decoded) < 25


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        ({"start": 50}, "no frame.*4 s long"),
        ({"start": 2, "end": 2}, "after the start"),
        ({"end": "x"}, "time"),
    ],
)
def test_a_span_without_frames_is_refused(video, span, cause):
    with pytest.raises(UserError, match=cause):
        read_video(video, **span)


@pytest.mark.parametrize("cache_bytes", [0, 10**7])
def test_training_clips_stay_within_their_rows_span(video, tmp_path, cache_bytes):
    (tmp_path / "m.csv").write_text(f"path,start,end\n{video},0.4,0.72\n{video},3,3.2\n")
    dataset = ClipDataset(tmp_path / "m.csv", num_frames=5, size=(32, 48), cache_bytes=cache_bytes)
    starts = {numbers(clip)[0] for clip in next(load_batches(dataset, 0, 30))[0]}
    assert starts == {10, 11, 12, 13, 75}
