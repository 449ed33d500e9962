"""Weights & Biases, offline."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from sgm.errors import UserError
from sgm.training.loggers import WandbLogger
from tests.helpers.training import curves, train


@pytest.fixture
def offline(tmp_path, monkeypatch):
    import wandb

    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "PROJECT": "mine"}
    settings |= {f"{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield
    wandb.teardown()


def records(path):
    """The records of a small .wandb file, which is a LevelDB log after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 2**15) < 7:  # a block's padding
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


@pytest.mark.full
def test_it_gets_tensorboards_curves_and_a_resumed_job_continues_them(offline, tmp_path, data):
    run = tmp_path / "run"
    for steps in (1, 2):
        train(run, data, "args.wandb=true", f"args.train_iters={steps}")
    written = [record for path in run.glob("wandb/offline-run-*/*.wandb") for record in records(path)]
    starts = {
        (each.run.run_id, each.run.project, each.run.display_name) for each in written if each.run.run_id
    }
    assert starts == {((run / "wandb_id").read_text(), "mine", "quick")}
    rows = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in written
    ]
    for tag, curve in curves(run).items():
        assert {row["step"]: row[tag] for row in rows if tag in row} == pytest.approx(curve), tag
    assert list(run.glob("wandb/offline-run-*/files/media/**/*.gif"))


def test_a_failure_to_start_is_an_error_and_a_later_one_a_single_warning(tmp_path, monkeypatch, caplog):
    run = Mock(id="a1", **{"log.side_effect": BrokenPipeError, "finish.side_effect": BrokenPipeError})
    init = Mock(side_effect=[RuntimeError("No API key"), run])
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init, Error=RuntimeError, Video=None))
    monkeypatch.setenv("WANDB_NAME", "theirs")
    with pytest.raises(UserError, match=r"(?s)No API key.*WANDB_MODE=offline"):
        WandbLogger(tmp_path, "ours", {})
    logger = WandbLogger(tmp_path, "ours", {})
    logger.add_scalars("train", {"loss": 1.0}, 1)
    logger.close()
    assert caplog.text.count("Weights & Biases failed") == 1 and "name" not in init.call_args.kwargs
