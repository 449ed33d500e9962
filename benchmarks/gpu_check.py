"""The GPU tests, the bfloat16 benchmarks, a profile, the routes and small budgets, as one report.

Run nothing else on the GPU meanwhile. What does not finish in time is marked so. Compiled kernels are cached
on disk, so a second run gets further.
"""

import argparse
import importlib.metadata
import itertools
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

from benchmarks import least_budgets, peers, routes
from benchmarks.measure import (
    kernel_seconds,
    markdown_header,
    markdown_row,
    medians,
    peak_bytes,
    result_within,
)
from benchmarks.released_weights import REPOSITORIES, cached
from benchmarks.setting import GPU_SIZES, Setting, parse_size
from benchmarks.speed import our_run, peer_run, true_float32
from sgm.kernels import choose_backend

# The other GPU tests need the developers' tools or the training dependencies, and run in `make test`.
TESTS = (
    "tests/kernels",
    "tests/inference/test_cuda.py",
    "tests/inference/test_spill.py",
    "tests/kernels/test_trained_weights.py",
    "tests/io/test_transfers.py",
    "tests/test_released_weights.py",
    "tests/vae_modules/test_accelerate.py",
    "tests/vae_modules/weights/test_folders.py",
)
TASKS = ("decode", "encode", "train")
MODELS = ("wan2_2", "wan", "cogvideox")  # and those whose released weights are cached
RIVALS: dict[str, peers.Peer] = {
    "fastvae": peers.fastvae,
    "compiled": peers.compiled,
}  # the slowest to start last
_ERROR_SIZE = (17, 256, 256)  # at most, since float32 diffusers is the reference
# Each part's share of the time, in the order in which they run. What one leaves over goes to the next.
_SHARES = {"benchmarks": 0.3, "routes": 0.15, "tests": 0.2, "budgets": 0.15, "rivals": 0.2}
_LAST_LAYER = 30  # seconds that the routes leave for their process to start, and for a layer that was begun

Figures = dict[str, Any]


def target(family: str, task: str) -> float:
    """The speed-up over plain diffusers to reach on an H100 or H200, at `GPU_SIZES`."""
    if task == "train":
        return 1.5
    return {"decode": 4.0, "encode": 3.3}[task] if family == "wan2_2" else 3.0


def _measure(setting: Setting, task: str) -> Figures:
    peer = setting.peer()
    runs = {"ours": our_run(setting, task, setting.ours(peer)), "diffusers": peer_run(setting, task, peer)}
    with torch.set_grad_enabled(task == "train"):
        for run in runs.values():
            run()
        figures: Figures = medians(runs, setting.repeats)
        ours, theirs = (peak_bytes(run, setting.device) for run in runs.values())
        figures["kernels"] = kernel_seconds(runs["ours"], setting.device)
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


def _measure_rival(setting: Setting, task: str, name: str) -> Figures:
    """The rival's seconds under its name, or else why it has none."""
    model = setting.peer()
    try:
        run = RIVALS[name](setting, task, model)
    except peers.UnavailableError as reason:
        return {name: str(reason)}
    with torch.set_grad_enabled(task == "train"):
        result = run()  # which also compiles
        if task != "train":
            error = peers.difference(result, peer_run(setting, task, model)())
            if not error <= peers.AGREEMENT[setting.dtype]:
                return {name: f"disagrees, by {error:.1e}"}
        del result
        return medians({name: run}, setting.repeats)


def _measure_routes(cases: list[tuple[Setting, str]], seconds: float) -> Figures:
    return {"timings": routes.time_layers(cases, "cuda", seconds)}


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
    return "\n".join([markdown_header(list(header)), *map(markdown_row, rows)])


def _cell(value: float | str | None, form: str) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else format(value, form)


def _row(setting: Setting, task: str, figures: Figures, on_hopper: bool) -> list[str]:
    speedup = "-"
    lead = "-"
    if "ours" in figures:
        ratio = figures["diffusers"] / figures["ours"]
        speedup = f"{ratio:.2f}"
        if on_hopper and setting.size == GPU_SIZES[setting.family][task]:
            speedup += f" ({peers.verdict(ratio, target(setting.family, task))})"
        if times := [figures[name] for name in RIVALS if isinstance(figures.get(name), float)]:
            ratio = min(times) / figures["ours"]
            lead = f"{ratio:.2f} ({peers.verdict(ratio, 1)})"
    return [
        f"{task} {setting}",
        setting.weights,
        *(_cell(figures.get(name), ".3f") for name in ("ours", "diffusers", *RIVALS)),
        speedup,
        lead,
        _cell(figures.get("peak"), ".2f"),
        _cell(figures.get("error"), ".2f"),
        _cell(figures.get("busy"), ".0%"),
    ]


def report(results: dict[tuple[Setting, str], Figures], device_name: str) -> str:
    """Two Markdown tables: the figures, and the ten kernels in which our runs together spent the most."""
    on_hopper = "H100" in device_name or "H200" in device_name
    spent: dict[str, float] = {}
    for figures in results.values():
        for name, seconds in figures.get("kernels", {}).items():
            spent[name] = spent.get(name, 0) + seconds
    costliest = sorted(spent, key=spent.__getitem__, reverse=True)[:10]
    header = (
        "",
        "Weights",
        *(f"{name}, s" for name in ("Ours", "diffusers", *RIVALS)),
        "Times diffusers",
        "Times the faster rival",
        "Peak (0.5)",
        "Error (1.2)",
        "GPU busy",
    )
    return "\n\n".join(
        [
            _table(header, (_row(*key, figures, on_hopper) for key, figures in results.items())),
            "Compiled is torch.compile of diffusers with channels-last weights. Peak and error are ours over "
            "diffusers'. A dash: failed, out of time, or not measured.",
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
    """A Markdown table of each call's peak, and its time beside one that may use the whole GPU."""

    def row(case: least_budgets.Case, figures: Figures) -> list[str]:
        name = f"{case}, history alone spilled (1.5)" if case == least_budgets.HISTORY_ONLY else str(case)
        if not figures:
            return [name, str(case.gibibytes), *"-----"]
        return [
            name,
            str(case.gibibytes),
            *(
                f"{figures[key]:.2f}{' OVER' if figures[key] > case.gibibytes else ''}"
                for key in ("peak", "reserved")
            ),
            f"{figures['within']:.2f}",
            f"{figures['free']:.2f}",
            f"{figures['within'] / figures['free']:.2f}",
        ]

    header = (
        "Call",
        "Budget, GiB",
        "Allocated, GiB",
        "Reserved, GiB",
        "Within it, s",
        "On the whole GPU, s",
        "Slowdown",
    )
    return _table(header, (row(*result) for result in results.items()))


def _deadlines(parts: Iterable[str], start: float, allowed: float) -> dict[str, float]:
    shares = {part: share for part, share in _SHARES.items() if part in parts}
    ends = itertools.accumulate(shares.values())
    return {
        part: start + allowed * end / sum(shares.values()) for part, end in zip(shares, ends, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5, help="the limit for the whole run")
    parser.add_argument("--size", type=parse_size, help="frames x height x width, for a GPU with under 40 GB")
    parser.add_argument(
        "--model", nargs="+", choices=GPU_SIZES, default=[*MODELS, *filter(cached, REPOSITORIES)]
    )
    parser.add_argument("--part", nargs="+", choices=_SHARES, default=_SHARES, help="give the time to these")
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
        for task in TASKS
        for family in args.model
        if task in GPU_SIZES[family]
    ]
    deadlines = _deadlines(args.part, start, allowed)
    results: dict[tuple[Setting, str], Figures] = {case: {} for case in cases}
    others = []
    if "benchmarks" in deadlines:
        results = {case: _attempt(_measure, case, deadlines["benchmarks"]) for case in cases}
    if "routes" in deadlines and args.device == "cuda":
        sampling = [(setting, task) for setting, task in cases if task != "train"]
        seconds = deadlines["routes"] - time.monotonic() - _LAST_LAYER
        timed = _attempt(_measure_routes, (sampling, seconds), deadlines["routes"])
        others.append(routes.report(timed.get("timings", [])))
    if "tests" in deadlines:
        others.append(f"```\n{_run_tests(deadlines['tests'])}\n```")
    if "budgets" in deadlines and args.device == "cuda":
        tight = dict.fromkeys([*least_budgets.STRIPED, least_budgets.HISTORY_ONLY, *least_budgets.CASES])
        budgets = {case: _attempt(least_budgets.measure, (case,), deadlines["budgets"]) for case in tight}
        others.insert(0, report_budgets(budgets))
    if "rivals" in deadlines:
        for rival, case in itertools.product(RIVALS, cases):
            if rival == "fastvae" and (reason := peers.why_no_fastvae(*case)):  # spares a process its start
                results[case][rival] = reason
            else:
                results[case] |= _attempt(_measure_rival, (*case, rival), deadlines["rivals"])
    print(report(results, name), *others, sep="\n\n")


if __name__ == "__main__":
    main()
