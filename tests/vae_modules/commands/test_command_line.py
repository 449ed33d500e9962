import dataclasses
import logging
import sys

import pytest

from sgm.config import load_config
from sgm.errors import UserError
from sgm.parallel import Plan
from sgm.runs.args import TrainArgs
from sgm.training.settings import DeepSpeedSettings
from vae_modules import __version__
from vae_modules.commands import sample, train
from vae_modules.commands.command_line import CommandParser, parse_command_line
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.settings import COGVIDEOX_KEYS, SAMPLING_KEYS, read_settings

COGVIDEOX = """
args: {mode: finetune, force_train: True, train_iters: 7}
model:
  scale_factor: 0.7
  network_config: {target: dit_video_concat.DiffusionTransformer}
  first_stage_config:
    target: vae_modules.autoencoder.VideoAutoencoderInferenceWrapper
    params: {cp_size: 1, ignore_keys: [loss], loss_config: {target: torch.nn.Identity}}
deepspeed:
  steps_per_print: 50
  zero_optimization: {stage: 2, cpu_offload: false}
"""


def parse(*words):
    parser = CommandParser()
    parser.add_argument("--input")
    parser.add_argument("--dry-run", action="store_true")
    return parse_command_line(parser, [str(word) for word in words])


def test_files_then_overrides_then_flags(write):
    first = write("args: {a: 1, b: 1, c: 1, input: file, dry_run: true}", "first.yaml")
    second = write("args: {b: 2, c: 2}", "second.yaml")
    config = parse("args.d=1", "--base", first, second, "args.c=3", "args.d=2", "--input", "${x}", "args.e=4")
    assert config.get("args") == {"a": 1, "b": 2, "c": 3, "d": 2, "e": 4, "input": "${x}", "dry_run": True}


@pytest.mark.parametrize("flag", [["--local_rank=1"], ["--local-rank=1"], ["--local_rank", "1"]])
def test_a_launchers_flag_is_passed_over(flag):
    assert parse(*flag, "args.seed=3").to_dict() == {"args": {"seed": 3}}


def test_a_file_may_look_like_an_override(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("args: {seed: 3}", "lr=1e-4.yaml")
    assert parse("--base", "lr=1e-4.yaml").to_dict() == {"args": {"seed": 3}}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--base", "absent.yaml"], "absent.yaml: No such file"),
        (["a.yaml"], "go after --base"),
        (["--inptu"], "--inptu"),
        (["deepspeed=ds.json", "deepspeed.train_batch_size=2"], "Cannot read the config ds.json"),
        (["args=mine.yaml", "--dry-run"], "args must be a block.*--base"),
        (["plna.time=2"], "nearest valid key is plan"),
    ],
)
def test_a_faulty_command_line_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        parse(*words)


def test_cogvideox_keys_are_named_in_one_notice(write, caplog):
    config = load_config([write(COGVIDEOX)])
    with caplog.at_level(logging.INFO):
        settings = read_settings(config, TrainArgs)
    (notice,) = caplog.messages
    for key in ("args.mode", "args.force_train", "model.network_config", "zero_optimization.cpu_offload"):
        assert key in notice
    assert (settings.args.train_iters, settings.model.scale_factor, settings.plan) == (7, 0.7, Plan(time=1))
    assert settings.model.autoencoder["params"]["cp_size"] == 1
    assert config.section("deepspeed", DeepSpeedSettings).zero_optimization.stage == 2


@pytest.mark.parametrize(
    ("section", "cls"), [("args", TrainArgs), ("args", SampleArgs), ("deepspeed", DeepSpeedSettings)]
)
def test_no_key_of_ours_is_ignored(section, cls):
    assert not {field.name for field in dataclasses.fields(cls)} & set(COGVIDEOX_KEYS[section])


def test_one_file_serves_both_commands():
    config = load_config([], ["args.train_iters=5", "args.task=encode", "plan.time=2"])
    assert read_settings(config, TrainArgs).args.train_iters == 5
    sampling = read_settings(config, SampleArgs)
    assert (sampling.args.task, sampling.plan, sampling.model.autoencoder) == ("encode", Plan(time=2), None)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("args.train_itres=5", "nearest valid key is train_iters"),
        ("plan.hieght=2", "nearest valid key is height"),
        ("model.loss_confg.target=a.B", "nearest valid key is loss_config"),
        ("model.params.cp_size=2", "Both model.params .* and model.first_stage_config"),
    ],
)
def test_every_section_is_strict(write, override, message):
    with pytest.raises(UserError, match=message):
        read_settings(load_config([write(COGVIDEOX)], [override]), TrainArgs)


@pytest.mark.parametrize(
    ("overrides", "plan"),
    [([], Plan(time=2)), (["plan.memory=1GiB"], Plan(time=2, memory="1GiB")), (["plan.time=1"], Plan())],
)
def test_only_plan_time_replaces_cp_size(write, overrides, plan):
    config = load_config([write(COGVIDEOX)], ["model.first_stage_config.params.cp_size=2", *overrides])
    assert read_settings(config, TrainArgs).plan == plan


def test_an_ignored_key_names_ours(caplog):
    with caplog.at_level(logging.INFO):
        settings = read_settings(load_config([], ["args.bf16=1", "args.batch_size=8"]), TrainArgs)
    assert "deepspeed.bf16.enabled" in caplog.text and "deepspeed.train_batch_size" in caplog.text
    assert settings.plan is None


def test_both_commands_give_their_version(capsys):
    sample.main(["--version"])
    with pytest.raises(SystemExit, match="0"):
        train.read_command_line(["--version"])
    assert capsys.readouterr().out == f"halo-vae {__version__}\n" * 2


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("train_video_vae.py", "python sample_video.py"),
        ("halo/train_video_vae.py", "python halo/sample_video.py"),
        ("venv/bin/train-video-vae", "sample-video"),
    ],
)
def test_a_run_ends_by_naming_a_command_that_the_user_has(program, expected, monkeypatch):
    monkeypatch.setattr(sys, "argv", [program])
    assert train._sample_command() == expected


def test_trainings_seed_and_columns_are_also_flags():
    assert train.read_command_line(["--seed", "7"]).get("args.seed") == 7
    assert train.read_command_line(["--path-column", "clip"]).get("args.path_column") == "clip"


def test_training_knows_every_key_of_the_sampling_command():
    assert set(SAMPLING_KEYS) == {option.name for option in dataclasses.fields(SampleArgs)}
