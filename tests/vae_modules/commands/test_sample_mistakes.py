"""A mistake gives a message that names it, and costs no file."""

import errno
import os
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest

from sgm.data import VideoWriter
from sgm.errors import UserError
from sgm.io.tensor_streams import TensorSpool
from tests.helpers.paths import ROOT, VIDEOS
from tests.helpers.sampling import CLEAN, files_in, frames_of, make_clip, run
from vae_modules import load_vae
from vae_modules.commands.sample_args import TASKS, SampleArgs


@pytest.mark.parametrize(
    ("words", "flags", "message"),
    [
        ((), {"input": "nowhere.mp4"}, "nowhere.mp4 does not exist"),
        ((), {"input": VIDEOS / "audio_only.mp4"}, "audio_only.mp4"),
        ((), {"input": VIDEOS / "cut_short.mp4"}, "cut_short.mp4"),
        (
            (),
            {"input": VIDEOS / "cut_short.mp4", "task": "encode", "output": "z.safetensors"},
            "cut_short.mp4",
        ),
        ((), {"input": VIDEOS}, "--output must be a folder"),
        ((), {"input": ""}, "needs --input"),
        ((), {"output": ""}, "needs --output"),
        ((), {"load": ""}, "needs --load"),
        ((), {"load": "no-model"}, "no-model does not exist"),
        ((), {"output": "out.xyz"}, r"End it in one of \.mp4"),
        ((), {"output": "out.png"}, "holds only one frame"),
        ((), {"task": "encode"}, r"End the name out.mp4 in \.safetensors"),
        ((), {"task": "decode"}, "is not a safetensors or PyTorch file"),
        ((), {"task": "generate", "size": "90000x90000"}, "limit"),
        ((), {"task": "export", "dry_run": True}, "no plan to show"),
        ((), {"task": "export", "output": "x" * 300}, "Cannot write.*name too long"),
        ((), {"task": "export", "output": "new/" + "x" * 300}, "Cannot write.*name too long"),
        ((), {"task": "export", "output": "x" * 300 + ".pt"}, "Cannot write.*name too long"),
        ((), {"output": "x" * 300 + ".mp4"}, "Cannot write.*name too long"),
        ((), {"task": "encode", "output": "x" * 300 + ".safetensors"}, "Cannot write.*name too long"),
        ((), {"task": "evaluate", "output": "x" * 300, "perceptual": "none"}, "Cannot write.*name too long"),
        ((), {"size": "big"}, "HEIGHTxWIDTH"),
        ((), {"frames": 0}, "--frames must be a positive number"),
        ((), {"frames": 10**30}, "--frames must be a positive number up to"),
        ((), {"fps": 1e30}, "--fps must be a positive number up to"),
        ((), {"read_timeout": 1e30}, "--read-timeout must be a positive number up to"),
        ((), {"size": "9" * 5000}, "size"),
        (("--load", "first"), {}, "takes one --load, not first and"),
        (("--input", "first.mp4"), {}, "--input takes one value, not first.mp4 and"),
        ((), {"ema": False}, "--no-ema .* is not a run"),
        ((), {"load": "vae.safetensors", "variant": "fp16"}, "--variant is for a diffusers folder"),
        ((), {"task": "decode", "size": 64}, "would ignore --size"),
        (("args.clip_frames=5",), {}, "would ignore --clip-frames, which goes with --task encode"),
        ((), {"task": "evaluate", "frechet_weights": "x"}, "goes with --frechet resnet18"),
        (("args.task=encod",), {}, "Choose one of: reconstruct"),
        (("args.losless=true",), {}, "nearest valid key is lossless"),
        (("plan.time=2",), {}, "does not divide"),
        (("plan.memory=1KiB",), {}, "tiles"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(words, flags, message, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run(*words, **{"load": model, "input": CLEAN, "output": "out.mp4", **flags})
    assert files_in(tmp_path) == []


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("reconstruct", "out.mp4"),
        ("encode", "out.safetensors"),
        ("generate", "out.mp4"),
        ("evaluate", "out.json"),
        ("export", "out.pt"),
    ],
)
def test_an_existing_output_is_replaced_only_when_asked(task, name, model, tmp_path):
    output = tmp_path / name
    output.write_text("precious")
    flags = {"task": task, "load": model, "input": CLEAN, "output": output, "size": 16, "perceptual": "none"}
    with pytest.raises(UserError, match="--overwrite"):
        run(**flags)
    assert output.read_text() == "precious"
    run(**flags, overwrite=True)
    assert output.read_bytes() != b"precious"


def test_an_input_is_never_replaced(model, clips, tmp_path):
    clip = clips / "a" / "x.mp4"
    before = clip.read_bytes()
    (tmp_path / "link.mp4").symlink_to(clip)
    for source, output in ((clip, clip), (clip, tmp_path / "link.mp4"), (clips, clips)):
        with pytest.raises(UserError, match="would replace the input"):
            run(load=model, input=source, output=output, overwrite=True)
    with pytest.raises(UserError, match="would replace the input"):
        run(task="export", load=model, output=model, overwrite=True)
    assert clip.read_bytes() == before


def test_two_inputs_cannot_share_an_output(model, clips, tmp_path):
    shutil.copy(CLEAN, clips / "b" / "x.mov.mp4")
    with pytest.raises(UserError, match="would both be written"):
        run(load=model, input=clips, output=tmp_path / "out")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(
    ("task", "name", "owner", "method"),
    [("reconstruct", "out.mp4", VideoWriter, "write"), ("encode", "out.safetensors", TensorSpool, "save")],
)
def test_ctrl_c_or_a_full_disk_leaves_the_old_output(
    failure, task, name, owner, method, model, tmp_path, monkeypatch
):
    clip = make_clip(tmp_path / "in.mp4", frames=17)
    (tmp_path / name).write_text("old")
    real = getattr(owner, method)

    def fail_afterwards(*args):
        real(*args)
        raise failure

    monkeypatch.setattr(owner, method, fail_afterwards)
    with pytest.raises(UserError if isinstance(failure, OSError) else KeyboardInterrupt):
        run(task=task, load=model, input=clip, output=tmp_path / name, overwrite=True)
    assert files_in(tmp_path) == ["in.mp4", name]
    assert (tmp_path / name).read_text() == "old"


@pytest.mark.parametrize(
    ("task", "name"), [("reconstruct", "x.mp4"), ("encode", "x.safetensors"), ("evaluate", "x.json")]
)
def test_non_finite_results_are_reported(task, name, changed_model, tmp_path):
    broken = changed_model("encoder", by=float("nan"))
    with pytest.raises(UserError, match="non-finite"):
        run(task=task, load=broken, input=CLEAN, size=16, output=tmp_path / "out" / name, perceptual="none")
    assert files_in(tmp_path / "out") == []


@pytest.mark.parametrize(
    ("args", "unused"),
    [
        ({"task": "decode", "frames": 5, "lossless": True}, ["--frames"]),
        ({"task": "decode", "frames": 5, "side_by_side": True, "dry_run": True}, ["--side-by-side"]),
        ({"task": "encode", "seed": 1, "verify": True, "overwrite": True}, ["--seed", "--verify"]),
        ({"task": "encode", "seed": 1, "store": "sample"}, []),
        ({"task": "evaluate", "perceptual": "none", "perceptual_weights": "x"}, ["--perceptual-weights"]),
        ({"task": "export", "device": "cpu", "frame_folders": False}, ["--device", "--no-frame-folders"]),
    ],
)
def test_a_flag_that_the_task_ignores_is_named(args, unused):
    assert SampleArgs(**args).unused_flags() == unused


def test_flags_that_the_model_or_the_files_make_idle_are_warned_of(model, tmp_path, caplog):
    flags = {"load": model, "input": make_clip(tmp_path / "in.mp4", frames=1)}
    run(task="evaluate", perceptual="none", side_by_side=True, **flags)
    run(task="encode", output=tmp_path / "z.safetensors", **flags)
    run("plan.tiles=64", task="export", load=model, output=tmp_path / "exported")
    expected = [
        "--side-by-side",
        "no use of plan",
    ]
    assert all(part in message for part, message in zip(expected, caplog.messages, strict=True))


def test_one_config_serves_training_and_every_task(model, tmp_path, caplog):
    config = tmp_path / "shared.yaml"
    config.write_text("args: {train_iters: 5, ema: false, clip_frames: 5, size: 8}")
    run(base=config, load=model, input=make_clip(tmp_path / "in.mp4", 1), output=tmp_path / "out.mp4")
    assert frames_of(tmp_path / "out.mp4").shape == (3, 1, 8, 12)
    assert "makes no use of --clip-frames" in caplog.text


def test_a_hanging_video_is_skipped(model, tmp_path, capsys):
    make_clip(tmp_path / "in" / "good.mp4")
    os.mkfifo(tmp_path / "in" / "silent.mp4")
    run(
        task="encode",
        load=model,
        input=tmp_path / "in",
        output=tmp_path / "out",
        read_timeout=2,
        max_failure_share=0.5,
    )
    os.close(os.open(tmp_path / "in" / "silent.mp4", os.O_WRONLY))  # lets the abandoned thread end
    assert files_in(tmp_path / "out") == ["good.mp4.safetensors", "manifest.json"]
    assert "silent.mp4 gave no frames for 2 s" in capsys.readouterr().out


def test_help_explains_every_task_and_key_without_importing_pytorch():
    line = [sys.executable, "-X", "importtime", ROOT / "sample_video.py", "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "torch" not in result.stderr.split()
    text = result.stdout
    assert all(f"\n  {task} " in text for task in TASKS)
    assert all(f"--{option.name.replace('_', '-')}" in text for option in fields(SampleArgs))


def test_videos_are_not_written_inside_the_input_folder(model, tmp_path):
    data = tmp_path / "data"
    make_clip(data / "x.mp4")
    precious = make_clip(data / "val" / "x.mp4", seed=1)
    before = precious.read_bytes()
    for name, message in (("val", "would replace the input"), ("new", "inside the input folder")):
        with pytest.raises(UserError, match=message):
            run(load=model, input=data, output=data / name, overwrite=True)
    assert precious.read_bytes() == before and files_in(data) == ["val/x.mp4", "x.mp4"]

    run(task="encode", load=model, input=data, output=data / "val")
    assert files_in(data / "val") == ["manifest.json", "val/x.mp4.safetensors", "x.mp4", "x.mp4.safetensors"]


def test_a_pipelines_folder_is_not_exported_onto(model, tmp_path):
    shutil.copytree(model, tmp_path / "pipe" / "vae")
    before = files_in(tmp_path)
    for overwrite in ({}, {"overwrite": True}):
        with pytest.raises(UserError, match=r"is a pipeline.*pipe/vae"):
            run(task="export", load=model, output=tmp_path / "pipe", **overwrite)
    with pytest.raises(UserError, match=r"is a pipeline.*pipe/vae"):
        load_vae(model).save_pretrained(tmp_path / "pipe")
    assert files_in(tmp_path) == before
