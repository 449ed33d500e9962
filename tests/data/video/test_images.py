"""Stills and animations."""

import shutil

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import GifImagePlugin, Image, PngImagePlugin

from sgm.data import ClipDataset, VideoReader, find_videos, read_video
from sgm.errors import UserError
from tests.helpers.media import RGB, conversions, encode, levels, noise, numbered, numbers
from tests.helpers.paths import VIDEOS

DEEP = np.random.default_rng(0).integers(0, 2**16, (32, 48, 3), np.uint16)


def pixels(path):
    return levels(read_video(path)[0])


def animate(path, **options):
    first, *rest = map(Image.fromarray, numbered(4))
    first.save(path, save_all=True, append_images=rest, **options)
    return path


@pytest.mark.parametrize("name", ["no_delays.gif", "trailing_bytes.gif", "animated.webp"])
def test_animations_as_people_have_them(name):
    frames, fps = read_video(VIDEOS / name)
    assert (frames.shape[1], frames.unique(dim=1).shape[1], fps) == (6, 6, 10)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".avif"])
def test_each_frame_keeps_its_delay(tmp_path, suffix):
    with VideoReader(animate(tmp_path / f"a{suffix}", duration=[50, 200, 50, 100])) as video:
        assert numbers(next(video.chunks(8))) == [0, 1, 2, 3]
    assert video.timestamps == pytest.approx([0, 0.05, 0.25, 0.3]) and video.info.fps == 10


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("poster.png", {"default_image": True}, [1, 2, 3]),
        ("pages.tif", {}, [0, 1, 2, 3]),
        ("with_previews.jpg", {"format": "MPO"}, [0]),
        ("misnamed.mp4", {"format": "GIF"}, [0, 1, 2, 3]),
    ],
)
def test_which_of_a_files_images_are_frames(tmp_path, name, options, expected):
    assert numbers(read_video(animate(tmp_path / name, **options))[0]) == expected


def test_a_gif_cut_anywhere_is_refused(tmp_path):
    whole = animate(tmp_path / "a.gif", duration=50).read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "a.gif").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"a\.gif"):
            read_video(tmp_path / "a.gif")


def test_an_animation_with_a_stills_suffix_gives_clips(tmp_path):
    animate(tmp_path / "moving.webp", lossless=True)
    Image.new("RGB", (16, 16)).save(tmp_path / "still.webp")
    dataset = ClipDataset(tmp_path, num_frames=4, size=(32, 48))
    for sample in map(dataset.sample, range(2)):
        assert (numbers(sample.clip), sample.failures) == ([0, 1, 2, 3], {})


def test_a_video_named_as_an_image(tmp_path):
    path = encode(tmp_path / "clip.mp4", numbered(4)).rename(tmp_path / "clip.gif")
    assert numbers(read_video(path)[0]) == [0, 1, 2, 3]


def test_numbered_animations_are_not_the_frames_of_one_video(tmp_path):
    for name in ("take_1.webp", "take_2.webp"):
        shutil.copy(VIDEOS / "animated.webp", tmp_path / name)
    with pytest.raises(UserError, match=r"take_1\.webp is an animation.*frame_folders=False"):
        read_video(tmp_path)


def test_a_photo_in_tiles_comes_back_whole(tmp_path):
    colours = [[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 255)]]
    photo = pixels(VIDEOS / "tiled_photo.jpg")
    assert photo.shape == (1, 128, 128, 3) and np.abs(photo[0, 32::64, 32::64] - colours).max() <= 3

    Image.fromarray(np.uint8(colours).repeat(64, 0).repeat(64, 1)).save(tmp_path / "a.heic", tile_size=64)
    assert b"grid" in (tmp_path / "a.heic").read_bytes()
    photo = pixels(tmp_path / "a.heic")
    assert photo.shape == (1, 128, 128, 3) and np.abs(photo[0, 32::64, 32::64] - colours).max() <= 3


@pytest.mark.parametrize("suffix", [".avif", ".heic"])
def test_a_phones_photo_is_turned_once(tmp_path, suffix):
    exif, stored = Image.Exif(), noise(1, 2, 3)[0].repeat(32, 0).repeat(32, 1)
    exif[0x0112] = 6  # a quarter turn clockwise
    Image.fromarray(stored).save(tmp_path / f"a{suffix}", exif=exif.tobytes(), quality=95)
    assert np.abs(pixels(tmp_path / f"a{suffix}")[0] - np.rot90(stored, -1))[16::32, 16::32].max() <= 3


def test_a_jpeg_inside_a_tiff():
    assert np.abs(pixels(VIDEOS / "jpeg_inside.tif") - RGB).max() <= 3


@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_sixteen_bit_png(tmp_path, channels):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(DEEP[..., channels].squeeze().copy()))
    expected = DEEP if len(channels) > 2 else DEEP[..., :1]
    assert np.abs(pixels(tmp_path / "a.png")[0] * 257 - expected).max() < 0.5


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (DEEP, {"compression": "lzw", "byteorder": ">"}, DEEP),
        (DEEP, {"tile": (16, 16), "bigtiff": True}, DEEP),
        (DEEP.transpose(2, 0, 1), {"planarconfig": "separate", "photometric": "rgb"}, DEEP),
        (DEEP[..., 0], {"photometric": "miniswhite"}, 65535 - DEEP[..., :1]),
        (DEEP, {"extratags": [(0x0112, "H", 1, 6)]}, np.rot90(DEEP, -1)),
    ],
)
def test_sixteen_bit_tiff(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert np.abs(pixels(tmp_path / "a.tif")[0] * 257 - expected).max() < 0.5


def test_ten_bit_photos(tmp_path):
    ramp = np.broadcast_to(np.arange(1024, dtype=np.uint16)[:, None], (16, 1024, 3)).copy()
    (tmp_path / "a.avif").write_bytes(imagecodecs.avif_encode(ramp, level=100, bitspersample=10, speed=10))
    pillow_heif.from_bytes("RGB;16", (1024, 16), (ramp << 6).tobytes()).save(tmp_path / "a.heic", quality=-1)
    for name in ("a.avif", "a.heic"):
        assert np.abs(pixels(tmp_path / name)[0] * 1023 / 255 - ramp).max() < 0.5, name


@pytest.mark.parametrize("suffix", [".png", ".avif", ".tif"])
def test_deep_sequences_keep_their_depth(tmp_path, suffix):
    path, stored = tmp_path / f"a{suffix}", np.stack([DEEP, ~DEEP])
    if suffix == ".avif":
        path.write_bytes(imagecodecs.avif_encode(stored >> 6, level=100, bitspersample=10, speed=10))
    elif suffix == ".png":
        path.write_bytes(imagecodecs.apng_encode(stored))
    else:
        tifffile.imwrite(path, stored, photometric="rgb")
    assert np.abs(pixels(path) * 257 - stored).max() < (64 if suffix == ".avif" else 0.5)
    assert conversions(path) == (("pages",) if suffix == ".tif" else ("depth",))


def test_previews_and_masks_are_not_pages(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(numbered(3)[2])
        file.write(numbered(3)[1], subfiletype=1)
        file.write(np.ones((32, 48), bool), subfiletype=4, photometric="mask")
        file.write(numbered(1, 16, 24)[0])
    assert numbers(read_video(tmp_path / "a.tif")[0]) == [2] and not conversions(tmp_path / "a.tif")


def test_pages_of_floats_are_refused(tmp_path):
    pages = np.full((3, 16, 16, 3), 0.5, np.float32)
    tifffile.imwrite(tmp_path / "a.tif", pages[0], photometric="rgb")
    assert np.abs(pixels(tmp_path / "a.tif") - 187.5).max() < 0.1  # sRGB's level for half of the light
    tifffile.imwrite(tmp_path / "a.tif", pages, photometric="rgb")
    with pytest.raises(UserError, match="several pages of float32"):
        read_video(tmp_path / "a.tif")


def test_pages_of_two_sizes_are_refused(tmp_path):
    Image.new("RGB", (48, 32)).save(
        tmp_path / "a.tif", append_images=[Image.new("RGB", (32, 48))], save_all=True
    )
    with pytest.raises(UserError, match="pages that differ in size"):
        read_video(tmp_path / "a.tif")


@pytest.mark.parametrize("stored", [noise(1)[0], DEEP[..., 0]])
def test_a_png_with_a_long_workflow(tmp_path, stored):
    text = PngImagePlugin.PngInfo()
    text.add_text("workflow", "node " * 2**19, zip=True)
    Image.fromarray(stored).save(tmp_path / "a.png", pnginfo=text)
    Image.fromarray(stored).save(tmp_path / "plain.png")
    assert np.array_equal(pixels(tmp_path / "a.png"), pixels(tmp_path / "plain.png"))


def test_spans_of_an_animation_decode_it_once(tmp_path, monkeypatch):
    first, *rest = map(Image.fromarray, numbered(30))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    convert, decoded = Image.Image.convert, []
    monkeypatch.setattr(GifImagePlugin.GifImageFile, "convert", lambda *a: decoded.append(1) or convert(*a))
    for index in (27, 0, 12, 3):
        frames, _ = read_video(tmp_path / "a.gif", start=index / 10, end=(index + 3) / 10)
        assert numbers(frames) == [index, index + 1, index + 2]
    assert len(decoded) == 30
    assert numbers(read_video(animate(tmp_path / "a.gif"))[0]) == [0, 1, 2, 3]  # the file has changed


def test_values_without_a_range_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "depth.tif", DEEP[..., 0].astype(np.float32))
    with pytest.raises(UserError, match=r"depth\.tif holds 32-bit"):
        read_video(tmp_path / "depth.tif")


def test_newer_suffixes_are_found(tmp_path):
    for name, kind in (("a.avif", "AVIF"), ("b.jfif", "JPEG"), ("c.HEIC", "HEIF")):
        Image.new("RGB", (16, 16), RGB).save(tmp_path / name, kind)
    assert [np.abs(pixels(path) - RGB).max() <= 3 for path in find_videos(tmp_path)] == [True] * 3
