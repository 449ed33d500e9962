"""Several ranks give one process's files, and a failure on one of them stops or spares all alike."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from sgm.errors import UserError
from tests.helpers.paths import ROOT, VIDEOS
from tests.helpers.ranks import launch
from tests.helpers.sampling import CLEAN, assert_shows, command_line, files_in, frames_of, make_clip, run


def run_every_task(model, clips, out, *plan):
    plan = (*plan, "args.max_failure_share=0.4")
    run(*plan, load=model, input=clips, output=out / "videos", lossless=True)
    run(*plan, task="encode", load=model, input=clips, output=out / "latents", store="sample")
    run(*plan, task="decode", load=model, input=out / "latents", output=out / "decoded", lossless=True)
    run(*plan, task="evaluate", load=model, input=clips, output=out / "scores.json", perceptual="none")
    run(*plan, task="generate", load=model, output=out / "noise.mp4", size=16, lossless=True)
    run(*plan, task="export", load=model, output=out / "exported")


@pytest.mark.full
def test_two_replicas_of_two_ranks_equal_one_process(model, clips, tmp_path):
    (clips / "empty.mp4").touch()
    one, four = tmp_path / "one", tmp_path / "four"
    run_every_task(model, clips, one)
    launch(run_every_task, 4, model, clips, four, "plan.time=2", "plan.chunk_frames=8")

    assert files_in(four) == files_in(one)
    for name in files_in(one):
        if name.endswith(".mp4"):
            assert_shows(four / name, frames_of(one / name))
        elif name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(four / name), load_file(one / name), rtol=0, atol=1e-4)
    ours, expected = (json.loads((out / "scores.json").read_text()) for out in (four, one))
    assert (ours["count"], ours["failed"]) == (3, expected["failed"])
    assert ours["mean"] == pytest.approx(expected["mean"], abs=1e-4)
    assert ours["latents"]["std"] == pytest.approx(expected["latents"]["std"], abs=1e-4)

    # What four ranks encoded is up to date for one.
    written = {path: path.stat().st_ino for path in (four / "latents").rglob("*.safetensors")}
    run(
        task="encode", load=model, input=clips, output=four / "latents", store="sample", max_failure_share=0.4
    )
    assert {path: path.stat().st_ino for path in written} == written


def fail_then_succeed(model, other_model, clip, out):
    def message(*words, **flags):
        with pytest.raises(UserError) as error:
            run("plan.height=2", "plan.chunk_frames=8", *words, load=model, **flags)
        return str(error.value)

    def as_replicas(**on_rank_1):
        flags = {"task": "encode", "load": model, "input": clip.parent, "output": out}
        with pytest.raises(UserError) as error:
            run(**flags | (on_rank_1 if dist.get_rank() else {}))
        return str(error.value)

    messages = [
        message(input=VIDEOS / "no_index.mp4", output=out / "unopened.mp4"),
        message(input=VIDEOS / "cut_short.mp4", output=out / "unread.mp4"),
        message(input=clip, output=out / "unwritten.png"),
        message("plan.memory=1KiB", input=clip, output=out / "unplanned.mp4"),
        message(input=VIDEOS / "ycgco.mp4", output=out / "unconverted.mp4"),
        as_replicas(size=8),
        as_replicas(load=other_model),
    ]
    run("plan.height=2", load=model, input=clip, output=out / "good.mp4")
    return messages


def test_a_failure_on_the_leader_reaches_its_group_and_leaves_it_in_step(model, changed_model, tmp_path):
    clip = make_clip(tmp_path / "in.mp4", frames=41)
    leader, follower = launch(
        fail_then_succeed, 2, model, changed_model("encoder"), clip, tmp_path / "out", timeout=90
    )
    assert leader == follower
    causes = ["no_index.mp4", "cut_short.mp4", "only one frame", "1KiB", "YCgCo"]
    causes += ["disagree on --size: None on rank 0, but 8 on rank 1", "checksum of the model's weights"]
    for message, cause in zip(leader, causes, strict=True):
        assert cause in message
    assert files_in(tmp_path / "out") == ["good.mp4"]


def torchrun(*words, **flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    line = [*launcher, str(ROOT / "sample_video.py"), *command_line(*words, **flags)]
    return subprocess.run(line, capture_output=True, text=True, timeout=180, check=False)


@pytest.mark.full
def test_torchrun_names_idle_ranks_and_prints_the_result_once(model, tmp_path):
    result = torchrun(load=model, input=CLEAN, output=tmp_path / "out.mp4")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("PSNR") == 1
    assert result.stderr.count("idle replicas") == result.stderr.count("plan.time=2") == 1
    assert frames_of(tmp_path / "out.mp4").shape == (3, 18, 64, 96)


@pytest.mark.full
def test_torchrun_prints_a_mistake_once(model, tmp_path):
    result = torchrun("plan.time=2", load=model, input=VIDEOS / "cut_short.mp4", output=tmp_path / "out.mp4")
    assert result.returncode != 0
    assert result.stderr.count(f"Error: {VIDEOS / 'cut_short.mp4'}") == 1
    assert "UserError" not in result.stderr
    assert files_in(tmp_path) == []


def test_sampling_imports_no_training_library(model, tmp_path):
    line = command_line(task="evaluate", load=model, input=CLEAN, size=16, perceptual="none")
    program = (
        "import sys; from vae_modules.commands.sample import main; main(sys.argv[1:]);"
        "assert not {'deepspeed', 'sat', 'diffusers', 'tensorboard'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *line], check=True, cwd=tmp_path, timeout=120)
