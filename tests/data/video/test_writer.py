import resource
import threading
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from sgm.data import VideoWriter, read_video, write_video
from sgm.data.video.encoders import VideoEncoder
from sgm.data.video.formats import CONTAINERS, IMAGES
from sgm.errors import UserError
from tests.helpers.media import RGB, as_frames, copy, encode, hear, levels, noise, numbered, numbers, times
from tests.helpers.paths import VIDEOS

SUFFIXES = [".mp4", ".MOV", ".mkv", ".webm"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["red_bt709_limited.mp4", "red_bt601_full.mp4"])
def test_colour_survives_and_is_tagged(tmp_path, name, suffix):
    path = copy(VIDEOS / name, tmp_path / f"red{suffix}")
    assert np.abs(levels(read_video(path)[0]) - RGB).max() <= 3
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)


def test_colour_does_not_drift_over_generations(tmp_path):
    path = VIDEOS / "red_bt709_limited.mp4"
    for generation in range(4):
        path = copy(path, tmp_path / f"{generation}.mp4")
    assert np.abs(levels(read_video(path)[0]) - RGB).max() < 0.001


def test_mp4_is_what_browsers_play(tmp_path):
    path = copy(VIDEOS / "clean.mp4", tmp_path / "new folder" / "50%d: café.mp4")
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.profile, codec.pix_fmt) == ("h264", "High", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_odd_size_and_fractional_rate(tmp_path, suffix):
    frames, fps = read_video(copy(VIDEOS / "odd_85x49.webm", tmp_path / f"odd{suffix}"))
    assert (frames.shape, fps) == ((3, 14, 49, 85), Fraction(30000, 1001))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_variable_rate_is_kept(tmp_path, suffix):
    path = copy(VIDEOS / "variable_rate.mp4", tmp_path / f"uneven{suffix}")
    assert times(path) == pytest.approx(times(VIDEOS / "variable_rate.mp4"), abs=0.0005)
    with av.open(str(path)) as container:
        assert container.duration / av.time_base == pytest.approx(1.5, abs=0.001)


def test_frames_beyond_the_timestamps_follow_at_the_rate(tmp_path):
    with VideoWriter(tmp_path / "out.mp4", 10, timestamps=[5.0, 5.5]) as writer:
        writer.write(as_frames(numbered(4)))
    assert times(tmp_path / "out.mp4") == pytest.approx([0, 0.5, 0.6, 0.7])


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv"])
def test_pixel_aspect_is_kept(tmp_path, suffix):
    with av.open(str(copy(VIDEOS / "wide_pixels.mp4", tmp_path / f"wide{suffix}"))) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.width, stream.display_aspect_ratio) == (96, 2)


def test_sound_is_copied_bit_for_bit(tmp_path):
    def packets(path):
        with av.open(str(path)) as container:
            return [(packet.pts, bytes(packet)) for packet in container.demux(audio=0)]

    source = VIDEOS / "audio_first_café_视频.mp4"
    assert packets(copy(source, tmp_path / "out.mp4")) == packets(source)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("name", "codec"), [("in.ts", "aac"), ("in.avi", "pcm_s16le"), ("in.mkv", "libopus")]
)
def test_sound_stays_in_step_in_any_container(tmp_path, name, codec, suffix):
    source = encode(tmp_path / name, numbered(24), sound=codec)
    path = copy(source, tmp_path / f"out{suffix}")
    start, seconds, pitch = hear(path)
    assert abs(start - times(path)[0]) < 0.05 and abs(seconds - 1) < 0.06 and abs(pitch - 440) < 2
    assert numbers(read_video(path)[0]) == list(range(24))


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_tags_that_are_not_utf8(tmp_path, suffix):
    def tag(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "caf?!"
        stream.metadata["handler_name"] = "caf?!"

    source = encode(tmp_path / f"in{suffix}", numbered(24), sound="aac", setup=tag)
    assert b"caf?!" in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(b"caf?!", "café!".encode("latin-1")))
    path = copy(source, tmp_path / "out.mp4")
    frames, fps = read_video(path)
    assert numbers(frames) == list(range(24)) and abs(hear(path)[2] - 440) < 2
    assert type(fps) is Fraction


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("codec", ["ac3", "aac"])
def test_sound_whose_channels_change(tmp_path, codec, suffix):
    def seconds(path):
        with av.open(str(path)) as container:
            return sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))

    source = VIDEOS / "stereo_then_5_1.ts"
    if codec == "aac":
        parts = (
            encode(tmp_path / "part.ts", numbered(5), fps=5, sound="aac", layout=layout)
            for layout in ("stereo", "5.1")
        )
        (source := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    path = copy(source, tmp_path / f"out{suffix}")
    assert len(times(path)) == 10 and seconds(path) == pytest.approx(seconds(source), abs=0.05)


def test_an_animation_has_no_sound_to_keep(tmp_path):
    assert times(copy(VIDEOS / "animated.webp", tmp_path / "out.mp4")) == pytest.approx(np.arange(6) / 10)


def test_sound_stops_with_a_shortened_picture(tmp_path):
    source = encode(tmp_path / "in.mp4", numbered(48), sound="aac")
    assert hear(copy(source, tmp_path / "out.mp4", max_frames=12))[1] == pytest.approx(0.5, abs=0.03)


def test_sound_runs_on_across_a_splice(tmp_path):
    part = encode(tmp_path / "part.ts", numbered(24), sound="aac").read_bytes()
    (tmp_path / "joined.ts").write_bytes(2 * part)
    assert hear(copy(tmp_path / "joined.ts", tmp_path / "out.mp4"))[1] == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("size", [(32, 48), (17, 3), (1, 1)])
def test_lossless(tmp_path, suffix, size):
    pixels = noise(3, *size)
    write_video(tmp_path / f"out{suffix}", as_frames(pixels), 24, lossless=True)
    assert np.array_equal(levels(read_video(tmp_path / f"out{suffix}")[0]).round(), pixels)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".bmp", ".TIFF"])
def test_still_image(tmp_path, suffix):
    write_video(tmp_path / f"out{suffix}", as_frames(noise(1)), 24)
    assert np.array_equal(Image.open(tmp_path / f"out{suffix}"), noise(1)[0])


def test_other_float_types_and_values_out_of_range(tmp_path):
    frames = torch.tensor([-3.0, 0.5, 3.0], dtype=torch.bfloat16, requires_grad=True).view(3, 1, 1, 1)
    write_video(tmp_path / "out.png", frames, 24)
    assert Image.open(tmp_path / "out.png").getpixel((0, 0)) == (0, 191, 255)


def frames_with(value):
    frames = torch.zeros(3, 4, 16, 16)
    frames[1, 2, 3, 4] = value
    return frames


@pytest.mark.parametrize(
    ("name", "options", "chunks", "cause"),
    [
        ("out.mp4", {}, [frames_with(0), frames_with(torch.nan)], "Frame 6 .* non-finite"),
        ("out.mp4", {}, [frames_with(-torch.inf)], "Frame 2 .* non-finite"),
        ("out.mp4", {}, [frames_with(0), torch.zeros(3, 1, 8, 8)], "changed size"),
        ("out.mp4", {}, [torch.zeros(1, 3, 4, 16, 16)], r"shape \[3, T, H, W\]"),
        ("out.mp4", {}, [frames_with(0).byte()], "must be floats"),
        ("out.mp4", {}, [torch.zeros(3, 1, 2, 40000)], "above the limit"),
        ("out.mp4", {}, [torch.zeros(3, 1, 2, 20000)], "Cannot encode"),
        ("out.webp", {}, [torch.zeros(3, 1, 2, 20000)], "Cannot encode"),
        ("out.mp4", {}, [], "no frames"),
        ("out.mp4", {"audio_from": "missing.mp4"}, [frames_with(0)], "does not exist"),
        ("out.png", {}, [frames_with(0)], "only one frame"),
        ("out.jpg", {"lossless": True}, [], "cannot be lossless"),
        ("out.webm", {"pixel_aspect": 2}, [], "pixel aspect"),
        ("out.png", {"pixel_aspect": 2}, [], "pixel aspect"),
        ("out.doc", {}, [], r"End it in one of \.mp4"),
    ],
)
def test_a_refusal_leaves_the_old_file(tmp_path, name, options, chunks, cause):
    (tmp_path / name).write_text("old")
    with pytest.raises(UserError, match=cause), VideoWriter(tmp_path / name, 24, **options) as writer:
        for frames in chunks:
            writer.write(frames)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_interruption_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), VideoWriter(tmp_path / "out.mp4", 24) as writer:
        writer.write(as_frames(noise(60)))
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "count"),
    [
        *((suffix, 3) for suffix in CONTAINERS),
        *((suffix, 1) for suffix in IMAGES),
        (".mp4", 90),
        (".mkv", 90),
    ],
)
def test_a_disk_that_takes_no_more_leaves_the_old_file(tmp_path, suffix, count):
    path, frames = tmp_path / f"out{suffix}", as_frames(noise(count))
    write_video(path, frames, 24)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (len(old) // 2, len(old) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(UserError, match=rf"Cannot write .*out\{suffix}"):
                write_video(path, frames, 24)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_encoding_lags_by_a_bounded_amount(tmp_path, monkeypatch):
    gate, real = threading.Event(), VideoEncoder.encode
    monkeypatch.setattr(VideoEncoder, "encode", lambda *args: gate.wait(30) and real(*args))
    frames = as_frames(numbered(3))
    with VideoWriter(tmp_path / "out.mp4", 24) as writer:
        writer.write(frames[:, :1])
        writer.write(frames[:, 1:2])
        third = threading.Thread(target=writer.write, args=[frames[:, 2:]])
        third.start()
        third.join(0.2)
        was_held_back = third.is_alive()
        gate.set()
        third.join()
    assert was_held_back and numbers(read_video(tmp_path / "out.mp4")[0]) == [0, 1, 2]
