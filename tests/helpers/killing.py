"""Kill a job outright at a chosen point, on real ranks."""

import itertools
import os
import signal

import pytest
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException

from sgm.io.journal import Journal
from tests.helpers.ranks import launch


def kill_after_rows(rows, job, ranks=1):
    """Call `job` on every rank, and kill them all once each has added that many rows to a journal.

    A video has its row just before it appears, and a latent just after.
    """
    with pytest.raises(ProcessExitedException, match="SIGKILL"):
        launch(_run_until_killed, ranks, rows, job, timeout=120)


def _run_until_killed(rows, job):
    append = Journal.append
    count = itertools.count(1)

    def append_and_perhaps_die(*args):
        append(*args)
        if next(count) == rows:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    Journal.append = append_and_perhaps_die
    job()
