"""The memory that a call may use: on its device, and in a store that it spills to."""

from dataclasses import replace

import torch

from sgm.errors import UserError
from sgm.inference.calls import Call
from sgm.inference.memory import estimate
from sgm.inference.pieces import SLICES_AHEAD
from sgm.inference.workload import Schedule
from sgm.io.stores import Store, open_store
from sgm.parallel.agreement import check_agreement
from sgm.parallel.distributed import ranks_on_machine, ranks_per_gpu
from sgm.parallel.plan import format_bytes


def budget_of(call: Call, readings: dict[torch.device, int]) -> int | None:
    """A rank's budget in bytes: `plan.memory`, or on CUDA the least that any rank has free.

    Every rank calls it.

    Args:
        readings: The last reading of each device's free memory, which this updates.
    """
    work = call.work
    grid = call.grid
    if call.plan.memory is not None or work.device.type != "cuda":
        return call.plan.memory_bytes
    # The estimate covers what the call's earlier networks still hold, so the reading before them serves.
    continues = call.place > 0 and not work.one_at_a_time
    if not (continues and work.device in readings):
        grid.connect(work.device)  # first, so that NCCL's buffers do not count as free
        host = torch.device("cpu")  # where gloo compares the readings without waiting for the GPU
        readings[work.device] = min(grid.gather_counts(free_memory(work.device), host))
    return readings[work.device]


def free_memory(device: torch.device) -> int:
    """The bytes that a CUDA device can still give this process, counting the allocator's idle blocks."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] // ranks_per_gpu() + idle


def store_for(call: Call, schedule: Schedule) -> Store:
    """Open a store to spill to. If any rank has too little room in its own, all refuse the call."""
    work = call.work
    folder = call.plan.offload_folder
    # The networks before this one have taken their share of the store.
    to_come = [call.network] if work.one_at_a_time else work.networks[call.place :]
    usage = estimate(replace(work, networks=to_come), schedule, call.plan)
    with call.shared_refusal():
        store = open_store(work.device, folder, usage.block_bytes, SLICES_AHEAD * schedule.slice_bytes)
        if (needed := usage.stored * ranks_on_machine()) > (free := store.free_bytes()):
            place = "host memory" if folder is None else f"disk space in {folder}"
            raise UserError(
                f"Spilling needs {format_bytes(needed)} of {place}, and {format_bytes(free)} is free. "
                "Name a folder with more room as plan.offload, or raise plan.memory."
            )
    check_agreement(call.grid, work.device, {"the call": "a call that spills"})
    return store
