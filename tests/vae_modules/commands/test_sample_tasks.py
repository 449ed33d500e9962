"""generate, evaluate, export and --dry-run."""

import json

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import save_file
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from sgm.errors import UserError
from sgm.metrics.perceptual import PerceptualDistance, ResNet18
from sgm.runs.checkpoint import Checkpoint
from tests.helpers.paths import VIDEOS
from tests.helpers.sampling import CLEAN, assert_shows, files_in, frames_of, make_clip, run
from vae_modules import Plan, load_vae


def test_generate_decodes_seeded_noise(model, reference, tmp_path):
    run(task="generate", load=model, output=tmp_path / "a.mp4", size="16x24", frames=9, seed=5, lossless=True)
    generator = torch.Generator().manual_seed(5)
    noise = torch.cat([torch.randn(1, 4, 1, 2, 3, generator=generator) for _ in range(3)], dim=2)
    assert_shows(tmp_path / "a.mp4", reference.decode(noise / 0.7).sample[0])

    run(task="generate", load=model, output=tmp_path / "b.mp4", size="10x30", frames=6)
    assert frames_of(tmp_path / "b.mp4").shape == (3, 6, 10, 30)


def test_evaluate_agrees_with_diffusers_and_scikit_image(model, reference, tmp_path, capsys):
    paths = [make_clip(tmp_path / "in" / f"{length}.mp4", length, seed=length) for length in (9, 17)]
    (tmp_path / "in" / "empty.mp4").touch()
    (tmp_path / "backbone").mkdir()
    save_file(ResNet18().state_dict(), tmp_path / "backbone" / "model.safetensors")
    backbone = {"perceptual": "resnet18", "perceptual_weights": tmp_path / "backbone"}
    with pytest.raises(UserError, match="1 of 3 files failed"):
        run(task="evaluate", load=model, input=tmp_path / "in", output=tmp_path / "scores.json", **backbone)

    distance, expected, means = PerceptualDistance(*backbone.values()), [], []
    gaussian = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1, "channel_axis": 0}
    for video in map(frames_of, paths):
        means.append(reference.encode(video[None]).latent_dist.mean)
        result = reference.decode(means[-1]).sample[0].clamp(-1, 1)
        a, b = (video.numpy() + 1) / 2, (result.numpy() + 1) / 2
        ssim = np.mean([structural_similarity(a[:, t], b[:, t], **gaussian) for t in range(a.shape[1])])
        perceptual = distance(video.transpose(0, 1), result.transpose(0, 1)).mean().item()
        expected.append(
            [
                peak_signal_noise_ratio(a, b, data_range=1),
                ssim,
                perceptual,
                abs(np.diff(a - b, axis=1)).mean(),
            ]
        )

    report = json.loads((tmp_path / "scores.json").read_text())
    measured = [report["mean"][name] for name in ("psnr", "ssim", "perceptual", "flicker")]
    assert measured == pytest.approx(np.mean(expected, axis=0), abs=1e-4)
    pooled = torch.cat(means, dim=2).numpy()
    assert report["latents"]["mean"] == pytest.approx(pooled.mean((0, 2, 3, 4)), abs=1e-4)
    assert report["latents"]["std"] == pytest.approx(pooled.std((0, 2, 3, 4)), abs=1e-4)
    assert [clip["frames"] for clip in report["clips"]] == [9, 17]
    assert [failure["source"] for failure in report["failed"]] == ["empty.mp4"]
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Mean of 2"))
    assert row.split()[3] == f"{measured[0]:.2f}"


def test_missing_perceptual_weights_name_the_ways_out(model, tmp_path):
    with pytest.raises(UserError, match=r"--perceptual resnet18.*--perceptual none"):
        run(task="evaluate", load=model, input=CLEAN, perceptual_weights=tmp_path)


def test_export_writes_what_diffusers_loads(model, reference, tmp_path):
    run(task="export", load=model, output=tmp_path / "exported")
    exported = type(reference).from_pretrained(tmp_path / "exported")
    torch.testing.assert_close(exported.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert exported.config.scaling_factor == 0.7


def test_a_run_gives_its_averaged_weights_unless_the_raw_ones_are_asked_for(model, tmp_path):
    vae, key = load_vae(model), "decoder.conv_out.conv.bias"
    record = {"architecture": vae.architecture, "latent_scale": {"scaling_factor": 2}, "source_config": {}}
    Checkpoint(tmp_path / "10").write(record, vae.state_dict(), {key: torch.ones(3)}, {})
    for ema, expected in ((True, vae.state_dict()[key]), (False, torch.ones(3))):
        run(task="export", load=tmp_path / "10", output=tmp_path / "out", ema=ema, overwrite=True)
        assert torch.equal(load_vae(tmp_path / "out").state_dict()[key], expected)


def test_a_cogvideox_config_with_a_sat_file_needs_no_load(model, reference, tmp_path):
    run(task="export", load=model, output=tmp_path / "3d-vae.pt")
    block = load_vae(model).architecture
    block["params"] |= {"ckpt_path": str(tmp_path / "3d-vae.pt"), "ignore_keys": ["loss"], "cp_size": 1}
    (tmp_path / "cogvideox.yaml").write_text(yaml.safe_dump({"model": {"first_stage_config": block}}))
    clip = make_clip(tmp_path / "in.mp4")
    run(base=tmp_path / "cogvideox.yaml", input=clip, output=tmp_path / "out.mp4", lossless=True)
    assert_shows(tmp_path / "out.mp4", reference(frames_of(clip)[None]).sample[0])


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({"task": "decode", "size": "1080x1920", "frames": 241}, (241, 1080, 1920)),
        ({"task": "encode", "input": VIDEOS / "odd_85x49.webm"}, (14, 49, 85)),
        ({"task": "reconstruct", "input": CLEAN, "size": 32, "frames": 5}, (5, 32, 48)),
    ],
)
def test_a_dry_run_needs_neither_the_ranks_nor_the_weights(flags, shape, model, tmp_path, capsys):
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    run(
        "plan.time=4",
        "plan.height=2",
        load=tmp_path,
        output=tmp_path / "x",
        dry_run=True,
        device="cpu",
        **flags,
    )
    expected = load_vae(model).describe_plan(flags["task"], *shape, plan=Plan(time=4, height=2))
    heading, description = capsys.readouterr().out.split("\n", 1)
    assert "{} frames, {} high, {} wide".format(*shape) in heading
    assert description == expected + "\n"
    assert files_in(tmp_path) == ["config.json"]


def test_a_dry_run_takes_a_folder_of_latents_or_a_config_alone(model, clips, tmp_path, capsys):
    vae = load_vae(model)
    run(task="encode", load=model, input=clips, output=tmp_path / "latents", max_failure_share=0.25)
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": vae.architecture}))
    capsys.readouterr()
    run(base=tmp_path / "model.yaml", task="decode", input=tmp_path / "latents", dry_run=True, device="cpu")
    assert capsys.readouterr().out.startswith("To decode 17 frames, 16 high, 24 wide")


@pytest.mark.gpu
def test_cuda_gives_the_video_of_the_cpu(model, tmp_path):
    for device in ("cpu", "cuda"):
        latent = tmp_path / f"{device}.safetensors"
        flags = {"load": model, "device": device, "dtype": "float64"}
        run(task="encode", input=CLEAN, output=latent, scaled=True, **flags)
        run(task="decode", input=latent, output=tmp_path / f"{device}.mp4", lossless=True, **flags)
        run(task="evaluate", input=CLEAN, perceptual="none", **flags)
    assert_shows(tmp_path / "cuda.mp4", frames_of(tmp_path / "cpu.mp4"))
