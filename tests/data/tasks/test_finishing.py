"""Depths, numbered frames and kept colours, through the tasks and through a latent file."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

from sgm.data import (
    DecodeJob,
    ReadOptions,
    decode_latents,
    encode_videos,
    generate_video,
    read_video,
)
from sgm.data.latents.file import LatentReader, write_latent
from sgm.errors import UserError
from sgm.metrics import reconstruct_videos
from tests.helpers.media import (
    decoded,
    encode,
    float_planes,
    grey_video,
    hdr_ramp,
    numbered,
    save_exr,
    spliced,
    stored_as,
)
from tests.helpers.sampling import files_in, make_clip, run
from vae_modules import load_vae

KEEP = ReadOptions(color="keep")


@pytest.fixture(scope="module")
def vae(model):
    return load_vae(model)


@torch.no_grad()
def through(reference, values):
    """diffusers' reconstruction of `[T, H, W, 3]`, in which 0 is black and 1 is white."""
    video = torch.tensor(values, dtype=torch.float32).permute(3, 0, 1, 2)[None] * 2 - 1
    result = reference.decode(reference.encode(video).latent_dist.mean).sample[0]
    return ((result + 1) / 2).permute(1, 2, 3, 0).numpy()


def test_the_command_passes_hdr_through_a_latent(model, reference, tmp_path):
    source = hdr_ramp(tmp_path / "in.mkv", count=9)
    run(task="encode", load=model, input=source, output=tmp_path / "z.safetensors", color="keep")
    run(task="decode", load=model, input=tmp_path / "z.safetensors", output=tmp_path / "out" / "%05d.png")
    frames = [decoded(tmp_path / "out" / name)[0] for name in files_in(tmp_path / "out")]
    signal = (read_video(source, color="keep")[0].permute(1, 2, 3, 0).numpy() + 1) / 2
    expected = through(reference, signal).clip(0, 1)
    np.testing.assert_allclose([frame.to_ndarray() / 65535 for frame in frames], expected, atol=2e-5)
    assert (frames[0].color_primaries, frames[0].color_trc) == (9, 16)


@pytest.mark.full
def test_the_flags_reach_each_task(model, tmp_path):
    flags = {"load": model, "codec": "hevc", "bit_depth": 10, "output": tmp_path / "a.mp4", "overwrite": True}
    source = hdr_ramp(tmp_path / "in.mkv")
    run(task="encode", load=model, input=source, output=tmp_path / "z.safetensors", color="keep")
    for task, transfer in (
        ({"input": source, "color": "keep"}, 16),
        ({"input": source}, 1),
        ({"task": "decode", "input": tmp_path / "z.safetensors"}, 16),
        ({"task": "decode", "input": tmp_path / "z.safetensors", "color": "sdr"}, 1),
        ({"task": "generate", "size": 16, "frames": 5}, 1),
    ):
        run(**flags, **task)
        assert stored_as(tmp_path / "a.mp4") == ("hevc", "yuv420p10le")
        assert decoded(tmp_path / "a.mp4")[0].color_trc == transfer


@pytest.mark.full
def test_linear_light_passes_through_both_ways(vae, reference, tmp_path):
    light = np.random.default_rng(0).uniform(0, 8, (1, 16, 24, 3)).astype(np.float32)
    save_exr(tmp_path / "in" / "still.exr", light[0])
    reconstruct_videos(vae, tmp_path / "in", tmp_path / "direct", KEEP)
    encode_videos(vae, tmp_path / "in", tmp_path / "z", KEEP)
    decode_latents(vae, tmp_path / "z", tmp_path / "decoded")
    for folder in ("direct", "decoded"):
        written = float_planes(tmp_path / folder / "still.exr")
        np.testing.assert_allclose(written, through(reference, light)[0], atol=2e-5)


@pytest.mark.full
def test_a_latent_remembers_its_depth_and_its_colours(vae, tmp_path):
    source, latent = hdr_ramp(tmp_path / "in.mkv"), tmp_path / "z.safetensors"
    encode_videos(vae, source, latent)
    for name, pixel_format in (("a.mkv", "yuv420p10le"), ("a.mp4", "yuv420p")):
        decode_latents(vae, latent, tmp_path / name)
        assert stored_as(tmp_path / name) == ("h264", pixel_format)
    with pytest.raises(UserError, match="converted to SDR when it was encoded"):
        decode_latents(vae, latent, tmp_path / "b.mkv", color="keep")

    (again,) = encode_videos(vae, source, latent, KEEP).done.values()
    assert again.was_encoded
    decode_latents(vae, latent, tmp_path / "kept" / "%d.png")
    decode_latents(vae, latent, tmp_path / "sdr" / "%d.png", color="sdr")
    assert (read_video(tmp_path / "sdr")[0] - read_video(tmp_path / "kept")[0]).abs().max() < 1e-4


def test_of_latents_without_a_record_only_the_misread_are_stale(vae, tmp_path):
    source, latents = tmp_path / "in", tmp_path / "z"
    encode(source / "ntsc.flv", numbered(1), fps=Fraction(30000, 1001))
    encode(source / "whole.flv", numbered(1))
    grey_video(source / "limited.mkv", [100] * 16, 8, 1)
    grey_video(source / "full.mkv", [100] * 16, 8, 2)
    spliced(tmp_path / "a.ts", 16, None, count=2)[0].rename(source / "spliced.ts")
    sound = encode(source / "unknown_sound.mkv", numbered(1), sound="flac")
    sound.write_bytes(sound.read_bytes().replace(b"A_FLAC", b"A_NEW!"))
    assert len(encode_videos(vae, source, latents).done) == 6
    for path in latents.glob("*.safetensors"):
        reader = LatentReader(path)
        write_latent(path, list(reader.chunks()), lambda info=reader.info: replace(info, conversions=None))
    for expected in ({"spliced.ts", "limited.mkv", "ntsc.flv"}, set()):
        done = encode_videos(vae, source, latents).done
        assert {file.name for file, latent in done.items() if latent.was_encoded} == expected


@pytest.mark.full
def test_sixteen_bits_for_many_inputs_pick_a_format_that_holds_them(vae, tmp_path):
    make_clip(tmp_path / "in" / "a.mp4", frames=1)
    reconstruct_videos(vae, tmp_path / "in", tmp_path / "out", bit_depth=16)
    assert stored_as(tmp_path / "out" / "a.mp4.mkv") == ("ffv1", "gbrp16le")


@pytest.mark.full
def test_many_inputs_get_folders_of_frames_and_resume(vae, tmp_path):
    for name in ("a.mp4", "sub/b.mp4"):
        make_clip(tmp_path / "in" / name, frames=2)
    encode_videos(vae, tmp_path / "in", tmp_path / "z")
    output = tmp_path / "out" / "%02d.tif"
    with pytest.raises(KeyboardInterrupt), DecodeJob(tmp_path / "z", output).prepare() as job:
        first = job.run(vae)
        raise KeyboardInterrupt
    written = (tmp_path / "out" / "a.mp4" / "01.tif").stat().st_mtime_ns
    assert decode_latents(vae, tmp_path / "z", output) == first
    assert (tmp_path / "out" / "a.mp4" / "01.tif").stat().st_mtime_ns == written
    assert files_in(tmp_path / "out") == [f"{a}/0{n}.tif" for a in ("a.mp4", "sub/b.mp4") for n in (1, 2)]


def test_a_codec_names_the_videos_and_spares_the_stills(vae, tmp_path):
    make_clip(tmp_path / "in" / "a.mp4", frames=2)
    make_clip(tmp_path / "50.png", frames=1).rename(tmp_path / "in" / "50%d.png")
    reconstruct_videos(vae, tmp_path / "in", tmp_path / "out", codec="prores", bit_depth=10)
    assert files_in(tmp_path / "out") == ["50%d.png", "a.mp4.mov"]
    assert decoded(tmp_path / "out" / "50%d.png")[0].format.name == "rgb48be"
    with pytest.raises(UserError, match="For many files, the suffix follows `codec`"):
        reconstruct_videos(vae, tmp_path / "in", tmp_path / "deep", codec="h264", bit_depth=16)


def test_frames_are_replaced_only_on_request_and_inputs_never(vae, tmp_path):
    pattern = tmp_path / "frames" / "%05d.png"
    generate_video(vae, pattern, (3, 16, 16))
    with pytest.raises(UserError, match=r"00001\.png already exists"):
        generate_video(vae, pattern, (2, 16, 16))
    for source in (pattern.parent, pattern.with_name("00003.png")):
        with pytest.raises(UserError, match="would replace the input"):
            reconstruct_videos(vae, source, pattern, overwrite=True)
    generate_video(vae, pattern, (2, 16, 16), overwrite=True)
    assert files_in(tmp_path) == ["frames/00001.png", "frames/00002.png"]


def test_a_job_that_fails_leaves_no_folder(vae, tmp_path):
    (tmp_path / "in.mp4").write_bytes(b"no video")
    with pytest.raises(UserError, match="not a video"):
        reconstruct_videos(vae, tmp_path / "in.mp4", tmp_path / "frames" / "%05d.png")
    assert [path.name for path in tmp_path.iterdir()] == ["in.mp4"]
