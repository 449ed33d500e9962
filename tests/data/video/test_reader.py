import os
import shutil
import struct
import threading
import time
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from sgm.data import VideoReader, read_video
from sgm.data.video import reader
from sgm.errors import UserError
from tests.helpers.media import RGB, encode, levels, noise, numbered, numbers, shown
from tests.helpers.paths import VIDEOS

CLEAN = VIDEOS / "clean.mp4"
FFMPEG_ROUNDING = 3.001  # its quick conversion to RGB is up to three levels too dark
CONTAINERS = {
    "h264.mp4": ("libx264", "yuv420p"),
    "prores.mov": ("prores", "yuv422p10le"),
    "h264.mkv": ("libx264", "yuv420p"),
    "vp9.webm": ("libvpx-vp9", "yuv420p"),
    "h264.avi": ("libx264", "yuv420p"),
    "mjpeg.avi": ("mjpeg", "yuvj420p"),
    "h264.ts": ("libx264", "yuv420p"),
    "mpeg2.ts": ("mpeg2video", "yuv420p"),
    "palette.gif": ("gif", "rgb8"),
}


def pixels(path, **options):
    return levels(read_video(path, **options)[0])


def test_clean_file():
    frames, fps = read_video(CLEAN)
    assert (frames.shape, frames.dtype, fps) == ((3, 18, 64, 96), torch.float32, 24)
    assert frames.min() == -1 and frames.max() == 1
    assert np.abs(levels(frames) - shown(CLEAN)).max() <= FFMPEG_ROUNDING


def test_phone_portrait_is_turned_anticlockwise():
    assert np.array_equal(pixels(VIDEOS / "phone portrait.MOV"), np.rot90(pixels(CLEAN), axes=(1, 2)))


@pytest.mark.parametrize("name", ["red_bt709_limited.mp4", "red_bt601_full.mp4"])
@pytest.mark.parametrize("size", [None, 32])
def test_colour_matrix_and_range(name, size):
    assert np.abs(pixels(VIDEOS / name, size=size) - RGB).max() <= 3


def test_ten_bits_are_kept():
    ramp = pixels(VIDEOS / "ramp_10bit.mkv")
    assert len(np.unique(ramp)) > 256
    assert np.abs(ramp - shown(VIDEOS / "ramp_10bit.mkv")).max() <= FFMPEG_ROUNDING


def test_ten_bit_chroma_is_taken_from_where_the_stream_places_it(tmp_path):
    path = encode(tmp_path / "edges.mp4", noise(1), pix_fmt="yuv420p10le", x264opts="chromaloc=0")
    left, centre = (shown(path, f"scale=in_chroma_loc={place}") for place in ("left", "center"))
    assert np.abs(pixels(path) - left).max() <= 4  # FFmpeg's rounding to 8 bits
    assert np.abs(pixels(path) - centre).max() > 20


def test_odd_size_without_a_frame_count():
    frames, fps = read_video(VIDEOS / "odd_85x49.webm")
    assert (frames.shape, fps) == ((3, 14, 49, 85), Fraction(30000, 1001))
    assert np.abs(levels(frames) - shown(VIDEOS / "odd_85x49.webm")).max() <= FFMPEG_ROUNDING


def test_variable_rate_is_sampled_by_timestamp():
    with VideoReader(VIDEOS / "variable_rate.mp4") as video:
        frames = torch.cat(list(video.chunks(7)), dim=1)
    assert video.timestamps == pytest.approx([tick / 24 for tick in [*range(12), *range(12, 36, 3)]])
    resampled, fps = read_video(VIDEOS / "variable_rate.mp4", fps=8)
    assert fps == 8 and torch.equal(resampled, frames[:, [0, 3, 6, 9, *range(12, 20)]])


def test_sound_as_the_first_stream():
    assert np.array_equal(pixels(VIDEOS / "audio_first_café_视频.mp4"), pixels(CLEAN))


def test_grey_still():
    grey = np.asarray(Image.open(VIDEOS / "still_gray.png"))
    assert np.array_equal(pixels(VIDEOS / "still_gray.png").round(), np.stack([grey] * 3, axis=-1)[None])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut_short.mp4", "cut short.*18 frames"),
        ("audio_only.mp4", "no video stream"),
        ("no_index.mp4", "no index"),
        ("missing.mp4", "does not exist"),
    ],
)
def test_unreadable_files(name, cause):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        VideoReader(VIDEOS / name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7799\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not a video"),
    ],
)
def test_files_that_are_not_videos(tmp_path, content, cause):
    (tmp_path / "clip.mp4").write_bytes(content)
    with pytest.raises(UserError, match=f"clip.mp4.*{cause}"):
        read_video(tmp_path / "clip.mp4")


@pytest.mark.parametrize("name", CONTAINERS)
def test_containers_whole_and_cut_short(tmp_path, name):
    path = encode(tmp_path / name, numbered(30), *CONTAINERS[name], fps=25)
    with VideoReader(path) as video:
        frames = torch.cat(list(video.chunks(8)), dim=1)
    assert numbers(frames) == list(range(30))
    assert video.info.fps == 25 and video.timestamps == pytest.approx(np.arange(30) / 25)
    assert np.abs(levels(frames) - shown(path)).max() <= FFMPEG_ROUNDING

    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 + 1])
    with pytest.raises(UserError, match="cut short"):
        read_video(path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".gif", ".bmp", ".tif", ".avif", ".heic"])
def test_half_an_image(tmp_path, suffix):
    path = tmp_path / f"half{suffix}"
    Image.fromarray(noise(1, 64, 64)[0]).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match="cut short"):
        read_video(path)


def test_damage_in_the_middle_is_raised_from_the_thread(tmp_path):
    path = encode(tmp_path / "holes.mp4", noise(36))
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4000] = bytes(4000)
    path.write_bytes(data)
    with VideoReader(path) as video, pytest.raises(UserError, match=r"holes\.mp4 is damaged"):
        list(video.chunks(4))
    assert 0 < len(video.timestamps) < 36


@pytest.mark.parametrize("claimed", [3, 500])
def test_wrong_frame_count_in_a_whole_file(tmp_path, claimed):
    path = encode(tmp_path / "miscounted.avi", numbered(20), "mjpeg", "yuvj420p")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, claimed)
    path.write_bytes(data)
    with VideoReader(path) as video:
        assert video.info.frames == claimed
        assert numbers(torch.cat(list(video.chunks(8)), dim=1)) == list(range(20))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_display_matrix(tmp_path, degrees, mirror):
    def orient(stream):
        stream.set_display_rotation(degrees, hflip=mirror)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = encode(tmp_path / "turned.mp4", noise(2), setup=orient)
    filters = ["transpose=cclock"] * (degrees // 90) + ["hflip"] * mirror
    assert np.abs(pixels(path) - shown(path, *filters)).max() <= FFMPEG_ROUNDING
    with VideoReader(path) as video:
        assert video.info.pixel_aspect == (Fraction(3, 4) if degrees % 180 else Fraction(4, 3))


def test_slanted_display_matrix_is_refused(tmp_path):
    path = encode(tmp_path / "slanted.mp4", noise(2), setup=lambda stream: stream.set_display_rotation(30))
    with pytest.raises(UserError, match="only quarter turns"):
        read_video(path)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff"])
@pytest.mark.parametrize("with_profile", [False, True])
def test_exif_orientation(tmp_path, suffix, with_profile):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() if with_profile else b""
    for orientation in range(1, 9):
        path, exif = tmp_path / f"{orientation}{suffix}", Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(noise(1)[0]).save(path, exif=exif, icc_profile=profile, lossless=True, subsampling=0)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
        assert np.abs(pixels(path)[0] - expected).max() <= FFMPEG_ROUNDING, orientation


def test_size_and_clock_that_change_mid_stream(tmp_path):
    first = encode(tmp_path / "a.ts", numbered(12))
    second = encode(tmp_path / "b.ts", numbered(24, 64, 96)[12:])
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    with VideoReader(tmp_path / "joined.ts") as video:
        frames = torch.cat(list(video.chunks(5)), dim=1)
    assert frames.shape[2:] == (32, 48) and numbers(frames) == list(range(24))
    assert video.timestamps == pytest.approx(np.arange(24) / 24)


@pytest.mark.parametrize("with_video", [True, False])
def test_cover_art_is_not_the_video(tmp_path, with_video):
    path = tmp_path / "covered.mp4"
    source = VIDEOS / ("clean.mp4" if with_video else "audio_only.mp4")
    with av.open(str(path), "w") as output, av.open(str(source)) as original:
        cover = output.add_stream("png", width=200, height=200, pix_fmt="rgb24")
        cover.disposition = av.stream.Disposition.attached_pic
        copy = output.add_stream_from_template(original.streams[0])
        output.mux(cover.encode(av.VideoFrame.from_ndarray(noise(1, 200, 200)[0])) + cover.encode(None))
        for packet in original.demux():
            packet.stream = copy
            output.mux(packet if packet.size else [])
    if with_video:
        assert np.array_equal(pixels(path), pixels(CLEAN))
    else:
        with pytest.raises(UserError, match="no video stream"):
            read_video(path)


def test_colours_that_cannot_be_converted_are_named():
    with pytest.raises(UserError, match=r"ycgco\.mp4 has colours.*YCgCo"):
        read_video(VIDEOS / "ycgco.mp4")


def test_animation_without_a_stated_rate(tmp_path):
    first, *rest = map(Image.fromarray, numbered(3))
    first.save(tmp_path / "animated.png", save_all=True, append_images=rest, duration=100)
    frames, fps = read_video(tmp_path / "animated.png")
    assert (numbers(frames), fps) == ([0, 1, 2], 10)


def test_frame_folder_in_natural_order(tmp_path):
    for index, picture in enumerate(numbered(12)):
        Image.fromarray(picture).save(tmp_path / f"100% frame{index}.png")
    (tmp_path / "._100% frame3.png").write_bytes(b"resource fork")
    frames, fps = read_video(tmp_path)
    assert (numbers(frames), fps) == (list(range(12)), 25)
    frames, fps = read_video(tmp_path, fps=10)
    assert (numbers(frames), fps) == (list(range(12)), 10)

    Image.fromarray(noise(1, 8, 8)[0]).save(tmp_path / "100% frame12.png")
    with pytest.raises(UserError, match=r"frame12\.png differs in size"):
        read_video(tmp_path)
    with pytest.raises(UserError, match="not a folder of numbered frames"):
        read_video(VIDEOS)


@pytest.mark.parametrize(
    "name", ["take:1.mp4", 'it\'s "50%d".MP4', "%03d*.jpg", "-ビデオ.mp4", "caf\udce9.mp4"]
)
def test_awkward_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(noise(1, 64, 96)[0]).save("plain.jpg")
    original = "plain.jpg" if name.endswith(".jpg") else CLEAN
    assert np.array_equal(pixels(shutil.copy(original, name)), pixels(original))


def test_resizing_and_cropping(tmp_path):
    image = Image.fromarray(noise(1, 8, 12)[0]).resize((192, 128), Image.Resampling.BICUBIC)
    image.save(tmp_path / "smooth.png")
    expected = np.asarray(image.resize((48, 32), Image.Resampling.BICUBIC))
    assert np.abs(pixels(tmp_path / "smooth.png", size=32)[0] - expected).mean() < 1
    assert np.abs(pixels(tmp_path / "smooth.png", size=(32, 20))[0] - expected[:, 14:34]).mean() < 1
    assert pixels(VIDEOS / "phone portrait.MOV", size=32).shape == (18, 48, 32, 3)
    with VideoReader(VIDEOS / "wide_pixels.mp4", size=32) as video:
        assert (video.info.width, video.info.pixel_aspect) == (64, 1)


def test_fields_of_interlaced_video_blend_when_shrunk(tmp_path):
    combed = np.zeros((12, 128, 96, 3), np.uint8)
    combed[:, ::2] = 255
    path = encode(tmp_path / "fields.ts", combed, x264opts="tff=1")
    assert np.abs(pixels(path, size=24)[:, 2:-2] - 127.5).max() < 5


@pytest.mark.parametrize(
    ("fps", "expected"),
    [(12, [0, 2, 4, 6, 8]), (48, [0, 0, 1, 1, 2]), ("24/1", [0, 1, 2, 3, 4]), (18.0, [0, 1, 3, 4, 5])],
)
def test_rate_and_frame_limit(tmp_path, fps, expected):
    path = encode(tmp_path / "rounded_stamps.mkv", numbered(24))
    with VideoReader(path, fps=fps, max_frames=5) as video:
        assert numbers(torch.cat(list(video.chunks(2)), dim=1)) == expected
    assert video.info.frames == 5


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"size": 10**6},
        {"fps": 0},
        {"fps": "fast"},
        {"max_frames": 0},
        {"max_frames": 10**30},
    ],
)
def test_bad_options(options):
    with pytest.raises(UserError, match=next(iter(options))):
        VideoReader(CLEAN, **options)


@pytest.mark.parametrize(("width", "height"), [(16000, 16000), (40000, 8), (100000, 100000)])
def test_frames_above_the_limit_are_refused(tmp_path, width, height):
    data = bytearray((VIDEOS / "still_gray.png").read_bytes())
    struct.pack_into(">II", data, 16, width, height)
    struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(UserError, match="above the limit of 32768 pixels"):
        read_video(tmp_path / "huge.png")


def test_8k_is_within_the_limit(tmp_path):
    Image.new("L", (8192, 4320), 255).save(tmp_path / "8k.jpg")
    assert np.array_equal(pixels(tmp_path / "8k.jpg", size=135), np.full((1, 135, 256, 3), 255))


def test_decoding_runs_ahead_by_a_bounded_amount(tmp_path, monkeypatch):
    decoded, to_tensor = threading.Semaphore(0), reader.to_tensor
    monkeypatch.setattr(reader, "to_tensor", lambda pictures: (decoded.release(), to_tensor(pictures))[1])
    earlier = set(threading.enumerate())  # another test's read may still hang
    with VideoReader(encode(tmp_path / "long.mp4", numbered(40))) as video:
        next(video.chunks(2))
        assert all(decoded.acquire(timeout=30) for _ in range(3))
        time.sleep(0.1)
        assert not decoded.acquire(blocking=False) and len(video.timestamps) == 2
    assert not any(thread.name.startswith("video-reader") for thread in set(threading.enumerate()) - earlier)


def test_a_file_that_hangs_is_given_up(tmp_path):
    os.mkfifo(tmp_path / "hangs.mp4")  # opening it blocks, as on a dead network mount
    with pytest.raises(UserError, match=r"hangs\.mp4 gave no frames for 0\.1 s.*`timeout`"):
        VideoReader(tmp_path / "hangs.mp4", timeout=0.1)
    os.close(os.open(tmp_path / "hangs.mp4", os.O_WRONLY))


def test_a_read_that_hangs_later_is_given_up_and_lets_the_process_exit(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(reader, "to_tensor", lambda _: release.wait(30))
    earlier = set(threading.enumerate())
    with VideoReader(VIDEOS / "clean.mp4", timeout=1) as video, pytest.raises(UserError, match="no frames"):
        next(video.chunks(1))
    blocked = set(threading.enumerate()) - earlier
    assert blocked and all(thread.daemon for thread in blocked)
    release.set()
    for thread in blocked:
        thread.join()
