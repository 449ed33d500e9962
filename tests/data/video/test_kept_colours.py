"""Reading HDR and linear values as they are stored, and writing them back."""

import numpy as np
import pytest

from sgm.data import ColorTags, VideoReader, VideoWriter, read_video, write_video
from sgm.errors import UserError
from tests.helpers.media import as_frames, decoded, float_planes, hdr_ramp, noise, planes, save_exr

ACES = (0.32168, 0.33767, 0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077)


def pass_through(source, target, **options):
    with VideoReader(source, color="keep") as reader:
        info = reader.info
        with VideoWriter(
            target, info.fps, source_depth=info.bit_depth, color_tags=info.color_tags, **options
        ) as writer:
            for frames in reader.chunks():
                writer.write(frames)
    return info


def light(count=1):
    return np.random.default_rng(0).uniform(-0.1, 3, (count, 20, 24, 3)).astype(np.float32) ** 5


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_levels_and_tags_come_back(tmp_path, transfer):
    source = hdr_ramp(tmp_path / "in.mkv", transfer)
    info = pass_through(source, tmp_path / "out.mov", codec="prores")
    assert (info.bit_depth, info.color_tags, info.conversions) == (10, ColorTags(9, transfer), ("levels",))
    before, after = decoded(source)[0], decoded(tmp_path / "out.mov")[0]
    assert (after.color_primaries, after.color_trc, after.colorspace) == (9, transfer, 9)
    assert np.abs(planes(after)[0].astype(int) - planes(before)[0]).max() <= 1


def test_png_states_hdr(tmp_path):
    source = hdr_ramp(tmp_path / "in.mkv")
    pass_through(source, tmp_path / "frames" / "%03d.png")
    assert b"cICP\x09\x10\x00\x01" in (tmp_path / "frames" / "001.png").read_bytes()
    with VideoReader(tmp_path / "frames", color="keep") as reader:
        assert reader.info.color_tags == ColorTags(9, 16)
        pictures = next(reader.pictures())
    with VideoReader(source, color="keep") as reader:
        assert np.array_equal(pictures, next(reader.pictures()))
    lumas = np.stack([planes(frame)[0] for frame in decoded(source)])[..., None]
    assert np.abs(pictures / 65535 * 876 + 64 - lumas).max() < 0.1


@pytest.mark.parametrize(("precision", "bits"), [("half", 16), ("float", 32)])
def test_a_folder_of_exr_frames_comes_back(tmp_path, precision, bits):
    sources = [
        save_exr(tmp_path / "in" / f"{1001 + i}.exr", each, precision) for i, each in enumerate(light(2))
    ]
    assert pass_through(tmp_path / "in", tmp_path / "out" / "%d.exr").bit_depth == bits
    for number, source in enumerate(sources, 1):
        written = float_planes(tmp_path / "out" / f"{number}.exr")
        assert written.max() > 200 and written.min() < 0
        np.testing.assert_allclose(written, float_planes(source), rtol=2e-7, atol=6e-8)  # 2 x - 1 in float32


def test_exr_beside_other_frames_is_left_out(tmp_path):
    write_video(tmp_path / "%d.png", as_frames(noise(2)), 24)
    write_video(tmp_path / "%d.exr", as_frames(noise(3, seed=1)), 24)
    assert (read_video(tmp_path)[0] - as_frames(noise(2))).abs().max() < 1e-6


def test_exr_keeps_its_chromaticities(tmp_path):
    frames = as_frames(255 * light())
    write_video(tmp_path / "a.exr", frames, 24, bit_depth=32, color_tags=ColorTags(1, 8, ACES))
    assert np.allclose(float_planes(tmp_path / "a.exr"), light()[0], atol=1e-6)
    assert pass_through(tmp_path / "a.exr", tmp_path / "b.exr").color_tags.gamut == pytest.approx(ACES)
    assert (tmp_path / "b.exr").read_bytes().count(b"chromaticities") == 2  # the name and the type


def test_shrinking_linear_light_keeps_its_energy_and_sign(tmp_path):
    spot = np.zeros((32, 32, 3), np.float32)
    spot[15, 15] = 1000
    frames, _ = read_video(save_exr(tmp_path / "a.exr", spot), size=16, color="keep")
    assert frames.min() == -1 and ((frames[0] + 1) / 2).sum() == pytest.approx(250)


def test_linear_light_keeps_its_alpha(tmp_path):
    source = save_exr(tmp_path / "a.exr", np.full((4, 4, 4), (2, 1, 0, 0.5), np.float32))
    assert read_video(source, channels=4, color="keep")[0][:, 0, 0, 0].tolist() == [7, 3, -1, 0]
    assert read_video(source, color="keep")[0][:, 0, 0, 0].tolist() == [4, 2, 0]  # on white


def test_sdr_is_the_same_either_way_and_comes_back_from_exr(tmp_path):
    frames = as_frames(noise(1))
    write_video(tmp_path / "a.png", frames, 24)
    assert pass_through(tmp_path / "a.png", tmp_path / "a.exr").color_tags is None
    assert (read_video(tmp_path / "a.exr")[0] - frames).abs().max() < 0.2 / 255


def test_tags_that_change_are_refused(tmp_path):
    write_video(tmp_path / "1.png", as_frames(noise(1)), 24, color_tags=ColorTags(9, 16))
    write_video(tmp_path / "2.png", as_frames(noise(1)), 24, bit_depth=16)
    with pytest.raises(UserError, match="changes its colour tags"):
        read_video(tmp_path, color="keep")
    with pytest.raises(UserError, match="sdr or keep"):
        read_video(tmp_path, color="hdr")
