"""Which model a task runs, and that all of it runs."""

import shutil

import pytest
import torch
import yaml

from sgm.errors import UserError
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from tests.helpers.weights import assert_same_weights, snapshot
from vae_modules import load_vae

REGULARIZER = "model.params.regularizer_config.target"


class Quantiser(torch.nn.Module):
    """Depends on all that a regulariser is given: the mean, the log-variance and the frame's index."""

    def forward(self, moments, seeds=None, start=0):
        mean, log_variance = moments.chunk(2, dim=1)
        index = torch.arange(start, start + mean.shape[2]).view(-1, 1, 1)
        return (4 * (mean + log_variance)).round() / 4 + index / 4, {}


@pytest.mark.parametrize("window", [8, "clip"])
def test_every_task_applies_the_regulariser(window, model, tmp_path):
    architecture = load_vae(model).architecture
    architecture["params"]["regularizer_config"] = {"target": f"{__name__}.Quantiser"}
    for network in ("encoder_config", "decoder_config"):
        architecture["params"][network]["params"]["norm_window"] = window
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": architecture}))
    clip = make_clip(tmp_path / "in.mp4", frames=17)
    vae = load_vae(model, torch.float64, config=architecture).requires_grad_(False)
    moments, _ = vae.encode(frames_of(clip)[None].double(), unregularized=True)
    expected = vae.decode(Quantiser()(moments)[0])[0]

    flags = {"load": model, "base": tmp_path / "model.yaml", "dtype": "float64", "overwrite": True}
    latent, output = tmp_path / "z.safetensors", tmp_path / "out.mp4"
    run(input=clip, output=output, lossless=True, **flags)
    assert_shows(output, expected)
    for store in ("moments", "sample"):
        run(task="encode", input=clip, output=latent, store=store, scaled=True, **flags)
        run(task="decode", input=latent, output=output, lossless=True, **flags)
        assert_shows(output, expected)


def test_a_sample_from_another_regulariser_is_stale(model, tmp_path, capsys):
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": load_vae(model).architecture}))
    flags = {"task": "encode", "load": model, "base": tmp_path / "model.yaml", "store": "sample"}
    clip, quantising = make_clip(tmp_path / "in.mp4", frames=1), f"{REGULARIZER}={__name__}.Quantiser"
    for words, expected in (([], "Wrote"), ([quantising], "Wrote"), ([quantising], "up to date")):
        run(*words, input=clip, output=tmp_path / "z.safetensors", **flags)
        assert expected in capsys.readouterr().out


def test_a_revision_and_a_subfolder_choose_the_model(model, changed_model, tmp_path, monkeypatch):
    hub, chosen = tmp_path / "hub", changed_model("decoder", by=0.5)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(model, snapshot(hub) / "tuned")
    shutil.copytree(model, snapshot(hub, "v2") / "vae")
    shutil.copytree(chosen, snapshot(hub, "v2") / "tuned")

    for flags in ({"load": "someone/tiny-vae", "revision": "v2"}, {"load": snapshot(hub, "v2")}):
        flags |= {"task": "export", "subfolder": "tuned", "overwrite": True}
        run(output=tmp_path / "out", **flags)
        assert_same_weights(load_vae(tmp_path / "out"), load_vae(chosen))
        shutil.rmtree(tmp_path / "out")
        with pytest.raises(UserError, match="would replace the input"):
            run(output=snapshot(hub, "v2") / "tuned", **flags)
    with pytest.raises(UserError, match="is for a Hugging Face id"):
        run(task="export", load=model, revision="v2", output=tmp_path / "out")


def test_a_models_name_may_start_with_a_tilde(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "~take1")
    run(task="export", load="~take1", output="~take2")
    assert_same_weights(load_vae("~take2"), load_vae(model))


def test_a_broken_link_to_a_model_is_called_that(tmp_path):
    (tmp_path / "model").symlink_to("gone")
    with pytest.raises(UserError, match="model is a link that leads nowhere"):
        run(task="export", load=tmp_path / "model", output=tmp_path / "out")


def test_the_commands_run_a_clip_decoder_behind_a_windowed_encoder(saved, tmp_path):
    _, folder = saved("cogvideox")
    config = load_vae(folder).architecture
    config["params"]["decoder_config"]["params"]["norm_window"] = "clip"
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": config}))
    clip, vae = (
        make_clip(tmp_path / "in.mp4", frames=17),
        load_vae(folder, config=config).requires_grad_(False),
    )
    flags = {"load": folder, "base": tmp_path / "model.yaml", "overwrite": True}
    run(task="encode", input=clip, output=tmp_path / "z.safetensors", **flags)
    for task, given in (("reconstruct", clip), ("decode", tmp_path / "z.safetensors")):
        run(task=task, input=given, dry_run=True, **flags)
        run(task=task, input=given, output=tmp_path / "out.mp4", lossless=True, **flags)
        assert_shows(tmp_path / "out.mp4", vae.decode(vae.encode(frames_of(clip)[None], sample=False))[0])


@pytest.mark.parametrize("task", ["reconstruct", "encode"])
def test_one_line_says_what_runs(task, model, tmp_path, caplog):
    clip = make_clip(tmp_path / "in.mp4", frames=1)
    with caplog.at_level("INFO"):
        run(
            "plan.kernels=plain",
            task=task,
            load=model,
            input=clip,
            output=f"{tmp_path}/out/",
            dtype="bfloat16",
            device="cpu",
        )
    assert [line for line in caplog.messages if line.startswith("Loaded")] == [
        "Loaded CogVideoX; compression 4x8x8, 3 to 4 channels; device cpu; bfloat16; backend plain"
    ]
