import time
from datetime import timedelta

import torch
import torch.distributed as dist

from sgm.parallel import Plan
from sgm.parallel.agreement import check_job_agreement
from sgm.parallel.world import run_once
from tests.helpers.ranks import launch


def finish_at_different_times():
    run_once(lambda: None)  # makes the group
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    time.sleep(dist.get_rank())
    check_job_agreement({"the task": "encode"}, Plan(), torch.device("cpu"))
    answer = run_once(lambda: time.sleep(0.5) or "done")
    dist.group.WORLD.set_timeout(timedelta(seconds=60))
    return answer


def test_a_replica_waits_for_a_slower_one_past_the_usual_timeout():
    assert launch(finish_at_different_times, 2) == ["done", "done"]
