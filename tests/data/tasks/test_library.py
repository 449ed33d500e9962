"""The functions behind the tasks, called from Python."""

import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import load_file

from sgm.data import (
    ReadOptions,
    decode_latents,
    encode_videos,
    encoder_fingerprint,
    generate_video,
    list_videos,
    map_files,
)
from sgm.errors import UserError
from sgm.metrics import evaluate_videos, psnr, reconstruct_videos
from tests.helpers.sampling import assert_shows, files_in, frames_of, make_clip, run
from vae_modules import load_vae

GOOD = ["a/x.mp4", "b/x.mov", "b/x.mp4"]


@pytest.fixture
def vae(model):
    return load_vae(model)  # with gradients on, as users get it


def names(files):
    return [file.name for file in files]


def test_encoding_and_decoding_return_what_they_wrote_and_print_nothing(
    vae, reference, clips, tmp_path, capsys
):
    encoded = encode_videos(vae, clips, tmp_path / "latents")
    assert (names(encoded.done), names(encoded.failed)) == (GOOD, ["cut_short.mp4"])
    latent, video = next(iter(encoded.done.values())), frames_of(clips / GOOD[0])[None]
    assert (latent.shape, latent.video.frames, latent.was_encoded) == ((1, 8, 5, 2, 3), 17, True)
    expected = reference.encode(video).latent_dist.parameters
    torch.testing.assert_close(load_file(latent.path)["moments"], expected, rtol=0, atol=1e-4)

    again = encode_videos(vae, str(clips), str(tmp_path / "latents"), verify=True)
    assert again.done == {file: latent._replace(was_encoded=False) for file, latent in encoded.done.items()}

    decoded = decode_latents(vae, tmp_path / "latents", tmp_path / "videos", lossless=True)
    assert [result.video.frames for result in decoded.done.values()] == [17, 1, 6]
    assert_shows(next(iter(decoded.done.values())).path, reference(video).sample[0])
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("dtype", "fps"), [("float32", Fraction(12000, 1001)), ("bfloat16", 12)])
def test_python_finds_the_commands_latents_up_to_date(dtype, fps, vae, model, tmp_path):
    clip, path = make_clip(tmp_path / "in.mp4"), tmp_path / "z.safetensors"
    options = {"store": "sample", "seed": 3, "scaled": True}
    run(task="encode", load=model, input=clip, output=path, dtype=dtype, size="8x16", fps=fps, **options)
    options["fingerprint"] = encoder_fingerprint(vae) if dtype == "bfloat16" else None
    results = encode_videos(vae.to(getattr(torch, dtype)), clip, path, ReadOptions((8, 16), fps), **options)
    assert [latent.was_encoded for latent in results.done.values()] == [False]


def test_reconstruction_and_evaluation_agree(vae, reference, clips, tmp_path, capsys):
    read = ReadOptions(max_frames=9)
    written = reconstruct_videos(vae, clips, tmp_path / "out", read, lossless=True)
    evaluation = evaluate_videos(vae, clips, read, perceptual=lambda a, b: torch.ones(len(a)))
    assert capsys.readouterr() == ("", "")

    video, first = frames_of(clips / GOOD[0])[:, :9], next(iter(written.done.values()))
    expected = reference(video[None]).sample[0].clamp(-1, 1)
    assert_shows(first.path, expected)
    assert first.psnr == pytest.approx(psnr(video, expected), abs=1e-4)
    scores = {file: clip.scores["psnr"] for file, clip in evaluation.done.items()}
    assert scores == pytest.approx({file: result.psnr for file, result in written.done.items()})
    assert (evaluation.mean["perceptual"], evaluation.latents.std.shape) == (1, (4,))
    evaluation.save(tmp_path / "scores.json", model="mine")
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert (saved["model"], saved["mean"]) == ("mine", evaluation.mean)


def test_an_evaluation_in_which_every_file_fails_says_why(vae, tmp_path):
    (tmp_path / "empty.mp4").touch()
    evaluation = evaluate_videos(vae, tmp_path)
    assert "is empty" in next(iter(evaluation.failed.values()))
    assert evaluation.mean == {} and "Mean of 0" in evaluation.table()


def test_mistakes_raise_and_cost_no_file(vae, clips, tmp_path):
    clip, noise = clips / GOOD[0], generate_video(vae, tmp_path / "noise.mp4", (2, 8, 10)).path
    before = {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)}
    for message, call in {
        "would replace the input": lambda: reconstruct_videos(vae, clip, clip, overwrite=True),
        "noise.mp4 already exists": lambda: generate_video(vae, noise, (1, 8, 8)),
        "cut_short.mp4": lambda: evaluate_videos(vae, clips / "cut_short.mp4"),
        "moments or sample": lambda: encode_videos(vae, clips, tmp_path / "latents", store="mean"),
        "holds no latents": lambda: decode_latents(vae, clips, tmp_path / "videos"),
        "a source, a config or both": lambda: load_vae(None),
    }.items():
        with pytest.raises(UserError, match=message):
            call()
    assert {name: (tmp_path / name).read_bytes() for name in files_in(tmp_path)} == before


def test_work_of_ones_own_runs_without_gradients_and_may_fail(vae, clips):
    def latent_frames(replica, file):
        with replica.encode([frames_of(file.path)[None]]) as chunks:
            moments = torch.cat(list(chunks), dim=2)
        assert not moments.requires_grad
        return moments.shape[2]

    results = map_files(vae, list_videos(clips), latent_frames)
    assert (list(results.done.values()), names(results.failed)) == ([5, 1, 3], ["cut_short.mp4"])


def test_a_config_alone_builds_its_ckpt_path_or_an_untrained_model(vae, model):
    config, key = vae.architecture, "decoder.conv_out.conv.bias"
    assert not torch.equal(load_vae(None, config=config).state_dict()[key], vae.state_dict()[key])
    config["params"]["ckpt_path"] = str(model)
    torch.testing.assert_close(load_vae(None, config=config).state_dict(), vae.state_dict(), rtol=0, atol=0)
