"""Sharing files among replicas, and counting those that fail."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from tqdm import tqdm

from sgm.errors import UserError
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.jobs import Job
from vae_modules.commands.sampling.team import Team

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Outcomes(Generic[T]):
    """What became of each job, in the jobs' order."""

    done: dict[Job, T]
    failed: dict[Job, str]

    @property
    def failures(self) -> list[dict[str, str]]:
        return [{"source": job.name, "reason": reason} for job, reason in self.failed.items()]

    def check(self, max_share: float) -> None:
        """List the failures, and raise UserError if there are too many."""
        if not self.failed:
            return
        total = len(self.done) + len(self.failed)
        print(f"{len(self.failed)} of {total} files failed:")
        for job, reason in self.failed.items():
            print(f"  {job.name}: {reason}")
        if len(self.failed) > max_share * total:
            raise UserError(
                f"{len(self.failed)} of {total} files failed, more than --max-failure-share {max_share:g} "
                "allows. Mend or remove the files listed above."
            )


def run_jobs(
    context: Context,
    vae: VideoAutoencoder,
    jobs: Sequence[Job],
    work: Callable[[Team, Job], T],
    report: Callable[[Outcomes[T]], None],
) -> None:
    """Do `work` once for each job, on the leader of some replica, then `report` on rank 0."""
    team, world = Team(vae), context.world
    _notice_idle_ranks(len(jobs), team)
    mine = world.once(lambda: _largest_first(jobs))[team.grid.replica :: team.grid.replicas]
    results: list[tuple[Job, T | UserError]] = []
    if team.leads:
        hidden = world.rank > 0 or not mine or mine[0].alone
        label = "Files" if team.grid.replicas == 1 else f"Files of replica 1/{team.grid.replicas}"
        results = [(job, _attempt(work, team, job)) for job in tqdm(mine, label, unit="file", disable=hidden)]
        team.dismiss()
    else:
        team.follow()
    collected = dict(world.collect(results))

    def conclude() -> None:
        outcomes = Outcomes[T]({}, {})
        for job in jobs:
            if not isinstance(result := collected[job], UserError):
                outcomes.done[job] = result
            elif job.alone:
                raise result
            else:
                outcomes.failed[job] = str(result)
        report(outcomes)

    world.once(conclude)


def _attempt(work: Callable[[Team, Job], T], team: Team, job: Job) -> T | UserError:
    try:
        return work(team, job)
    except UserError as error:
        reason = str(error)
    except torch.OutOfMemoryError:
        if team.grid.size > 1:  # the other ranks are in the middle of a collective
            raise
        reason = f"The device ran out of memory on {job.source}. Set plan.memory."
    if not job.alone:
        logger.warning("Skipped %s: %s", job.name, reason)
    return UserError(reason)  # without the traceback, whose frames hold tensors


def _largest_first(jobs: Sequence[Job]) -> list[Job]:
    """Dealt out in this order, the replicas' shares take about as long as each other."""
    return sorted(jobs, key=_size, reverse=True)


def _size(job: Job) -> int:
    try:
        return job.source.stat().st_size
    except OSError:  # whoever reads it says why
        return 0


def _notice_idle_ranks(job_count: int, team: Team) -> None:
    grid = team.grid
    if job_count == 1 and grid.replicas > 1:
        ranks = grid.size * grid.replicas
        logger.warning(
            "There is one video, so %d of %d ranks are idle replicas. To share it, use a plan that covers "
            "them all, such as plan.time=%d.",
            *(ranks - grid.size, ranks, ranks),
        )
