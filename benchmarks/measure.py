"""Clocks, memory gauges, and fresh processes to use them in."""

import ctypes
import gc
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.autograd import DeviceType
from torch.profiler import profile

Run = Callable[[], Any]


def seconds(run: Run) -> float:
    """On several ranks, until the slowest is done."""
    return timed_result(run)[0]


def timed_result(run: Run) -> tuple[float, Any]:
    """The `seconds` of a run, and what it returned."""
    _settle()
    start = time.perf_counter()
    result = run()
    _settle()
    return time.perf_counter() - start, result


def _settle() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if dist.is_initialized():
        dist.barrier()


def in_turns(runs: Mapping[str, Run], repeats: int) -> dict[str, list[float]]:
    """The runs take turns, so that a drifting machine slows them alike. Warm them up first."""
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(repeats)]
    return {name: [times[name] for times in rounds] for name in runs}


def medians(runs: Mapping[str, Run], repeats: int) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in in_turns(runs, repeats).items()}


def kernel_seconds(run: Run, device: str) -> dict[str, float]:
    """The time in each kernel of a run, which leaves out a GPU's waiting for the host."""
    with profile() as recorded:
        seconds(run)
    on_gpu = device == "cuda"
    return {
        event.key: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
        for event in recorded.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    }


def peak_bytes(run: Run, device: str) -> int:
    """The peak above what is in use now: resident memory on the CPU (Linux), allocated memory on CUDA."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)  # free memory that the heap keeps would hide that much of the peak
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    run()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_fresh_processes(function: Callable[..., Any], *arguments: Any, ranks: int = 1) -> list[Any]:
    """Each rank's result. Several ranks get a process group, and one thread or one card each."""
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_rank_main, (ranks, Path(folder), function, arguments), nprocs=ranks)
        return [torch.load(Path(folder, f"{rank}.pt")) for rank in range(ranks)]


def seconds_within(limit: float, prepare: Callable[[], Run]) -> float | None:
    """The time of the run that `prepare` makes in a fresh process, or None if it passes the limit."""
    with _reporting(_report_seconds, prepare) as inbox:
        inbox.recv()
        return inbox.recv() if inbox.poll(limit) else None


def result_within(limit: float, run: Run) -> Any:
    """The result of `run` in a fresh process. Raises `TimeoutError`, or `ChildProcessError` if it fails."""
    if limit > 0:
        with _reporting(_report_result, run) as inbox:
            if inbox.poll(limit):
                return inbox.recv()
    raise TimeoutError("out of time")


@contextmanager
def _reporting(function: Callable[[Any, Connection], None], argument: Any) -> Iterator[Connection]:
    """Yield what a fresh process sends, and end the process afterwards."""
    context = mp.get_context("spawn")
    inbox, outbox = context.Pipe(duplex=False)
    process = context.Process(target=function, args=(argument, outbox))
    process.start()
    outbox.close()  # so that a crash ends the wait with an error
    try:
        yield inbox
    except EOFError:
        raise ChildProcessError("its process failed") from None
    finally:
        process.kill()
        process.join()


@torch.no_grad()
def _report_seconds(prepare: Callable[[], Run], outbox: Connection) -> None:
    run = prepare()
    outbox.send("started")
    outbox.send(seconds(run))


def _report_result(run: Run, outbox: Connection) -> None:
    outbox.send(run())


def _rank_main(
    rank: int, ranks: int, folder: Path, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    if ranks > 1:
        torch.set_num_threads(1)
        cards = torch.cuda.device_count() >= ranks
        if cards:
            torch.cuda.set_device(rank)
        store = (folder / "store").as_uri()
        dist.init_process_group("cpu:gloo,cuda:nccl" if cards else "gloo", store, rank=rank, world_size=ranks)
    torch.save(function(*arguments), folder / f"{rank}.pt")
    if ranks > 1:
        dist.destroy_process_group()


def errors(result: torch.Tensor, reference: torch.Tensor) -> str:
    difference = result.float() - reference
    return f"{difference.norm() / reference.norm():.1e} (max {difference.abs().max():.1e})"


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown_header(titles: Sequence[str]) -> str:
    return f"{markdown_row(titles)}\n{markdown_row(['---'] * len(titles))}"
