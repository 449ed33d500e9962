"""Transparent pictures are shown on white, or keep their alpha as a fourth channel."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from sgm.data import ClipDataset, read_video
from sgm.errors import UserError
from tests.helpers.media import conversions, encode, levels, noise

RGBA = np.dstack(noise(2))[..., :4]
OPAQUE = np.dstack([RGBA[..., :3], np.full((32, 48), 255, np.uint8)])
LOGO = np.zeros((32, 48, 4), np.uint8)
LOGO[:, :16, 3] = LOGO[:8, :, 3] = 255


def pixels(path, **options):
    return levels(read_video(path, **options)[0])


def on_white(image):
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image.convert("RGBA")))[..., :3]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "1"])
def test_stills_are_composited_as_pillow_does(tmp_path, mode):
    Image.fromarray(RGBA).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(pixels(tmp_path / "a.png")[0].round(), on_white(Image.open(tmp_path / "a.png")))
    assert conversions(tmp_path / "a.png") == (() if mode == "1" else ("alpha",))


@pytest.mark.parametrize("kind", ["rgba", "grey", "unassalpha", "assocalpha", "unspecified"])
def test_sixteen_bits(tmp_path, kind):
    path, stored = tmp_path / "a.png", RGBA[..., [0, 0, 0, 3]].astype(np.uint16, order="C") * 257
    expected = (
        stored[..., :3] / 257 if kind == "unspecified" else on_white(Image.fromarray(RGBA[..., [0, 0, 0, 3]]))
    )
    if kind == "assocalpha":
        stored[..., :3] = (stored[..., :3] * (stored[..., 3:] / 65535)).round()
    if kind in ("rgba", "grey"):
        path.write_bytes(imagecodecs.png_encode(stored if kind == "rgba" else stored[..., 2:].copy()))
    else:
        tifffile.imwrite(path := tmp_path / "a.tif", stored, photometric="rgb", extrasamples=[kind])
    assert np.abs(pixels(path)[0] - expected).max() <= 0.51


def test_erased_pixels_do_not_return_when_resizing(tmp_path):
    erased = np.where(LOGO[..., 3:] > 0, LOGO, RGBA * np.uint8([1, 1, 1, 0]))
    Image.fromarray(erased).save(tmp_path / "erased.png")
    Image.fromarray(LOGO).save(tmp_path / "logo.png")
    assert np.array_equal(pixels(tmp_path / "erased.png", size=10), pixels(tmp_path / "logo.png", size=10))


@pytest.mark.parametrize("picture", [OPAQUE, np.uint8([[[255, 255, 255, 0], [9, 9, 9, 255]]])])
def test_alpha_that_changes_nothing_is_no_conversion(tmp_path, picture):
    Image.fromarray(picture).save(tmp_path / "a.png")
    assert np.array_equal(pixels(tmp_path / "a.png")[0].round(), picture[..., :3])
    assert not conversions(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_animations(tmp_path, suffix):
    first, second = Image.fromarray(LOGO), Image.fromarray(LOGO[:, ::-1])
    options = {"disposal": 2} if suffix == ".gif" else {"lossless": True}
    first.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second], **options)
    assert np.array_equal(pixels(tmp_path / f"a{suffix}").round(), [on_white(first), on_white(second)])


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "qtrle", "argb"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.avi", "rawvideo", "bgra"),
    ],
)
def test_video_that_turns_transparent(tmp_path, name, codec, pix_fmt):
    black = LOGO | np.uint8([0, 0, 0, 255])
    of_depth = ("levels",) if codec == "prores_ks" else ()
    assert conversions(encode(tmp_path / name, [black] * 2, codec, pix_fmt)) == of_depth
    path = encode(tmp_path / name, [black] * 13 + [LOGO] * 2, codec, pix_fmt)
    assert conversions(path) == ("alpha", *of_depth) and pixels(path)[0].max() <= 2
    assert np.abs(pixels(path)[-1] - on_white(Image.fromarray(LOGO))).max() <= 2
    assert np.array_equal(pixels(path, start=13 / 24), pixels(path)[13:])


def test_only_transparency_that_is_read_counts(tmp_path):
    opaque, clear = np.full((1024, 1024, 4), 255, np.uint8), np.zeros((1024, 1024, 4), np.uint8)
    path = encode(tmp_path / "a.mov", [opaque] * 17 + [clear, opaque], "qtrle", "argb")
    assert conversions(path, start=17 / 24) == ("alpha",)
    for limits in ({"max_frames": 17}, {"max_frames": 1, "fps": 8}, {"end": 0.1}, {"start": 18 / 24}):
        assert not conversions(path, **limits), limits


def test_padding_in_an_avi_is_not_alpha(tmp_path):
    frames = np.stack([0 * RGBA, RGBA * np.uint8([1, 1, 1, 0])])
    path = encode(tmp_path / "screen.avi", frames, "rawvideo", "bgra")
    assert np.array_equal(pixels(path).round(), frames[..., :3]) and not conversions(path)


def test_a_folder_whose_last_frame_is_transparent(tmp_path):
    for index, picture in enumerate([RGBA[..., :3], OPAQUE, LOGO]):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
    assert np.array_equal(pixels(tmp_path)[2].round(), on_white(Image.fromarray(LOGO)))
    assert conversions(tmp_path) == ("alpha",) and not conversions(tmp_path, end=2 / 25)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_four_channels_are_pillows(tmp_path, mode):
    Image.fromarray(RGBA).convert(mode).save(path := tmp_path / "a.png")
    assert np.array_equal(pixels(path, channels=4)[0].round(), Image.open(path).convert("RGBA"))
    assert not conversions(path, channels=4)


def test_sixteen_bits_of_alpha_are_kept(tmp_path):
    stored = np.random.default_rng(0).integers(0, 2**16, (32, 48, 4), np.uint16)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored))
    assert np.array_equal((pixels(tmp_path / "a.png", channels=4)[0] * 257).round(), stored)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_a_videos_alpha_is_read(tmp_path, name, codec, pix_fmt):
    path = encode(tmp_path / name, [LOGO | np.uint8([0, 0, 0, 255]), LOGO], codec, pix_fmt)
    first, second = pixels(path, channels=4)[..., 3]
    assert (first == 255).all() and np.abs(second - LOGO[..., 3]).max() <= 1
    assert second[20, 4] == 255


def test_a_source_without_alpha_is_opaque_and_has_the_same_colours(tmp_path):
    path = encode(tmp_path / "a.mp4", noise(2))
    four = pixels(path, size=20, channels=4)
    assert np.array_equal(four[..., :3], pixels(path, size=20)) and (four[..., 3] == 255).all()


@pytest.mark.parametrize("size", [10, 75])
def test_resizing_leaves_no_fringe(tmp_path, size):
    picture = np.where(LOGO[..., 3:] > 0, np.uint8([200, 60, 40, 255]), np.uint8([0, 255, 0, 0]))
    Image.fromarray(picture).save(tmp_path / "a.png")
    ours = pixels(tmp_path / "a.png", size=size, channels=4)[0].round()
    assert (ours[ours[..., 3] > 0][:, :3] == [200, 60, 40]).all()
    alpha = torch.tensor(picture[None, None, ..., 3]).float()
    expected = torch.nn.functional.interpolate(alpha, ours.shape[:2], mode="bicubic", antialias=True)
    assert np.abs(ours[..., 3] - expected[0, 0].clamp(0, 255).numpy()).max() <= 0.51


def test_other_channel_counts_are_refused():
    with pytest.raises(UserError, match="channels must be 3 for RGB, or 4 for RGB and alpha, not 1"):
        read_video("a.png", channels=1)


def test_clips_keep_their_alpha_through_the_cache_and_changes_of_colour(tmp_path):
    encode(tmp_path / "a.mov", [RGBA] * 3, "qtrle", "argb")
    options = {"num_frames": 2, "size": (32, 48), "channels": 4, "jitter": 0.5, "shuffle_channels": True}
    clip, cached = (ClipDataset(tmp_path, cache_bytes=size, **options).sample(0).clip for size in (0, 10**6))
    assert torch.equal(clip, cached)
    assert np.array_equal(levels(clip)[1, ..., 3].round(), RGBA[..., 3])
    assert not np.array_equal(levels(clip)[1].round(), RGBA)
