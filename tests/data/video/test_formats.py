"""Depths, codecs and alpha, as FFmpeg's decoders give them back."""

from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from sgm.data import ColorTags, VideoWriter, read_video, write_video
from sgm.errors import UserError
from tests.helpers.media import as_frames, decoded, float_planes, noise, planes, stored_as

PQ = ColorTags(9, 16)
LINEAR = ColorTags(1, 8)


def deep_noise(bits, channels=3, count=2):
    """Levels `[T, H, W, channels]`, and the frames that stand for them."""
    levels = np.random.default_rng(0).integers(0, 2**bits, (count, 18, 34, channels))
    return levels, torch.tensor(levels).permute(3, 0, 1, 2) / (2**bits - 1) * 2 - 1


def flat(colour, size=(32, 48)):
    return (torch.tensor(colour) * 2 - 1).view(-1, 1, 1, 1).expand(-1, 2, *size)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.mp4", {"bit_depth": 10}, ("h264", "yuv420p10le")),
        ("a.mp4", {"codec": "hevc"}, ("hevc", "yuv420p")),
        ("a.mp4", {"codec": "hevc", "bit_depth": 10}, ("hevc", "yuv420p10le")),
        ("a.mp4", {"source_depth": 10}, ("h264", "yuv420p")),
        ("a.mp4", {"color_tags": PQ}, ("h264", "yuv420p10le")),
        ("a.webm", {"source_depth": 10}, ("vp9", "yuv420p")),
        ("a.mov", {"codec": "prores"}, ("prores", "yuv422p10le")),
        ("a.mov", {"source_depth": 16}, ("h264", "yuv420p10le")),
        ("a.mkv", {"source_depth": 10}, ("h264", "yuv420p10le")),
        ("a.mkv", {"source_depth": 10, "bit_depth": 8}, ("h264", "yuv420p")),
        ("a.mkv", {"source_depth": 10, "lossless": True}, ("ffv1", "gbrp10le")),
        ("a.mkv", {"source_depth": 16}, ("ffv1", "gbrp16le")),
        ("a.png", {"source_depth": 10}, ("png", "rgb48be")),
        ("a.tif", {"source_depth": 32}, ("tiff", "rgb48le")),
        ("a.bmp", {"source_depth": 16}, ("bmp", "bgr24")),
        ("a.exr", {}, ("exr", "gbrpf16le")),
        ("a.exr", {"source_depth": 32}, ("exr", "gbrpf32le")),
    ],
)
def test_the_codec_and_the_depth(tmp_path, name, options, expected):
    with VideoWriter(tmp_path / name, 24, **options) as writer:
        writer.write(as_frames(noise(1)))
    assert stored_as(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "bits", "channels"),
    [
        ("a.png", 16, 3),
        ("a.png", 16, 4),
        ("a.png", 8, 4),
        ("a.tif", 16, 3),
        ("a.tif", 16, 4),
        ("a.tif", 8, 4),
        ("a.mp4", 10, 3),
        ("a.mkv", 8, 4),
        ("a.mkv", 10, 4),
        ("a.mkv", 12, 3),
        ("a.mkv", 16, 4),
    ],
)
def test_every_level_is_stored(tmp_path, name, bits, channels):
    levels, frames = deep_noise(bits, channels, count=1)
    write_video(tmp_path / name, frames, 24, lossless=True, bit_depth=bits)
    (frame,) = decoded(tmp_path / name)
    assert np.array_equal(frame.to_ndarray(format="rgba" if bits == 8 else None), levels[0])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_pillow_sees_straight_alpha(tmp_path, suffix):
    levels, frames = deep_noise(8, 4, count=1)
    write_video(tmp_path / f"a{suffix}", frames, 24)
    assert np.array_equal(Image.open(tmp_path / f"a{suffix}"), levels[0])


@pytest.mark.parametrize("tags", [None, PQ])
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "h264"), ("a.mp4", "hevc"), ("a.mov", "prores")])
def test_ten_bits_have_the_matrix_and_tags_of_their_primaries(tmp_path, name, codec, tags):
    colour = 0.9, 0.7, 0.2
    red, green, blue = colour
    write_video(tmp_path / name, flat(colour), 24, codec=codec, bit_depth=10, color_tags=tags)
    of_red, of_blue = (0.2627, 0.0593) if tags else (0.2126, 0.0722)
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    cb, cr = (blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red)
    frame = decoded(tmp_path / name)[0]
    means = [plane.mean() for plane in planes(frame)]
    assert means == pytest.approx([64 + 876 * luma, 512 + 896 * cb, 512 + 896 * cr], abs=1)
    stated = frame.color_primaries, frame.color_trc, frame.colorspace
    assert stated == ((9, 16, 9) if tags else (1, 1, 1))


@pytest.mark.parametrize(
    ("colour", "expected"),
    [
        ((0.0, 0.0, 0.0), (64, 512, 512)),
        ((1.0, 1.0, 1.0), (940, 512, 512)),
        ((1.0, 0.0, 0.0), (250, 409, 960)),
        ((1.0, 1.0, 0.0), (877, 64, 553)),
        ((1.0, 1.0, 1.0, 1.0), (940, 512, 512, 4095)),  # ProRes 4444 is decoded at 12 bits
    ],
)
def test_ten_bits_have_the_nominal_levels(tmp_path, colour, expected):
    write_video(tmp_path / "a.mov", flat(colour), 24, codec="prores")
    stored = [np.median(plane) for plane in planes(decoded(tmp_path / "a.mov")[0])]
    to_ten_bits = [4, 4, 4, 1] if len(colour) == 4 else 1
    assert np.divide(stored, to_ten_bits) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize(
    ("bits", "color_range", "black", "white"),
    [(10, 1, 64, 940), (10, 0, 64, 940), (12, 1, 256, 3760), (10, 2, 0, 1023)],
)
def test_nominal_levels_are_read_as_black_and_white(tmp_path, bits, color_range, black, white, size):
    lumas = black, (black + white) // 2, white
    with av.open(str(tmp_path / "a.mkv"), "w") as output:
        stream = output.add_stream("ffv1", 24, width=16, height=16, pix_fmt=f"yuv420p{bits}le")
        stream.codec_context.color_range = color_range
        for luma in lumas:
            frame = av.VideoFrame(16, 16, stream.pix_fmt)
            for plane, level in zip(frame.planes, (luma, 2**bits // 2, 2**bits // 2), strict=True):
                plane.update(np.full(plane.buffer_size // 2, level, "<u2").tobytes())
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    frames, _ = read_video(tmp_path / "a.mkv", size=size)
    expected = (torch.tensor(lumas) - black) / (white - black) * 2 - 1
    assert (frames - expected.view(3, 1, 1)).abs().max() < 1e-4


def test_ten_bits_hold_what_eight_do_not(tmp_path):
    ramp = torch.linspace(0, 0.1, 256).expand(3, 1, 16, 256)  # 13 levels of 8 bits
    write_video(tmp_path / "a.mov", ramp, 24, codec="prores")
    assert len(np.unique(planes(decoded(tmp_path / "a.mov")[0])[0])) > 40


@pytest.mark.parametrize(("name", "decoder"), [("a.mov", "prores"), ("a.webm", "libvpx-vp9")])
def test_alpha_in_lossy_video(tmp_path, name, decoder):
    frames = flat((0.8, 0.4, 0.2, 0.25)).clone()
    frames[3, :, :, 32:] = 1
    write_video(tmp_path / name, frames, 24)
    rgba = decoded(tmp_path / name, decoder)[0].to_ndarray(format="rgba").astype(int)
    assert np.abs(rgba[8, 8] - (204, 102, 51, 64)).max() <= 2
    assert rgba[8, 44, 3] == 255


def test_exr_holds_premultiplied_light(tmp_path):
    write_video(tmp_path / "a.exr", flat((1.0, 0.5, 0.0, 0.5))[:, :1], 24)
    assert float_planes(tmp_path / "a.exr")[0, 0] == pytest.approx([0.5, 0.21404 / 2, 0, 0.5], rel=2**-11)


def test_linear_values_are_not_clipped(tmp_path):
    light = (-0.25, 0.18, 900.0)
    write_video(tmp_path / "a.exr", flat(light)[:, :1], 24, bit_depth=32, color_tags=LINEAR)
    assert float_planes(tmp_path / "a.exr")[0, 0] == pytest.approx(light, abs=1e-7)


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "hevc"), ("a.mov", "prores"), ("a.mkv", "hevc")])
def test_odd_sizes_and_wide_pixels(tmp_path, name, codec):
    with VideoWriter(tmp_path / name, "30000/1001", pixel_aspect=2, codec=codec) as writer:
        writer.write(flat((0.5, 0.5, 0.5), (33, 47)))
    with av.open(str(tmp_path / name)) as container:
        stream = container.streams.video[0]
        assert [(frame.height, frame.width) for frame in container.decode(stream)] == 2 * [(33, 47)]
        assert (stream.average_rate, stream.sample_aspect_ratio) == (Fraction(30000, 1001), 2)


@pytest.mark.parametrize(
    ("name", "channels", "options", "cause"),
    [
        ("a.mp4", 4, {}, r"a\.mp4 cannot hold alpha\. Name it \.mov or \.mkv or \.webm or \.png"),
        ("a.jpg", 4, {}, "cannot hold alpha"),
        ("a.mov", 4, {"codec": "h264"}, "cannot have `codec='h264'` and hold alpha"),
        ("a.mp4", 3, {"codec": "prores"}, r"Name it \.mov"),
        ("a.mp4", 3, {"codec": "divx"}, "Choose h264, hevc"),
        ("a.mp4", 3, {"bit_depth": 16}, r"Name it \.mkv or \.png"),
        ("a.webm", 3, {"bit_depth": 10}, r"Name it \.mp4"),
        ("a.png", 3, {"bit_depth": 10}, "cannot have `bit_depth=10`"),
        ("a.mov", 3, {"codec": "prores", "lossless": True}, "cannot be lossless and"),
        ("a.tif", 3, {"color_tags": PQ}, "cannot keep PQ values"),
        ("a.png", 3, {"color_tags": LINEAR}, r"cannot keep linear values\. Name it \.exr"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, name, channels, options, cause):
    with pytest.raises(UserError, match=cause):
        write_video(tmp_path / name, torch.zeros(channels, 1, 16, 16), 24, **options)
    assert not list(tmp_path.iterdir())
