"""HDR, wide gamuts, profiles and untagged video are read as they are displayed."""

import io
import struct
from contextlib import closing
from functools import partial

import av
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image, ImageCms, PngImagePlugin

from sgm.data import ClipDataset, read_video
from sgm.data.video.opening import open_frames
from sgm.errors import UserError
from tests.helpers.media import conversions, encode, grey_video, levels, noise, spliced
from tests.helpers.paths import VIDEOS

PQ, HLG, SRGB = 16, 18, 13
COLOURS = np.array(
    [(32, 32, 32), (128, 128, 128), (180, 60, 40), (70, 170, 90), (60, 80, 180), (180, 150, 120)]
)
# From BT.2087, and from CSS Color 4.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
ADOBE_RGB = imagecodecs.cms_profile("adobergb")
SRGB_PROFILE = ImageCms.createProfile("sRGB")


def pixels(path, **options):
    return levels(read_video(path, **options)[0])


def bars(colours):
    """One 16x16 patch for each colour, in a row."""
    return np.asarray(colours)[None].repeat(16, 0).repeat(16, 1)


def patches(path):
    return pixels(path)[0, 8, 8::16]


def signal(light, transfer):
    """Encode BT.2020 light, in which 1 is reference white, by the inverses of BT.2100's displays."""
    if transfer == PQ:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        scene = 0.203 * light / (0.203 * light @ [[0.2627], [0.678], [0.0593]]) ** (1 / 6)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return light ** (1 / 2.4)


def wide(transfer):
    return signal((COLOURS / 255) ** 2.4 @ TO_BT2020.T, transfer)


def srgb_curve(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def sixteen_bits(values):
    return (bars(values) * 65535).round().astype(np.uint16)


def write_tagged(path, picture, transfer=2, primaries=2, matrix=9, stated_matrix=None, pix_fmt="yuv420p10le"):
    """Write 6 frames of a uint16 picture losslessly, with a key frame every 2."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", 24, {"qp": "0", "preset": "ultrafast", "g": "2"})
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = picture.shape[:2], pix_fmt
        context.color_trc, context.color_primaries = transfer, primaries
        context.colorspace = stated_matrix or matrix
        picture = (picture * (65280 / 65535)).round().astype(np.uint16)  # swscale's white, for level 940
        frame = av.VideoFrame.from_ndarray(picture, "rgb48le")
        frame = frame.reformat(format=pix_fmt, dst_colorspace=matrix, dst_color_range="MPEG")
        for frame.pts in range(6):
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(("transfer", "name"), [(PQ, "hdr"), (HLG, "hdr"), (1, "gamut")])
@pytest.mark.parametrize("tags", [{"primaries": 9}, {}, {"primaries": 9, "stated_matrix": 2}])
def test_bt2020_video_looks_as_its_sdr_original(tmp_path, transfer, name, tags, caplog):
    path = write_tagged(tmp_path / "a.mp4", sixteen_bits(wide(transfer)), transfer, **tags)
    assert np.abs(patches(path) - COLOURS).max() <= 3
    assert name in conversions(path) and not caplog.messages


@pytest.mark.full
@pytest.mark.parametrize("transfer", [PQ, HLG, 1])
def test_midtones_are_those_of_swscale(tmp_path, transfer):
    path = write_tagged(tmp_path / "a.mp4", sixteen_bits(wide(transfer)), transfer, 9)
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    expected = frame.to_ndarray(format="rgb48le", dst_color_trc=1, dst_color_primaries=1)[8, 8::16] / 257
    assert np.abs(patches(path) - expected).max() <= 3


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_highlights_are_compressed_and_not_clipped(tmp_path, transfer):
    greys = np.array([[203], [300], [500], [1000]]).repeat(3, 1) / 203
    shown = patches(write_tagged(tmp_path / "a.mp4", sixteen_bits(signal(greys, transfer)), transfer, 9))[
        :, 1
    ]
    assert 0.86 * 255 < shown[0] < 0.96 * 255 and np.diff(shown).min() > 4


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_reading_seeking_and_training_agree(tmp_path, cache_bytes):
    path = write_tagged(tmp_path / "a.mp4", sixteen_bits(wide(HLG)), HLG, 9, stated_matrix=2)
    whole, _ = read_video(path, size=8)
    assert torch.equal(read_video(path, size=8, start=4 / 24)[0], whole[:, 4:])
    dataset = ClipDataset(path, num_frames=2, size=(8, 48), cache_bytes=cache_bytes)
    assert torch.equal(dataset.sample(0).clip, whole[:, :2])


@pytest.mark.parametrize(
    ("size", "matrix"), [((16, 1280), 1), ((578, 16), 1), ((576, 16), 5), ((16, 1278), 5)]
)
def test_untagged_video_takes_the_matrix_of_its_size(tmp_path, size, matrix):
    picture = np.full((*size, 3), np.array([40, 180, 60]) * 257, np.uint16)
    path = write_tagged(tmp_path / "a.mp4", picture, matrix=matrix, stated_matrix=2, pix_fmt="yuv420p")
    assert np.abs(pixels(path).round() - (40, 180, 60)).max() <= 2
    assert conversions(path) == (("matrix",) if matrix == 1 else ())


def test_wide_jpeg_stays_bt601(tmp_path):
    Image.new("RGB", (1280, 16), (40, 180, 60)).save(tmp_path / "a.mjpeg", "JPEG")
    assert np.abs(pixels(tmp_path / "a.mjpeg") - (40, 180, 60)).max() <= 2
    assert not conversions(tmp_path / "a.mjpeg")


@pytest.mark.parametrize("tag", [1, 5, 6])
def test_ordinary_video_is_not_converted(tmp_path, tag):
    path = write_tagged(tmp_path / "a.mp4", sixteen_bits(COLOURS / 255), tag, tag, 5, pix_fmt="yuv420p")
    assert np.abs(patches(path) - COLOURS).max() <= 2 and not conversions(path)


def test_logarithmic_video_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.mp4 has logarithmic"):
        read_video(write_tagged(tmp_path / "a.mp4", sixteen_bits(COLOURS / 255), 9))


@pytest.mark.parametrize(
    ("later", "name"),
    [({"transfer": HLG, "primaries": 9}, "hdr"), ({"matrix": 1, "stated_matrix": 2}, "matrix")],
)
def test_tags_that_change_midway(tmp_path, later, name):
    colours, tag = sixteen_bits(COLOURS / 255), 6 if name == "hdr" else 2
    first = write_tagged(tmp_path / "1.ts", colours, tag, tag, matrix=6, stated_matrix=tag)
    tall = (sixteen_bits(wide(HLG)) if name == "hdr" else colours).repeat(37, 0)
    second = write_tagged(tmp_path / "2.ts", tall, **later)
    (path := tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert np.abs(pixels(path)[:, 8, 8::16] - COLOURS).max() <= 3
    assert set(conversions(path)) == {name, "levels"} and conversions(path, max_frames=2) == ("levels",)


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("suffix", [".ts", ".mkv", ".mp4"])
@pytest.mark.parametrize("transfers", [(None, HLG), (PQ, None), (None, PQ, None)])
def test_an_untagged_part_takes_no_tags_from_another(tmp_path, transfers, suffix, codec):
    path, parts = spliced(tmp_path / f"a{suffix}", *transfers, codec=codec)
    alone = np.concatenate([pixels(part) for part in parts])
    assert np.abs(alone[0] - alone[4]).max() > 20
    assert np.array_equal(pixels(path), alone)
    assert np.array_equal(pixels(path, start=4 / 24), alone[4:])
    with closing(open_frames(path)) as video:  # back and forth, as training goes
        for index in (5, 1, 5):
            frame = next(each for each in video.frames(index / 24) if each.end > (index + 0.5) / 24)
            assert frame.item.frame.color_trc == (transfers[index // 4] or 2)


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("transfers", [(2, PQ), (PQ, 2)])
def test_reordered_frames_keep_their_own_tags(tmp_path, codec, transfers):
    options = {"x265-params": "log-level=none:cutree=0"} if codec == "libx265" else {"bf": "2"}
    pictures = noise(1).repeat(16, 0)
    parts = []
    for transfer in transfers:
        tag = partial(lambda value, stream: setattr(stream.codec_context, "color_trc", value), transfer)
        parts.append(encode(tmp_path / f"{transfer}.ts", pictures, codec, setup=tag, **options))
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert np.array_equal(pixels(path), np.concatenate([pixels(part) for part in parts]))


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_tags_that_only_the_container_states_hold(tmp_path, suffix):
    plain, _ = spliced(tmp_path / "plain.ts", None)
    with av.open(str(plain)) as source, av.open(str(tmp_path / f"a{suffix}"), "w") as output:
        stream = output.add_stream_from_template(source.streams[0])
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = PQ, 9, 9
        for packet in (each for each in source.demux() if each.size):
            packet.stream = stream
            output.mux(packet)
    assert conversions(tmp_path / f"a{suffix}") == ("hdr",)


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
@pytest.mark.parametrize("color_range", [0, 1, 2])  # no tag, limited, full
def test_grey_follows_its_range_tag(tmp_path, bits, color_range):
    black, white = (16 << bits - 8, 235 << bits - 8) if color_range == 1 else (0, 2**bits - 1)
    samples = [*np.linspace(0, 2**bits - 1, 14).astype(int), black, white]
    path = grey_video(tmp_path / "a.mkv", samples, bits, color_range)
    expected = 255 * ((np.array(samples) - black) / (white - black)).clip(0, 1)
    assert np.abs(pixels(path) - expected[:, None]).max() <= (0.501 if bits == 8 else 0.01)
    assert conversions(path) == (("range",) if color_range == 1 or bits in (10, 12) else ())
    flat = grey_video(tmp_path / "white.mkv", [white] * 16, bits, color_range)
    assert np.abs(pixels(flat, size=8) - 255).max() < 0.01


def test_dolby_vision_needs_a_picture_that_others_can_show(tmp_path):
    # The shortest RPU: its header, two pivots for each channel, and a line between them.
    header = "000010" + "00000010010" + 8 * "0" + "1000" + "000011000" + "011" + "011011" + "00101" + "000001"
    bits = header + "00111" + 3 * ("1" + 10 * "0" + 10 * "1") + "11" + 3 * ("110" + 2 * 24 * "1")
    bits += "0" * (-len(bits) % 8)
    rpu = b"\0\0\1\x7c\x01\x19" + int(bits, 2).to_bytes(len(bits) // 8) + b"CRC?\x80"

    def write(transfer):
        options = {"x265-params": f"log-level=none:transfer={transfer}"}
        path = encode(tmp_path / "a.hevc", noise(1), "libx265", "yuv420p10le", **options)
        path.write_bytes(path.read_bytes() + rpu)
        return path

    assert "hdr" in conversions(write(HLG))  # as an iPhone records it
    with pytest.raises(UserError, match=r"a\.hevc is Dolby Vision"):
        read_video(write(2))


@pytest.mark.parametrize("suffix", [".png", ".avif", ".heic"])
@pytest.mark.parametrize(("primaries", "transfer"), [(9, PQ), (9, HLG), (12, SRGB)])
def test_photos_with_code_points(tmp_path, suffix, primaries, transfer):
    p3 = srgb_curve((((COLOURS / 255) + 0.055) / 1.055) ** 2.4 @ TO_P3.T)
    path, stored = tmp_path / f"a{suffix}", sixteen_bits(p3 if transfer == SRGB else wide(transfer))
    if suffix == ".png":
        chunk, data = io.BytesIO(), imagecodecs.png_encode(stored)
        PngImagePlugin.putchunk(chunk, b"cICP", bytes([primaries, transfer, 0, 1]))
        path.write_bytes(data[:33] + chunk.getvalue() + data[33:])
    elif suffix == ".avif":
        tags = {"primaries": primaries, "transfer": transfer}
        path.write_bytes(imagecodecs.avif_encode(stored >> 6, level=100, bitspersample=10, speed=10, **tags))
    else:
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_bytes("RGB;16", (96, 16), stored.tobytes()).save(path, quality=-1, **tags)
    assert np.abs(patches(path) - COLOURS).max() <= 3


@pytest.mark.parametrize(
    ("name", "count"), [("a.jpg", 1), ("a.tif", 1), ("a.heic", 1), ("a.avif", 2), ("a.png", 2), ("a.webp", 2)]
)
def test_profiles_are_applied_as_pillow_applies_them(tmp_path, name, count):
    first, *rest = map(Image.fromarray, noise(count))
    first.save(tmp_path / name, icc_profile=ADOBE_RGB, save_all=bool(rest), append_images=rest)
    with Image.open(tmp_path / name) as image:
        image.seek(count - 1)
        expected = ImageCms.profileToProfile(image.convert("RGB"), io.BytesIO(ADOBE_RGB), SRGB_PROFILE)
    assert np.abs(pixels(tmp_path / name)[-1].round() - expected).max() <= 1
    assert conversions(tmp_path / name) == ("profile",)


def test_a_profile_on_sixteen_bits_and_in_a_video(tmp_path):
    image = Image.fromarray(bars(np.uint8(COLOURS)))
    expected = np.asarray(ImageCms.profileToProfile(image, io.BytesIO(ADOBE_RGB), SRGB_PROFILE))
    tifffile.imwrite(tmp_path / "a.tif", sixteen_bits(COLOURS / 255), iccprofile=ADOBE_RGB)
    assert np.abs(pixels(tmp_path / "a.tif") - expected).max() <= 1
    image.save(tmp_path / "a.png", icc_profile=ADOBE_RGB)
    with av.open(str(tmp_path / "a.png")) as still, av.open(str(tmp_path / "a.mov"), "w") as output:
        packet = next(still.demux())
        packet.stream = output.add_stream_from_template(still.streams[0])
        output.mux(packet)
    assert np.abs(pixels(tmp_path / "a.mov") - expected).max() <= 1


def press_profile():
    """A CMYK profile, whose table gives a Lab colour to each mixture of full inks."""
    ramp, corners = bytes(range(256)), np.random.default_rng(0).integers(100, 156, 48, np.uint8).tobytes()
    identity = struct.pack(">9i", *np.eye(3, dtype=int).flatten() << 16)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + 4 * ramp + corners + 3 * ramp
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
@pytest.mark.parametrize("kind", ["press", "broken", "rgb", "none"])
def test_cmyk_is_converted_as_pillow_converts_it(tmp_path, suffix, kind):
    profile = {"press": press_profile(), "broken": press_profile()[:200], "rgb": ADOBE_RGB}.get(kind)
    path = tmp_path / f"a{suffix}"
    Image.frombytes("CMYK", (48, 32), noise(2).tobytes()).save(path, icc_profile=profile)
    with Image.open(path) as image:
        expected = image.convert("RGB")
        if kind == "press":
            expected = ImageCms.profileToProfile(image, io.BytesIO(profile), SRGB_PROFILE, outputMode="RGB")
    assert np.abs(pixels(path)[0].round() - expected).max() <= 1
    assert conversions(path) == (("profile",) if kind == "press" else ())


def test_linear_greys_by_profile_and_by_gamma(tmp_path):
    ramp, chunks = np.arange(256, dtype=np.uint8)[None], PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    Image.fromarray(ramp).save(tmp_path / "gamma.png", pnginfo=chunks)
    Image.fromarray(ramp).save(
        tmp_path / "profile.png", icc_profile=imagecodecs.cms_profile("gray", gamma=1.0)
    )
    for name in ("gamma.png", "profile.png"):
        assert np.abs(pixels(tmp_path / name)[0] - 255 * srgb_curve(ramp / 255)[..., None]).max() <= 1, name


@pytest.mark.parametrize(
    "profile", [ImageCms.ImageCmsProfile(SRGB_PROFILE).tobytes(), ADOBE_RGB[:150], b"junk"]
)
def test_srgb_and_broken_profiles_change_nothing(tmp_path, profile):
    Image.fromarray(noise(1)[0]).save(tmp_path / "a.jpg", icc_profile=profile)
    assert np.array_equal(pixels(tmp_path / "a.jpg")[0].round(), Image.open(tmp_path / "a.jpg"))
    assert not conversions(tmp_path / "a.jpg")


def write_exr(path, values, depth):
    encoder = av.CodecContext.create("exr", "w")
    frame = av.VideoFrame.from_ndarray(
        bars(np.float32(values)), "gbrpf32le" if len(values[0]) == 3 else "gbrapf32le"
    )
    encoder.width, encoder.height, encoder.pix_fmt = frame.width, frame.height, frame.format.name
    encoder.options = {"format": depth}
    path.write_bytes(bytes(encoder.encode(frame)[0]))
    return path


@pytest.mark.parametrize("depth", ["half", "float"])
def test_linear_light_is_converted_for_display(tmp_path, depth):
    light = np.array([(0.18, 0.05, 0.4), (1, 1, 1), (2, 2, 2), (8, 8, 8)])
    assert (
        np.abs(patches(write_exr(tmp_path / "a.exr", light[:2], depth)) - 255 * srgb_curve(light[:2])).max()
        < 0.2
    )
    shown = patches(write_exr(tmp_path / "b.exr", light, depth))
    assert np.abs(shown[0] - 255 * srgb_curve(light[0])).max() < 0.2 and np.diff(shown[1:, 0]).min() > 8
    half_covered = patches(write_exr(tmp_path / "c.exr", [(0.09, 0.09, 0.09, 0.5)], depth))
    assert np.abs(half_covered - 255 * (srgb_curve(np.array(0.18)) + 1) / 2).max() < 0.2
    assert conversions(tmp_path / "a.exr") == ("linear",)


def test_an_exr_in_aces(tmp_path):
    # The Academy's matrix from linear sRGB to AP0.
    to_aces = np.array([[0.4397, 0.3830, 0.1773], [0.0898, 0.8134, 0.0968], [0.0175, 0.1115, 0.8710]])
    light = np.array([(0.18, 0.05, 0.4), (0.5, 0.5, 0.5)])
    data = write_exr(tmp_path / "a.exr", light @ to_aces.T, "float").read_bytes()
    gamut = 2 * b"chromaticities\0" + struct.pack(
        "<i8f", 32, 0.7347, 0.2653, 0, 1, 0.0001, -0.077, 0.32168, 0.33767
    )
    table = data.index(b"lavc\0") + 5  # of each row's offset, which follows the header
    offsets = np.frombuffer(data, "<u8", 16, table) + len(gamut)
    (tmp_path / "a.exr").write_bytes(
        data[:8] + gamut + data[8:table] + offsets.tobytes() + data[table + 128 :]
    )
    assert np.abs(patches(tmp_path / "a.exr") - 255 * srgb_curve(light)).max() <= 1


@pytest.mark.parametrize("name", ["clean.mp4", "still_gray.png", "no_delays.gif", "tiled_photo.jpg"])
def test_ordinary_files_have_no_conversions(name):
    assert conversions(VIDEOS / name) == ()
