"""Which changes of the config or the data a run may go on with."""

import itertools
import shutil

import pytest

from sgm.errors import UserError
from sgm.runs.folder import list_checkpoints
from tests.helpers.training import (
    DISCRIMINATOR,
    ENCODER,
    LOSS,
    RESUMABLE,
    contents,
    train,
)


def test_a_finished_run_is_left_as_it_is(run, data, caplog):
    before = contents(run / "4")
    with caplog.at_level("INFO", "sgm"), caplog.at_level("INFO", "vae_modules"):
        train(run, data, *RESUMABLE)
    assert "Resuming from step 4" in caplog.text
    assert "Nothing was left to train" in caplog.text and "other settings" not in caplog.text
    assert contents(run / "4") == before


@pytest.mark.parametrize(
    "change",
    [f"{LOSS}.kl_weight=0.1", "deepspeed.optimizer.params.lr=0.1", "args.seed=1", "args.train_iters=3"],
)
def test_a_finished_run_refuses_settings_that_no_step_would_apply(change, run, data):
    before = contents(run)
    with pytest.raises(UserError, match=f"already trained 4 steps.*{change.partition('=')[0]}"):
        train(run, data, *RESUMABLE, change)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (f"{ENCODER}.norm_groups=4", "encoder_config.params.norm_groups was 2 and is now 4"),
        (f"{DISCRIMINATOR}.ch=8", "discriminator_config.params.ch was 4 and is now 8"),
        ("args.decoder_only=true", "args.decoder_only was False"),
        ("args.load=elsewhere", "args.load was not set"),
        ("deepspeed.optimizer.target=torch.optim.SGD", "deepspeed.optimizer.target was"),
    ],
)
def test_a_config_that_changes_the_model_is_refused(change, named, run, data):
    before = contents(run)
    with pytest.raises(UserError, match=named):
        train(run, data, *RESUMABLE, change)
    assert contents(run) == before


def steps(run):
    return [int(checkpoint.folder.name) for checkpoint in list_checkpoints(run)]


@pytest.mark.parametrize("iterations", [4, 6])
@pytest.mark.parametrize("has_data", [True, False])
def test_other_training_data_is_refused(iterations, has_data, run, training_clips):
    before = contents(run)
    other = [f"args.train_data=[{next(training_clips.iterdir())}]"] if has_data else []
    with pytest.raises(UserError, match=r"args\.train_data was .*args\.save.*args\.allow_new_data=true"):
        train(run, *RESUMABLE, *other, f"args.train_iters={iterations}")
    assert contents(run) == before


def test_going_on_with_other_data_keeps_the_old_models_and_starts_best_again(
    tmp_path, data, training_clips, monkeypatch, caplog
):
    scores = iter([0.0, 30.0, 20.0, 20.0, 5.0, 4.0, 3.0])
    monkeypatch.setattr("sgm.training.validation.mean_scores", lambda _: {"psnr": next(scores)})
    every_step = ["args.save_interval=1", "args.eval_interval=1"]
    train(tmp_path, data, *every_step, "args.train_iters=3")
    shutil.rmtree(tmp_path / "3")  # so the first job never finished
    other = [f"args.train_data=[{next(training_clips.iterdir())}]", *every_step, "args.keep_checkpoints=1"]
    train(tmp_path, *other, "args.allow_new_data=true", "args.train_iters=5")
    assert "step 2 is kept: args.train_data was" in caplog.text
    assert steps(tmp_path) == [5, 3, 2, 1] and (tmp_path / "best").read_text() == "3"
    train(tmp_path, *other, "args.train_iters=5")  # the new data is now the run's own


def test_data_is_known_by_where_it_is_and_not_by_its_spelling(tmp_path, training_clips, monkeypatch):
    for project in ("first", "second"):
        shutil.copytree(training_clips, tmp_path / project / "clips")
    monkeypatch.chdir(tmp_path / "first")
    train("run", "args.train_data=clips", "args.train_iters=0")
    monkeypatch.chdir(tmp_path / "second")
    with pytest.raises(UserError, match="in another working directory"):
        train("../first/run", "args.train_data=clips", "args.train_iters=0")
    train("../first/run", f"args.train_data=[{tmp_path}/first/clips/]", "args.train_iters=0")
    (tmp_path / "first/run").rename("run")  # beside a copy of its clips
    train("run", "args.train_data=[./clips]", "args.train_iters=0")


@pytest.mark.parametrize("source", ["clips::2", "clips/{a,b}.mp4"])
def test_data_with_a_weight_or_a_pattern_is_known_by_where_it_is(
    source, tmp_path, training_clips, monkeypatch
):
    for project, name in itertools.product(("first", "second"), "ab"):
        (tmp_path / project / "clips").mkdir(parents=True, exist_ok=True)
        shutil.copy(next(training_clips.glob("*.mp4")), tmp_path / project / "clips" / f"{name}.mp4")
    monkeypatch.chdir(tmp_path / "first")
    train("run", f"args.train_data={source}", "args.train_iters=0")
    monkeypatch.chdir(tmp_path / "second")
    with pytest.raises(UserError, match="in another working directory"):
        train("../first/run", f"args.train_data={source}", "args.train_iters=0")
    reweighted = source.replace("::2", "::3")
    train("../first/run", f"args.train_data=../first/{reweighted}", "args.train_iters=0")
