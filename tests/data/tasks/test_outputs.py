"""No output lands on an input, a model or another job's result."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sgm.errors import UserError
from sgm.io.files import lock_output
from sgm.runs.checkpoint import Checkpoint
from sgm.training.checkpoint_manager import CheckpointManager
from tests.helpers.sampling import files_in, make_clip, run
from vae_modules import load_vae
from vae_modules.commands.sample_models import NamedModels

WEIGHTS = "diffusion_pytorch_model.safetensors"
HUB_SNAPSHOT = "hub/models--org--vae/snapshots/abc"


@pytest.fixture(scope="module")
def belongings(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("belongings")
    for name in ("v.mp4", "clips/x.mp4", "pipe/made/x.mp4"):
        make_clip(folder / name)
    for name in ("1.png", "2.png"):
        make_clip(folder / "frames" / name, frames=1)
    for name in ("model", "pipe/vae", "pipe/unet", HUB_SNAPSHOT):
        shutil.copytree(model, folder / name)
    (folder / "link").symlink_to("clips")
    (folder / "hard.mp4").hardlink_to(folder / "v.mp4")
    (folder / "list.txt").write_text("v.mp4\n")
    (folder / "clips/metadata.csv").write_text("file_name,text\nx.mp4,noise\n")
    (folder / "my.yaml").write_text("args: {}\n")
    torch.save(torch.zeros(1, 4, 1, 2, 2), folder / "z.pt")
    vae, training = load_vae(model), CheckpointManager(folder / "run")
    training.claim(None)
    record = {
        "architecture": vae.architecture,
        "latent_scale": vae.latent_scale.to_record(),
        "source_config": {},
    }
    for step in ("1", "2"):
        Checkpoint(folder / "run" / step).write(record, vae.state_dict(), {}, {})
    training.publish(2, None)
    training.close()
    return folder


def contents(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder)}


@pytest.mark.parametrize("spelling", ["{}", "new/../{}", "link/../new/deeper/../../{}"])
@pytest.mark.parametrize(
    ("task", "output", "flags"),
    [
        ("reconstruct", "v.mp4", {}),
        ("reconstruct", "hard.mp4", {}),
        ("reconstruct", "link", {"input": "clips"}),
        ("reconstruct", "clips", {"input": "link/x.mp4"}),
        ("generate", "v.mp4", {}),
        ("decode", "z.pt", {"input": "z.pt"}),
        ("encode", f"model/{WEIGHTS}", {}),
        ("encode", f"{HUB_SNAPSHOT}/{WEIGHTS}", {"load": "org/vae"}),
        ("encode", "run/1/raw_weights.safetensors", {"load": "run/latest"}),
        ("evaluate", "model/config.json", {}),
        ("evaluate", "run/run.json", {"load": "run/2"}),
        ("evaluate", "pipe/unet/config.json", {"perceptual_weights": "pipe/unet"}),
        ("evaluate", "frames/2.png", {"input": "frames"}),
        ("evaluate", "list.txt", {"input": "list.txt"}),
        ("evaluate", "clips/metadata.csv", {"input": "clips"}),
        ("evaluate", "pipe/made/x.mp4", {"input": "clips", "reconstructions": "pipe/made"}),
        ("evaluate", "my.yaml", {"base": "my.yaml"}),
        ("export", "model", {}),
        ("export", "pipe/vae", {"load": "pipe"}),
        ("export", "pipe/unet", {"load": "pipe"}),
        ("export", "run/2/mp_rank_00_model_states.pt", {"load": "run"}),
    ],
)
def test_no_spelling_lets_an_output_replace_an_input(task, output, flags, spelling, belongings, monkeypatch):
    monkeypatch.chdir(belongings)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    before, flags = contents(belongings), {"load": "model", "input": "v.mp4", **flags}
    with pytest.raises(UserError, match="would replace the input"):
        run(task=task, output=spelling.format(output), overwrite=True, **flags)
    assert contents(belongings) == before and not (belongings / "new").exists()


@pytest.mark.parametrize(
    ("task", "output"),
    [
        ("reconstruct", "model/out.mp4"),
        ("encode", "model/z.safetensors"),
        ("evaluate", "model/scores.json"),
        ("export", "run/exported"),
    ],
)
def test_results_kept_with_a_model_may_be_replaced(task, output, belongings, tmp_path):
    model = output.partition("/")[0]
    flags = {"load": shutil.copytree(belongings / model, tmp_path / model), "input": belongings / "frames"}
    run(task=task, output=tmp_path / output, perceptual="none", **flags)
    before = files_in(tmp_path)
    run(task=task, output=tmp_path / output, perceptual="none", overwrite=True, **flags)
    assert files_in(tmp_path) == before


def during_loading(monkeypatch, other_job):
    """Runs `other_job` once the next job has checked its outputs. Returns its future, in a list."""
    load, futures = NamedModels.load, []

    def load_after_it(*args, **options):
        monkeypatch.setattr(NamedModels, "load", load)
        with ThreadPoolExecutor() as pool:
            futures.append(pool.submit(other_job))
        return load(*args, **options)

    monkeypatch.setattr(NamedModels, "load", load_after_it)
    return futures


@pytest.mark.parametrize(
    ("task", "source", "output"),
    [
        ("reconstruct", "v.mp4", "out.mp4"),
        ("reconstruct", "clips", "out"),
        ("encode", "clips", "out"),
        ("evaluate", "v.mp4", "out.json"),
        ("export", "v.mp4", "out"),
    ],
)
def test_the_later_of_two_jobs_is_refused(task, source, output, model, belongings, tmp_path, monkeypatch):
    flags = {"task": task, "load": model, "input": belongings / source, "perceptual": "none"}
    later = during_loading(monkeypatch, lambda: run(output=tmp_path / output, overwrite=True, **flags))
    run(output=tmp_path / output, **flags)
    with pytest.raises(UserError, match="Another job is writing"):
        later[0].result()
    assert files_in(tmp_path) and not list(tmp_path.rglob(".*"))


def test_a_video_that_appears_meanwhile_is_kept(model, belongings, tmp_path, monkeypatch):
    during_loading(monkeypatch, lambda: (tmp_path / "x.mp4").write_text("another job's"))
    with pytest.raises(UserError, match="1 of 1 files failed"):
        run(load=model, input=belongings / "clips", output=tmp_path)
    assert (tmp_path / "x.mp4").read_text() == "another job's"


@pytest.mark.parametrize("task", ["reconstruct", "decode"])
def test_jobs_share_a_folder_but_no_file(task, model, tmp_path, monkeypatch, capsys):
    suffix = ".mp4" if task == "reconstruct" else ".pt"
    for name in ("first/a", "first/b", "second/c", "second/d"):
        path = make_clip(tmp_path / f"{name}.mp4", frames=1)
        if task == "decode":
            torch.save(torch.zeros(1, 4, 1, 2, 2), path.with_suffix(suffix))
    flags = {"task": task, "load": model, "output": tmp_path / "out", "scaled": False}
    later = during_loading(monkeypatch, lambda: run(input=tmp_path / "second", **flags))
    with lock_output(tmp_path / "out/b.mp4"), pytest.raises(UserError, match="1 of 2 files failed"):
        run(input=tmp_path / "first", **flags)
    later[0].result()
    assert files_in(tmp_path / "out") == ["a.mp4", "c.mp4", "d.mp4"]
    assert f"1 of 2 files failed:\n  b{suffix}: Another job is writing" in capsys.readouterr().out


def test_a_first_output_that_cannot_be_written_fails_alone(model, tmp_path):
    for name in ("in/a/x.mp4", "in/b/x.mp4"):
        make_clip(tmp_path / name, frames=1)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").touch()
    run(load=model, input=tmp_path / "in", output=tmp_path / "out", max_failure_share=0.5)
    assert files_in(tmp_path / "out") == ["a", "b/x.mp4"]
