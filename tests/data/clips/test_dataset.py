import itertools
import multiprocessing
import os
import shutil
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

from sgm.data import ClipDataset, load_batches, read_video
from sgm.data.clips import reading as clips
from sgm.data.video.containers import VideoFile
from sgm.data.video.opening import open_frames
from sgm.errors import UserError
from tests.helpers.media import as_frames, encode, noise, numbered, numbers
from tests.helpers.paths import VIDEOS

SMALL = {"num_frames": 5, "size": (32, 48)}
AUGMENTED = {
    "num_frames": 5,
    "size": 16,
    "short_sides": [16, 24],
    "horizontal_flip": True,
    "vertical_flip": True,
    "reverse_time": True,
    "shuffle_channels": True,
    "jitter": 0.2,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four videos whose frames are numbered from 0, 100, 200 and 300."""
    folder = tmp_path_factory.mktemp("videos")
    for index in range(4):
        encode(folder / f"{index}.mp4", numbered(400)[100 * index : 100 * index + 30])
    return folder


def take(batches, count):
    return list(itertools.islice(batches, count))


def clips_of(dataset, count):
    return next(load_batches(dataset, 0, count))[0]


def test_each_pass_visits_every_video_once(folder):
    drawn = [numbers(clip) for clip in clips_of(ClipDataset(folder, **SMALL), 24)]
    assert all(clip == list(range(clip[0], clip[0] + 5)) for clip in drawn)
    passes = np.array([clip[0] // 100 for clip in drawn]).reshape(6, 4)
    assert (np.sort(passes) == range(4)).all() and len(np.unique(passes, axis=0)) > 1


def test_a_sample_depends_only_on_seed_and_index(folder):
    state = torch.get_rng_state()
    whole = clips_of(ClipDataset(folder, 1, **AUGMENTED), 9)
    resumed, indices = next(load_batches(ClipDataset(folder, 1, **AUGMENTED), 7, 2))
    assert indices == [7, 8] and torch.equal(resumed, whole[7:])
    assert not torch.equal(clips_of(ClipDataset(folder, 2, **AUGMENTED), 9), whole)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("batch", "replicas", "accumulation", "workers"), [(2, 2, 1, 0), (1, 2, 2, 0), (2, 1, 2, 2)]
)
def test_steps_are_the_same_however_they_are_shared(folder, batch, replicas, accumulation, workers):
    dataset = ClipDataset(folder, image_share=0.5, cache_bytes=10**7, **AUGMENTED)
    steps = take(load_batches(dataset, 3, 4), 8)
    assert {step.shape[2] for step, _ in steps} == {1, 5}
    shares = [load_batches(dataset, 3, batch, r, replicas, workers, accumulation) for r in range(replicas)]
    for step, indices in steps:
        parts = [next(share) for _ in range(accumulation) for share in shares]
        assert torch.equal(torch.cat([part for part, _ in parts]), step)
        assert [index for _, part in parts for index in part] == indices


@pytest.mark.parametrize("fps", [None, 10])
@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt", "options"),
    [
        ("h264.mp4", "libx264", "yuv420p", {}),
        ("open_gop.mkv", "libx264", "yuv420p10le", {"x264-params": "open-gop=1:b-adapt=0"}),
        ("h264.ts", "libx264", "yuv420p", {}),
        ("h264.avi", "libx264", "yuv420p", {}),
        ("mpeg2.ts", "mpeg2video", "yuv420p", {"bf": "2"}),
        ("no_length.h264", "libx264", "yuv420p", {}),
        ("palette.gif", "gif", "rgb8", {}),
    ],
)
def test_seeking_finds_the_frames_that_the_cache_holds(tmp_path, name, codec, pix_fmt, options, fps):
    path = encode(tmp_path / name, numbered(60), codec, pix_fmt, fps=25, **options)
    sought = clips_of(ClipDataset(path, fps=fps, **SMALL), 16)
    assert torch.equal(sought, clips_of(ClipDataset(path, fps=fps, cache_bytes=10**7, **SMALL), 16))
    drawn = np.array([numbers(clip) for clip in sought])
    assert set(np.diff(drawn).flat) == ({2, 3} if fps else {1})
    assert drawn.min() < 10 and drawn.max() > 50


def test_the_cache_spares_decoding_and_keeps_to_its_size(folder, monkeypatch):
    plain = clips_of(ClipDataset(folder, **SMALL), 12)
    dataset = ClipDataset(folder, cache_bytes=int(2.5 * numbered(30).nbytes), **SMALL)
    assert torch.equal(clips_of(dataset, 12), plain)
    opened = set()
    monkeypatch.setattr(
        clips, "open_frames", lambda path, *rest: opened.add(path) or open_frames(path, *rest)
    )
    assert torch.equal(clips_of(dataset, 12), plain)
    assert len(opened) == 2


@pytest.mark.parametrize("name", ["hour.mp4", "hour.mkv", "hour.ts"])
def test_a_clip_deep_in_an_hour_is_sought(tmp_path, monkeypatch, name):
    path = encode(tmp_path / name, numbered(3600, 16, 48), fps=1, preset="ultrafast")
    decoded, stamp = [], VideoFile._timestamp
    monkeypatch.setattr(VideoFile, "_timestamp", lambda *args: decoded.append(1) or stamp(*args))
    drawn = clips_of(ClipDataset(path, num_frames=5, size=(16, 48)), 4)
    assert max(numbers(clip)[0] for clip in drawn) > 1000
    assert len(decoded) < 4 * 40


def test_variable_rate_clips_follow_the_timestamps():
    path = VIDEOS / "variable_rate.mp4"
    on_the_clock = read_video(path)[0][:, [0, 3, 6, 9, *range(12, 20)]]
    windows = [on_the_clock[:, start : start + 7] for start in range(6)]
    for clip in clips_of(ClipDataset(path, num_frames=7, size=(64, 96), fps=8), 6):
        assert any(torch.equal(clip, window) for window in windows)


def test_a_header_that_overstates_the_length(tmp_path):
    path = encode(tmp_path / "miscounted.mkv", numbered(20))
    data = bytearray(path.read_bytes())
    struct.pack_into(">d", data, data.index(b"\x44\x89\x88") + 3, 20_000.0)  # the duration, in milliseconds
    path.write_bytes(data)
    for clip in map(numbers, clips_of(ClipDataset(path, **SMALL), 6)):
        assert clip == list(range(clip[0], clip[0] + 5))


def test_crops_are_random_and_steady_through_a_clip(tmp_path):
    picture = noise(1, 20, 24)
    path = encode(tmp_path / "frozen.mkv", [picture[0]] * 2, "ffv1", "bgr0")
    crops = {(y, x): as_frames(picture[[0, 0], y : y + 18, x : x + 18]) for y in range(3) for x in range(7)}
    drawn = clips_of(ClipDataset(path, num_frames=2, size=18, short_sides=[20], cache_bytes=10**6), 200)
    assert {next(at for at, crop in crops.items() if torch.equal(clip, crop)) for clip in drawn} == set(crops)


@pytest.mark.parametrize(
    ("option", "variants"),
    [
        ("horizontal_flip", lambda clip: [clip, clip.flip(3)]),
        ("vertical_flip", lambda clip: [clip, clip.flip(2)]),
        ("reverse_time", lambda clip: [clip, clip.flip(1)]),
        ("shuffle_channels", lambda clip: [clip[list(order)] for order in itertools.permutations(range(3))]),
    ],
)
def test_each_augmentation_gives_all_its_variants_and_no_others(tmp_path, option, variants):
    path = encode(tmp_path / "noise.mkv", noise(5), "ffv1", "bgr0")
    drawn = clips_of(ClipDataset(path, cache_bytes=10**6, **SMALL, **{option: True}), 50)
    assert torch.equal(drawn.unique(dim=0), torch.stack(variants(as_frames(noise(5)))).unique(dim=0))


def test_jitter_is_one_bounded_line_a_clip(tmp_path):
    pixels = noise(5) // 2 + 64
    path = encode(tmp_path / "dim.mkv", pixels, "ffv1", "bgr0")
    drawn = clips_of(ClipDataset(path, jitter=0.2, cache_bytes=10**6, **SMALL), 30).flatten(1).numpy()
    (contrast, brightness), residuals, *_ = np.polyfit(
        as_frames(pixels).flatten().numpy(), drawn.T, 1, full=True
    )
    assert residuals.max() < 1e-6
    assert 0.15 < np.abs(contrast - 1).max() <= 0.2 and 0.15 < np.abs(brightness).max() <= 0.2


def test_stills_go_to_image_batches_and_frame_folders_to_both(tmp_path, caplog):
    (tmp_path / "frames").mkdir()
    for index, picture in enumerate(numbered(8)):
        Image.fromarray(picture).save(tmp_path / "frames" / f"{index}.png")
    Image.fromarray(numbered(100)[99]).save(tmp_path / "still.png")
    seen = {1: set(), 5: set()}
    for batch, _ in take(load_batches(ClipDataset(tmp_path, image_share=0.5, **SMALL), 0, 2), 12):
        seen[batch.shape[2]].update(*map(numbers, batch))
    assert seen[5] == set(range(8)) and 99 in seen[1] and len(seen[1]) > 2 and not caplog.text

    ClipDataset(tmp_path, **SMALL)
    assert "1 still images are left out" in caplog.text
    with pytest.raises(UserError, match="only still images"):
        ClipDataset(tmp_path, frame_folders=False, **SMALL)


@pytest.mark.parametrize("workers", [0, 1])
def test_unusable_files_are_replaced_logged_once_and_counted(folder, tmp_path, caplog, workers):
    for name in ["audio_only.mp4", "no_index.mp4", "cut_short.mp4", "ramp_10bit.mkv"]:
        shutil.copy(VIDEOS / name, tmp_path)
    (tmp_path / "empty.mp4").touch()
    options = {"num_frames": 9, "size": (32, 48)}
    dataset = ClipDataset([folder, tmp_path], max_failure_share=0.6, **options)
    drawn = next(load_batches(dataset, 0, 18, workers=workers))[0]
    assert len(caplog.messages) == 5 and "(5 so far)" in caplog.text
    assert "ramp_10bit.mkv is too short: it has 5 frames" in caplog.text
    assert torch.equal(drawn[9:], next(load_batches(dataset, 9, 9))[0])

    with pytest.raises(UserError, match=r"^More than 50% .* 5 of the 9 files.*max_failure_share"):
        next(load_batches(ClipDataset([folder, tmp_path], **options), 0, 9, workers=workers))
    with pytest.raises(UserError, match=r"^No file gives a clip"):
        next(load_batches(ClipDataset(tmp_path, max_failure_share=1, **options), 0, 1, workers=workers))


def test_any_error_of_a_decoder_is_that_files_failure(folder, monkeypatch):
    sample = ClipDataset(VIDEOS / "ycgco.mp4", cache_bytes=10**7, **SMALL).sample(0)
    assert "YCgCo" in sample.failures[VIDEOS / "ycgco.mp4"]
    monkeypatch.setattr(VideoFile, "_timestamp", lambda *_: 1 / 0)
    sample = ClipDataset(folder, cache_bytes=10**7, **SMALL).sample(0)
    assert "0.mp4 cannot be read (ZeroDivisionError" in sample.failures[folder / "0.mp4"]


def test_a_hanging_file_times_out_and_is_replaced(folder, tmp_path, caplog):
    os.mkfifo(tmp_path / "hangs.mp4")  # opening it blocks, as on a dead network mount
    drawn = clips_of(ClipDataset([folder / "0.mp4", tmp_path], timeout=1, **SMALL), 6)
    os.close(os.open(tmp_path / "hangs.mp4", os.O_WRONLY))
    assert len(caplog.messages) == 1 and "hangs.mp4 gave no clip within 1 s" in caplog.text

    (tmp_path / "hangs.mp4").unlink()
    (tmp_path / "hangs.mp4").touch()
    assert torch.equal(drawn, clips_of(ClipDataset([folder / "0.mp4", tmp_path], **SMALL), 6))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sigwaitinfo")
def test_workers_outlast_a_sigterm_to_the_whole_job_but_not_the_loader(folder):
    others = set(multiprocessing.active_children())
    batches = load_batches(ClipDataset(folder, **SMALL), 0, 1, workers=1)
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
    assert [indices for _, indices in take(batches, 5)] == [[1], [2], [3], [4], [5]]
    worker.terminate()
    worker.join(30)
    assert worker.exitcode == 0


def test_start_up_on_100000_files_opens_none(tmp_path, monkeypatch):
    monkeypatch.delattr(av, "open")
    (tmp_path / "list.txt").write_text("".join(f"{index}.mp4\n" for index in range(100_000)))
    assert len(ClipDataset(tmp_path / "list.txt").paths) == 100_000


def test_validation_takes_first_frames_and_the_centre(folder, caplog):
    dataset = ClipDataset(folder, **AUGMENTED)
    expected = [read_video(folder / f"{index}.mp4", size=(16, 16), max_frames=5)[0] for index in range(4)]
    assert torch.equal(torch.stack(list(dataset.validation_clips())), torch.stack(expected))
    assert torch.equal(*dataset.validation_clips(2, replica=1, replicas=2), expected[2])
    assert not list(ClipDataset(VIDEOS / "no_index.mp4").validation_clips()) and "no index" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"num_frames": 0},
        {"num_frames": 4.5},
        {"size": "big"},
        {"fps": -1},
        {"image_share": 25},
        {"short_sides": [128]},
        {"short_sides": 512},
        {"jitter": float("nan")},
        {"cache_bytes": "plenty"},
        {"timeout": 0},
        {"seed": -1},
    ],
)
def test_bad_options(folder, options):
    with pytest.raises(UserError, match=f"{next(iter(options))} must be"):
        ClipDataset(folder, **options)


def test_a_folder_of_numbered_images_is_announced_and_not_listed_for_each_clip(tmp_path, caplog, monkeypatch):
    for index, picture in enumerate(noise(6)):
        Image.fromarray(picture).save(tmp_path / f"IMG_{index}.png")
    with caplog.at_level("INFO", "sgm"):
        dataset = ClipDataset([tmp_path], **SMALL)
    assert "frame_folders=False" in caplog.text
    dataset.sample(0)
    monkeypatch.setattr("sgm.data.video.discovery._scan", None)
    assert dataset.sample(1).path == tmp_path
