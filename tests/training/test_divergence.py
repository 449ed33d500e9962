"""A run that diverges stops, and goes back to its last good checkpoint."""

import pytest

from sgm.errors import UserError
from sgm.runs.folder import list_checkpoints
from tests.helpers.training import (
    LOSS,
    RESUMABLE,
    train,
)


def test_a_run_of_steps_that_are_not_finite_stops_the_job(tmp_path, data):
    with pytest.raises(UserError, match=r"3 steps in a row were not finite \(loss"):
        train(tmp_path, data, "deepspeed.optimizer.params.lr=1e30", "args.max_skipped_steps=3")
    assert not list_checkpoints(tmp_path)


@pytest.mark.parametrize(
    ("factor", "steps", "symptom"),
    [
        (1e32, 20, "3 steps in a row were not finite"),
        (1e3, 20, "3 steps in a row were out of range"),
        (1e32, 4, "reconstructions"),
    ],
)
def test_a_run_that_diverges_resumes_from_its_last_good_checkpoint(
    factor, steps, symptom, tmp_path, data, caplog
):
    """Step 3 is finite, and ruins the weights. The run ends by bad steps, or at its last step."""
    run = [data, "args.save_interval=1", "args.eval_interval=2", "args.keep_checkpoints=1"]
    leap = ["deepspeed.scheduler.target=torch.optim.lr_scheduler.StepLR"]
    leap += [f"deepspeed.scheduler.params={{step_size: 2, gamma: {factor}}}"]
    with pytest.raises(UserError, match=f"{symptom}.*from step 3 on are set aside"):
        train(tmp_path, *run, *leap, "args.max_skipped_steps=3", f"args.train_iters={steps}")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(tmp_path)] == ["2"]
    assert (tmp_path / "latest").read_text() == (tmp_path / "best").read_text() == "2"
    with caplog.at_level("INFO", "sgm"):
        train(tmp_path, *run, "args.train_iters=3")
    assert "Resuming from step 2" in caplog.text


def fatal_l1():
    """Fails as a killed job does, once the weights have diverged."""

    def loss(a, b):
        if not a.isfinite().all():
            raise KeyboardInterrupt
        return (a - b).abs().mean()

    return loss


@pytest.mark.full
def test_a_job_killed_as_it_diverges_goes_back_one_checkpoint_and_no_further(run, data):
    longer = [
        data,
        *RESUMABLE,
        "deepspeed.optimizer.params.lr=1e30",
        "args.max_skipped_steps=2",
        "args.train_iters=20",
    ]
    with pytest.raises(KeyboardInterrupt):
        train(run, *longer, f"{LOSS}.pixel_config.target=tests.training.test_divergence.fatal_l1")
    assert (run / "latest").read_text() == "5"
    for never_finite in ([], [f"{LOSS}.kl_weight=.inf"]):
        with pytest.raises(UserError, match="2 steps in a row"):
            train(run, *longer, *never_finite)
        assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["4", "3"]


def test_a_run_without_a_last_good_file_resumes(run, data):
    """A run of format 1 may have none."""
    (run / "last_good").unlink()
    train(run, data, *RESUMABLE, "args.train_iters=5")
    assert [checkpoint.folder.name for checkpoint in list_checkpoints(run)] == ["5", "4"]
