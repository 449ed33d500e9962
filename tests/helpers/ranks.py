"""Run a function on several real gloo ranks."""

import os
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

# Ranks fork from a server that has imported PyTorch and our layers once, which saves seconds a launch.
mp.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "vae_modules.loading"])


def launch(function, world_size, *args, timeout=240):
    """Call `function(*args)` on every rank and return the results in rank order."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(args, Path(folder, "args.pt"))  # as arguments, each tensor would take a file descriptor
        context = mp.start_processes(
            _rank_main,
            (world_size, Path(folder), timeout, function),
            nprocs=world_size,
            join=False,
            start_method="forkserver",
        )
        deadline = time.monotonic() + timeout
        try:
            while not context.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{function.__name__} did not finish on {world_size} ranks")
        finally:
            for process in context.processes:
                process.kill()
        return [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(world_size)]


def _rank_main(rank, world_size, folder, timeout, function):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout),
    )
    args = torch.load(folder / "args.pt", weights_only=False)
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
