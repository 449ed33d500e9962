"""How far a run has come, and which of its checkpoints stay."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import list_checkpoints


@dataclass
class Progress:
    """How far a run has come. Every checkpoint records it."""

    step: int = 0
    samples: int = 0  # clips taken so far; with the seed, it fixes the data order and all random state
    best_step: int | None = None
    best_psnr: float | None = None
    kept_steps: list[int] = dataclasses.field(default_factory=list)  # checkpoints that are never deleted

    def keep(self, step: int | None) -> None:
        """Exempt the checkpoint of `step` from `args.keep_checkpoints`, for good."""
        if step is not None and step not in self.kept_steps:
            self.kept_steps.append(step)

    def forget_best(self) -> None:
        """Let the next validation be the best, whatever its score."""
        self.best_step = None
        self.best_psnr = None


def read_progress(checkpoint: Checkpoint) -> Progress:
    """The progress that `checkpoint` records."""
    saved = checkpoint.record()["progress"]
    progress = Progress(**saved)
    if "kept_steps" not in saved:  # format 1 does not note where a job had finished
        for each in list_checkpoints(checkpoint.folder.parent):
            if each.has_record() and _ended_its_job(each.record()):
                progress.keep(int(each.folder.name))
    return progress


def _ended_its_job(record: dict[str, Any]) -> bool:
    last = record["config"].get("args", {}).get("train_iters")
    return record["progress"]["step"] >= float(TrainArgs.train_iters if last is None else last)
