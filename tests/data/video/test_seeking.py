"""Whatever a seek returns is what reading in order returns."""

import functools
import itertools
from contextlib import closing

import av
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgm.data import ClipDataset, read_video
from sgm.data.video.opening import open_frames
from tests.helpers.media import encode, noise, numbered, numbers
from tests.helpers.paths import VIDEOS

OPEN_GOP = "open-gop=1:b-adapt=0:scenecut=0"
CODECS = {  # the encoder, its options, and containers
    "h264": ("libx264", {}, "mp4 mkv ts avi flv"),
    "open_gop": ("libx264", {"x264-params": OPEN_GOP}, "mp4 mkv ts"),
    "intra_refresh": ("libx264", {"x264-params": "intra-refresh=1:scenecut=0"}, "mp4 ts"),
    "hevc": ("libx265", {"x265-params": f"{OPEN_GOP}:log-level=none:pools=none"}, "mp4 mkv ts"),
    "mpeg4": ("mpeg4", {"bf": "2"}, "mp4 mkv avi"),
    "mpeg2": ("mpeg2video", {"bf": "2"}, "ts mpg avi"),
    "vp8": ("libvpx", {"cpu-used": "8"}, "webm avi"),
    "vp9": ("libvpx-vp9", {"cpu-used": "8"}, "webm mp4"),
    "wmv": ("wmv2", {}, "wmv avi"),
    "xvid": (None, {}, "avi mkv mp4"),  # packed B-frames, which only Xvid's own encoder writes
}
PAIRS = [(codec, suffix) for codec, (*_, suffixes) in CODECS.items() for suffix in suffixes.split()]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A pan over coloured blocks, so that a frame decoded from the wrong reference is wrong."""
    folder, scene = tmp_path_factory.mktemp("codecs"), noise(1, 16, 60)[0].repeat(4, 0).repeat(4, 1)
    pixels = [scene[:, 2 * index : 2 * index + 96] for index in range(60)]

    @functools.cache
    def make(codec, suffix):
        encoder, options, _ = CODECS[codec]
        if encoder is None:
            return VIDEOS / "xvid_cut.avi"
        if suffix == "mkv":  # its first packets have no decoding time, which a copy needs
            return make(codec, "mp4")
        return encode(folder / f"{codec}.{suffix}", pixels, encoder, fps=25, **options)

    return make


def stream_copy(source, target, first, false_keys):
    """As `ffmpeg -c copy`, from any packet. `false_keys` flags them all, as a missing index does."""
    with av.open(str(source)) as container, av.open(str(target), "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        packets = [packet for packet in container.demux(video=0) if packet.size][first:]
        origin = packets[0].dts or 0
        for index, packet in enumerate(packets):
            packet.stream = stream
            packet.is_keyframe |= false_keys and index > 12
            packet.pts, packet.dts = (None if t is None else t - origin for t in (packet.pts, packet.dts))
            output.mux(packet)
    return target


def contents(frames):
    return [(round(frame.start, 6), frame.item[0].to_ndarray().tobytes()) for frame in frames]


def check_seeks(source, target, first, false_keys, positions):
    with av.open(str(source)) as container:
        true_pictures = {frame.to_ndarray().tobytes() for frame in container.decode(video=0)}
    with closing(open_frames(stream_copy(source, target, first, false_keys))) as video:
        in_order = contents(video.frames())
        assert len(in_order) >= 20 and {picture for _, picture in in_order} <= true_pictures
        for position in positions:
            index = int(position * (len(in_order) - 1))
            time = in_order[index][0] + 0.002
            sought = itertools.islice((frame for frame in video.frames(time) if frame.end > time), 14)
            assert contents(sought) == in_order[index : index + 14], index


@pytest.mark.parametrize(("codec", "suffix"), PAIRS)
@settings(max_examples=3)
@given(first=st.integers(0, 14), false_keys=st.booleans(), seed=st.integers(0, 1000))
def test_a_seek_equals_reading_in_order(original, tmp_path_factory, codec, suffix, first, false_keys, seed):
    target = tmp_path_factory.getbasetemp() / f"cut.{suffix}"
    check_seeks(
        original(codec, suffix), target, first, false_keys, [*np.random.default_rng(seed).random(3), 1]
    )


@pytest.mark.full
@pytest.mark.parametrize(("codec", "suffix"), PAIRS)
def test_seeks_throughout_cuts_at_every_packet(original, tmp_path, codec, suffix):
    for first, false_keys in zip(range(15), itertools.cycle([False, True, False])):
        target = tmp_path / f"cut.{suffix}"
        check_seeks(original(codec, suffix), target, first, false_keys, np.linspace(0, 1, 30))


def test_mpeg_ps_guesses_wrong_stamps_after_a_seek(original, tmp_path):
    check_seeks(original("mpeg2", "mpg"), tmp_path / "cut.mpg", 13, False, np.linspace(0, 1, 36))


@pytest.mark.parametrize("name", ["xvid_cut.avi", "browser.webm", "stereo_then_5_1.ts"])
def test_clips_are_runs_of_the_frames_of_read_video(name):
    frames = read_video(VIDEOS / name)[0]
    dataset = ClipDataset(VIDEOS / name, num_frames=3, size=tuple(frames.shape[2:]))
    runs = [frames[:, start : start + 3] for start in range(frames.shape[1] - 2)]
    for index in range(20):
        clip = dataset.sample(index).clip
        assert any(torch.equal(clip, run) for run in runs), index


def test_a_recording_without_a_rate_is_measured():
    frames, fps = read_video(VIDEOS / "browser.webm")
    assert frames.shape[1] == 100 and float(fps) == pytest.approx(15, abs=0.1)
    dataset = ClipDataset(
        VIDEOS / "browser.webm", num_frames=90, size=tuple(frames.shape[2:]), cache_bytes=10**8
    )
    assert any(torch.equal(dataset.sample(index).clip, frames[:, -90:]) for index in range(40))


def test_a_row_of_jpegs_is_a_video(tmp_path):
    path = encode(tmp_path / "camera.mjpeg", numbered(5), "mjpeg", "yuvj420p")
    assert numbers(read_video(path)[0]) == list(range(5))
