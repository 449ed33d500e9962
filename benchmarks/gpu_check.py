"""The GPU tests, the bfloat16 benchmarks, a profile and small budgets, as one report for the developers.

Run nothing else on the GPU meanwhile. What does not finish in time is marked so. Compiled kernels are cached
on disk, so a second run gets further.
"""

import argparse
import importlib.metadata
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks import least_budgets
from benchmarks.measure import medians, peak_bytes, result_within
from benchmarks.setting import GPU_SIZES, Setting, parse_size
from benchmarks.speed import our_run, peer_run, true_float32
from sgm.kernels import choose_backend

# The other GPU tests need the developers' tools or the training dependencies, and run in `make test`.
TESTS = (
    "tests/kernels",
    "tests/core/test_cuda.py",
    "tests/core/test_spill.py",
    "tests/core/test_trained_weights.py",
    "tests/data/test_transfers.py",
    "tests/weights/test_accelerate.py",
    "tests/weights/test_folders.py",
)
SPEEDUPS = {"decode": 2.7, "encode": 2.3, "train": 1.5}  # the targets on an H100 or H200
_ERROR_SIZE = (17, 256, 256)  # at most, since float32 diffusers is the reference
# The share of the time by when each part must end. torch.compile gets the rest.
_SHARES = {"benchmarks": 0.3, "tests": 0.55, "budgets": 0.9}

Figures = dict[str, Any]


def _measure(setting: Setting, task: str) -> Figures:
    peer = setting.peer()
    runs = {"ours": our_run(setting, task, setting.ours(peer)), "diffusers": peer_run(setting, task, peer)}
    with torch.set_grad_enabled(task == "train"):
        for run in runs.values():
            run()
        figures: Figures = medians(runs, setting.repeats)
        ours, theirs = (peak_bytes(run, setting.device) for run in runs.values())
        with profile() as recorded:
            runs["ours"]()
    on_gpu = setting.device == "cuda"
    figures["kernels"] = {
        event.key: (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6
        for event in recorded.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    }
    figures["busy"] = (
        sum(figures["kernels"].values()) / figures["ours"]
    )  # well under 1 if the host is the limit
    figures["peak"] = ours / max(1, theirs)
    if task != "train":
        figures["error"] = _error(
            replace(setting, size=tuple(map(min, setting.size, _ERROR_SIZE))), task, peer
        )
    return figures


@torch.no_grad()
def _error(setting: Setting, task: str, peer: Any) -> float:
    """Ours over diffusers' own, both against diffusers in float32."""
    exact = replace(setting, dtype=torch.float32)
    with true_float32():
        reference = peer_run(exact, task, exact.peer())()
    ours, theirs = our_run(setting, task, setting.ours(peer))(), peer_run(setting, task, peer)()
    return float((ours - reference).norm() / (theirs - reference).norm())


def _measure_compiled(setting: Setting, task: str) -> Figures:
    peer = setting.peer()
    peer.encoder.compile()
    peer.decoder.compile()
    run = peer_run(setting, task, peer)
    with torch.set_grad_enabled(task == "train"):
        run()
        run()  # shapes that varied in the first run are compiled again
        return medians({"compiled": run}, setting.repeats)


def _attempt(measure: Callable[..., Figures], arguments: tuple[Any, ...], until: float) -> Figures:
    """In a fresh process, so that neither a failure nor a long compilation takes the report with it."""
    try:
        return result_within(until - time.monotonic(), partial(measure, *arguments))
    except (TimeoutError, ChildProcessError) as error:
        print(f"{' '.join(map(str, arguments))}, {measure.__name__.strip('_')}: {error}", file=sys.stderr)
        return {}


def _run_tests(until: float) -> str:
    chosen = "(gpu or triton) and not full"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", chosen, *TESTS]
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, timeout=until - time.monotonic()
        )
    except subprocess.TimeoutExpired as late:
        return f"Unfinished:\n{(late.stdout or b'').decode(errors='replace')}"
    return "\n".join((done.stdout + done.stderr).decode(errors="replace").splitlines()[-40:])


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def report(results: dict[tuple[Setting, str], Figures]) -> str:
    """Two Markdown tables: the figures, and the ten kernels in which our runs together spent the most."""

    def row(setting: Setting, task: str, figures: Figures) -> list[str]:
        if "ours" in figures:
            figures = {**figures, "speedup": figures["diffusers"] / figures["ours"]}
        columns = {
            "ours": ".3f",
            "diffusers": ".3f",
            "compiled": ".3f",
            "speedup": ".2f",
            "peak": ".2f",
            "error": ".2f",
            "busy": ".0%",
        }
        cells = [format(figures[name], form) if name in figures else "-" for name, form in columns.items()]
        cells[3] += f" ({SPEEDUPS[task]})"
        return [f"{task} {setting}", *cells]

    spent: dict[str, float] = {}
    for figures in results.values():
        for name, seconds in figures.get("kernels", {}).items():
            spent[name] = spent.get(name, 0) + seconds
    costliest = sorted(spent, key=spent.__getitem__, reverse=True)[:10]
    header = (
        "",
        "Ours, s",
        "diffusers, s",
        "Compiled diffusers, s",
        "Speed-up (target)",
        "Peak (0.5)",
        "Error (1.2)",
        "GPU busy",
    )
    return "\n\n".join(
        [
            _table(header, (row(*key, figures) for key, figures in results.items())),
            "Peak and error are ours over diffusers'. A dash: failed, out of time, or not measured.",
            _table(
                ("Kernel", "s", "Share"),
                (
                    (f"`{name[:90]}`", f"{spent[name]:.3f}", f"{spent[name] / sum(spent.values()):.0%}")
                    for name in costliest
                ),
            ),
        ]
    )


def report_budgets(results: dict[least_budgets.Case, Figures]) -> str:
    """A Markdown table of each decode's peak, and its time beside one that may use the whole GPU."""

    def row(case: least_budgets.Case, figures: Figures) -> list[str]:
        name = f"{case}{', history alone spilled (1.5)' * (case == least_budgets.HISTORY_ONLY)}"
        if not figures:
            return [name, str(case.gibibytes), *"----"]
        values = (figures["peak"], figures["within"], figures["free"], figures["within"] / figures["free"])
        return [name, str(case.gibibytes), *(f"{value:.2f}" for value in values)]

    header = ("Decode", "Budget, GiB", "Peak, GiB", "Within it, s", "On the whole GPU, s", "Slowdown")
    return _table(header, (row(*result) for result in results.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole run")
    parser.add_argument("--size", type=parse_size, help="frames x height x width, for a GPU with under 40 GB")
    parser.add_argument("--model", nargs="+", choices=GPU_SIZES, default=["cogvideox", "wan"])
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries this script"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(
            f"PyTorch {torch.__version__} sees no GPU. Install its CUDA build, and check nvidia-smi."
        )
    start, allowed = time.monotonic(), 60 * args.minutes

    name = torch.cuda.get_device_name() if args.device == "cuda" else platform.machine()
    versions = ", ".join(f"{each} {importlib.metadata.version(each)}" for each in ("torch", "diffusers"))
    backend = type(choose_backend("auto", torch.device(args.device), torch.bfloat16)).__name__
    print(
        f"{name}; {platform.system()}, Python {platform.python_version()}, {versions}; {backend}\n",
        flush=True,
    )

    cases = [
        (Setting(family, args.size or GPU_SIZES[family][task], args.device, torch.bfloat16, 3), task)
        for task in SPEEDUPS
        for family in args.model
        if task in GPU_SIZES[family]
    ]
    deadlines = {part: start + allowed * share for part, share in _SHARES.items()}
    results = {case: _attempt(_measure, case, deadlines["benchmarks"]) for case in cases}
    tests = _run_tests(deadlines["tests"])
    tight = (least_budgets.HISTORY_ONLY, *least_budgets.CASES) if args.device == "cuda" else ()
    budgets = {case: _attempt(least_budgets.measure, (case,), deadlines["budgets"]) for case in tight}
    for case in cases:
        results[case] |= _attempt(_measure_compiled, case, start + allowed)
    print(f"{report(results)}\n\n{report_budgets(budgets)}\n\n```\n{tests}\n```")


if __name__ == "__main__":
    main()
