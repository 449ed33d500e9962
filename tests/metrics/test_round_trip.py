import re
import shutil
import subprocess
import sys
from fractions import Fraction

import av
import pytest
import torch
import yaml
from skimage.metrics import peak_signal_noise_ratio

from sgm.data import VideoReader, VideoWriter
from sgm.errors import UserError
from tests.helpers.marks import full
from tests.helpers.paths import ROOT, VIDEOS
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import CLEAN, assert_shows, command_line, files_in, frames_of, make_clip, run
from vae_modules import load_vae


def reconstruct(model, source, output):
    run(load=model, input=source, output=output)


def encode_then_decode(model, source, output):
    latent = output.with_name("latents") if source.is_dir() else output.with_suffix(".safetensors")
    run(task="encode", load=model, input=source, output=latent)
    run(task="decode", load=model, input=latent, output=output)


both_ways = pytest.mark.parametrize("round_trip", [reconstruct, encode_then_decode])


def stamps(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


def test_the_video_and_the_printed_psnr_are_diffusers(model, reference, tmp_path, capsys):
    clip = make_clip(tmp_path / "in.mp4", frames=17)
    run(load=model, input=clip, output=tmp_path / "out.mp4", lossless=True, side_by_side=True)

    original = frames_of(clip)
    expected = reference(original[None]).sample[0].clamp(-1, 1)
    assert_shows(tmp_path / "out.mp4", torch.cat([original, expected], dim=-1))
    printed = capsys.readouterr()
    psnr = peak_signal_noise_ratio(original.numpy(), expected.numpy(), data_range=2)
    assert float(re.search(r"PSNR ([\d.]+) dB", printed.out)[1]) == pytest.approx(psnr, abs=0.006)
    assert "17/17" in printed.err


@pytest.mark.full
@both_ways
def test_every_length_comes_back_with_its_count_and_size(round_trip, model, tmp_path):
    for length in range(1, 19):
        make_clip(tmp_path / "in" / f"{length}.mp4", length, height=11, width=13)
    round_trip(model, tmp_path / "in", tmp_path / "out")
    for length in range(1, 19):
        assert frames_of(tmp_path / "out" / f"{length}.mp4").shape == (3, length, 11, 13)


@pytest.mark.parametrize("family", ["cogvideox", "wan22", *full("wan21", "image")])
def test_encoding_then_decoding_is_reconstructing(family, tmp_path):
    model = tmp_path / "model"
    tiny_diffusers_model(family).save_pretrained(model)
    clip = make_clip(tmp_path / "in.mp4", frames=11, height=19, width=21)
    run(load=model, input=clip, output=tmp_path / "direct.mp4", lossless=True)
    run(task="encode", load=model, input=clip, output=tmp_path / "z.safetensors", scaled=True)
    run(task="decode", load=model, input=tmp_path / "z.safetensors", output=tmp_path / "z.mp4", lossless=True)
    assert frames_of(tmp_path / "direct.mp4").shape == (3, 11, 19, 21)
    assert_shows(tmp_path / "z.mp4", frames_of(tmp_path / "direct.mp4"))


@both_ways
def test_size_rate_timing_and_pixel_shape_are_kept(round_trip, model, tmp_path):
    round_trip(model, VIDEOS / "odd_85x49.webm", tmp_path / "odd.mp4")
    with av.open(str(tmp_path / "odd.mp4")) as container:
        video = container.streams.video[0]
        assert (video.frames, video.width, video.height) == (14, 85, 49)
        assert video.average_rate == Fraction(30000, 1001)

    round_trip(model, VIDEOS / "variable_rate.mp4", tmp_path / "variable.mp4")
    assert stamps(tmp_path / "variable.mp4") == pytest.approx(stamps(VIDEOS / "variable_rate.mp4"), abs=1e-3)

    round_trip(model, VIDEOS / "wide_pixels.mp4", tmp_path / "wide.mp4")
    with av.open(str(tmp_path / "wide.mp4")) as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)


@both_ways
def test_an_animation_with_a_stills_suffix_becomes_a_video(round_trip, model, tmp_path):
    make_clip(tmp_path / "in" / "still.webp", frames=1)
    shutil.copy(VIDEOS / "animated.webp", tmp_path / "in")
    round_trip(model, tmp_path / "in", tmp_path / "out")
    assert files_in(tmp_path / "out") == ["animated.webp.mp4", "still.webp.png"]
    assert stamps(tmp_path / "out" / "animated.webp.mp4") == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])


def test_a_model_whose_norms_span_the_clip_gets_it_whole(model, tmp_path):
    architecture = load_vae(model).architecture
    for network in ("encoder_config", "decoder_config"):
        architecture["params"][network]["params"]["norm_window"] = "clip"
    (tmp_path / "clip.yaml").write_text(yaml.safe_dump({"model": architecture}))
    clip = make_clip(tmp_path / "in.mp4", frames=19)
    vae = load_vae(model, config=architecture).requires_grad_(False)
    expected = vae.decode(vae.encode(frames_of(clip)[None], unregularized=True)[0][:, :4])[0, :, :19]

    flags = {"load": model, "base": tmp_path / "clip.yaml"}
    run(input=clip, output=tmp_path / "direct.mp4", lossless=True, **flags)
    run(task="encode", input=clip, output=tmp_path / "z.safetensors", **flags)
    run(task="decode", input=tmp_path / "z.safetensors", output=tmp_path / "z.mp4", lossless=True, **flags)
    assert_shows(tmp_path / "direct.mp4", expected)
    assert_shows(tmp_path / "z.mp4", expected)


def test_sound_is_kept(model, tmp_path):
    def sound(path):
        with av.open(str(path)) as container:
            return torch.cat([torch.from_numpy(frame.to_ndarray()) for frame in container.decode(audio=0)], 1)

    source = VIDEOS / "audio_first_café_视频.mp4"
    reconstruct(model, source, tmp_path / "out.mp4")
    torch.testing.assert_close(sound(tmp_path / "out.mp4"), sound(source))


def test_size_rate_and_frame_limits_can_be_keys_of_args(model, tmp_path):
    output = tmp_path / "out.mp4"
    run("args.size=16x32", "args.fps=12", "args.frames=5", f"args.output={output}", load=model, input=CLEAN)
    with VideoReader(output) as reader:
        assert (reader.info.frames, reader.info.height, reader.info.width, reader.info.fps) == (5, 16, 32, 12)


def test_frames_are_written_while_others_are_still_to_be_read(model, tmp_path, monkeypatch):
    clip = make_clip(tmp_path / "in.mp4", frames=121, height=8, width=8)
    read, written, in_flight = [0], [0], []
    chunks, write = VideoReader.chunks, VideoWriter.write

    def counted_chunks(self):
        for chunk in chunks(self):
            read[0] += chunk.shape[1]
            yield chunk

    def counted_write(self, frames):
        in_flight.append(read[0] - written[0])
        written[0] += frames.shape[1]
        write(self, frames)

    monkeypatch.setattr(VideoReader, "chunks", counted_chunks)
    monkeypatch.setattr(VideoWriter, "write", counted_write)
    run("plan.chunk_frames=8", load=model, input=clip, output=tmp_path / "out.mp4")
    assert written == [121]
    assert max(in_flight) <= 40


@pytest.mark.full
def test_ten_times_the_frames_take_no_more_memory(model, tmp_path):
    def peak(**flags):
        line = [sys.executable, ROOT / "sample_video.py", *command_line(load=model, overwrite=True, **flags)]
        # A small parent, since a child's peak starts at that of the process that forked it.
        measure = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        return int(subprocess.check_output([sys.executable, "-c", measure, *line], text=True).split()[-1])

    def peaks(frames):
        clip, latent, output = (tmp_path / name for name in ("in.mp4", "z.safetensors", "out.mp4"))
        with VideoWriter(clip, 24) as writer:
            for index in range(frames):
                writer.write(torch.full((3, 1, 128, 192), index / frames))
        return [
            peak(input=clip, output=output),
            peak(task="encode", input=clip, output=latent),
            peak(task="decode", input=latent, output=output),
        ]

    for short, long in zip(peaks(81), peaks(801), strict=True):
        assert long <= 1.15 * short


def test_a_folder_keeps_its_layout_and_counts_failures(model, clips, capsys):
    shutil.copy(VIDEOS / "still_gray.png", clips)
    out = clips.with_name("out")
    with pytest.raises(UserError, match="1 of 5 files failed"):
        run(load=model, input=clips, output=out)
    assert files_in(out) == ["a/x.mp4", "b/x.mov.mp4", "b/x.mp4", "still_gray.png"]
    assert "1 of 5 files failed:\n  cut_short.mp4" in capsys.readouterr().out
    run(load=model, input=clips, output=out, overwrite=True, max_failure_share=0.2)


def test_a_list_file_names_videos_and_a_folder_of_frames_is_one(model, clips, tmp_path):
    (clips / "some.txt").write_text("a/x.mp4\nb/x.mp4\n")
    run(load=model, input=clips / "some.txt", output=tmp_path / "listed")
    assert files_in(tmp_path / "listed") == ["a/x.mp4", "b/x.mp4"]

    for index in (1, 2):
        make_clip(tmp_path / "frames" / f"{index}.png", frames=1)
    run(load=model, input=tmp_path / "frames", output=tmp_path / "joined.mp4")
    assert frames_of(tmp_path / "joined.mp4").shape[1] == 2
    run(load=model, input=tmp_path / "frames", output=tmp_path / "stills", frame_folders=False)
    assert files_in(tmp_path / "stills") == ["1.png", "2.png"]
