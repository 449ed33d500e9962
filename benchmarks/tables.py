"""Markdown tables of one CPU process: against the fastest peer, and at small sizes against diffusers."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.measure import Run, markdown_header, markdown_row, medians, timed_result
from benchmarks.peers import AGREEMENT, CPU_PEERS, UnavailableError, difference, verdict
from benchmarks.setting import Setting
from benchmarks.speed import our_run, peer_is_emulated, peer_run

TASKS = ("decode", "encode")
# diffusers' CogVideoX computes what ours does only at 8k+1 frames: it decodes 13 frames' latents to 16.
PEER_SIZES = {"wan": (13, 96, 128), "cogvideox": (9, 96, 128), "stable_diffusion": (1, 384, 384)}
_VIDEO_TARGETS = {"AVX2": 2.6, "AVX-512": 2.2, "bfloat16 instructions": 1.3}
TARGETS = {  # times the fastest peer, at `PEER_SIZES`
    "wan": _VIDEO_TARGETS,
    "cogvideox": _VIDEO_TARGETS,
    "stable_diffusion": {"AVX2": 1.9, "AVX-512": 1.5, "bfloat16 instructions": 1.1},
}
SMALL_PICTURES = ((1, 32, 32), (1, 128, 128))
SMALL_VIDEO = (9, 32, 32)

_STEADY_SECONDS = 2  # a first run that takes this long has no start-up to speak of, unless it compiles
_PREPARED_IN_FIRST_RUN = ("compiled", "OpenVINO")
_CONTENDER = 1.1  # a peer within this factor of the fastest is timed again


class Selection(NamedTuple):
    """What to time of a table. Plain diffusers always runs, as the reference."""

    tasks: Sequence[str] = TASKS
    skipped_peers: Sequence[str] = ()


def instruction_set(dtype: torch.dtype) -> str | None:
    """The column of `TARGETS` that this process runs in, if any.

    PyTorch's own kernels obey ATEN_CPU_CAPABILITY, and oneDNN, which OpenVINO uses too, ONEDNN_MAX_CPU_ISA.
    If only one of them is held to AVX2, no column applies.
    """
    features = torch.cpu.get_capabilities()
    is_held = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper().startswith("AVX2")
    onednn = "AVX512" if features.get("avx512_f") and not is_held else "AVX2"
    if torch.backends.cpu.get_cpu_capability() != onednn:
        return None
    if dtype == torch.float32:
        return "AVX-512" if onednn == "AVX512" else "AVX2"
    has_bfloat16 = features.get("avx512_bf16") or features.get("amx_bf16")
    return "bfloat16 instructions" if onednn == "AVX512" and has_bfloat16 else None


@dataclass
class Race:
    """The runs of one case. Only one whose output agrees with `reference` gets a time."""

    setting: Setting
    reference: Tensor
    runs: dict[str, Run] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why each of the others has no time

    def enter(self, name: str, run: Run, first: tuple[float, Tensor] | None = None) -> None:
        """Check the first run's output, and note its time. `first` is that run, if it has been made."""
        seconds, result = first or timed_result(run)
        error = difference(result, self.reference)
        if not error <= AGREEMENT[self.setting.dtype]:  # NaN too
            self.absent[name] = f"disagrees, by {error:.1e}"
            return
        self.runs[name] = run
        self.seconds[name] = seconds
        self.errors[name] = error

    def time(self, names: Sequence[str], repeats: int) -> None:
        """Replace the times of `names` with their medians, taken in turns."""
        self.seconds |= medians({name: self.runs[name] for name in names}, repeats)

    def cell(self, name: str) -> str:
        return self.absent.get(name) or f"{self.seconds[name]:.3g} ({self.errors[name]:.1e})"


def _races(settings: list[Setting], tasks: Sequence[str]) -> Iterator[tuple[str, Any, Race]]:
    """Each case's task, diffusers' model, and a race in which ours and plain diffusers have run once."""
    settings = [each for each in settings if not peer_is_emulated(each)]
    if not settings:
        return
    exact_model = replace(settings[0], dtype=torch.float32).peer()

    @functools.cache
    def exact_run(size: tuple[int, ...], task: str) -> tuple[float, Tensor]:
        return timed_result(peer_run(replace(settings[0], size=size, dtype=torch.float32), task, exact_model))

    for dtype in dict.fromkeys(setting.dtype for setting in settings):
        is_exact = dtype == torch.float32
        model = exact_model if is_exact else torch.nn.Module.to(copy.deepcopy(exact_model), dtype)
        for setting in (each for each in settings if each.dtype == dtype):
            vae = setting.ours(model)  # anew, so that each size's first call finds nothing kept
            for task in tasks:
                first = exact_run(setting.size, task)
                race = Race(setting, reference=first[1])
                race.enter("diffusers", peer_run(setting, task, model), first if is_exact else None)
                race.enter("ours", our_run(setting, task, vae))
                yield task, model, race


@torch.no_grad()
def against_peers(settings: list[Setting], selection: Selection) -> Iterator[str]:
    """Each peer is timed once. Those that are near the fastest then take turns with ours."""
    settings = [
        replace(each, size=each.size or PEER_SIZES.get(each.family, (9, 96, 128))) for each in settings
    ]
    for task, model, race in _races(settings, selection.tasks):
        setting = race.setting
        for name in CPU_PEERS:
            if name in selection.skipped_peers:
                race.absent[name] = "skipped"
            elif name != "diffusers":
                _enter_peer(race, name, task, model)
        rivals = [name for name in CPU_PEERS if name in race.runs]
        unsteady = [n for n in rivals if n in _PREPARED_IN_FIRST_RUN or race.seconds[n] < _STEADY_SECONDS]
        race.time(unsteady, repeats=1)

        column = instruction_set(setting.dtype)
        outcome = ["-", "-"]
        if rivals and "ours" in race.runs:
            least = min(race.seconds[name] for name in rivals)
            contenders = [name for name in rivals if race.seconds[name] <= _CONTENDER * least]
            race.time(["ours", *contenders], setting.repeats)
            ratio = min(race.seconds[name] for name in rivals) / race.seconds["ours"]
            has_target = column is not None and setting.size == PEER_SIZES.get(setting.family)
            outcome = [
                f"{ratio:.2f}",
                verdict(ratio, TARGETS[setting.family][str(column)] if has_target else None),
            ]
        cells = map(race.cell, ["ours", *CPU_PEERS])
        yield markdown_row([f"{task} {setting}", setting.weights, column or "other", *cells, *outcome])


def _enter_peer(race: Race, name: str, task: str, model: Any) -> None:
    try:
        race.enter(name, CPU_PEERS[name](race.setting, task, model))
    except UnavailableError as reason:
        race.absent[name] = str(reason)
    except RuntimeError as error:  # such as torch.compile without a compiler
        print(f"{name}, {task} {race.setting}: {error}", file=sys.stderr)
        race.absent[name] = "failed"


@torch.no_grad()
def small_sizes(settings: list[Setting], selection: Selection) -> Iterator[str]:
    """Where reading the weights takes most of the time. The first call also prepares them."""
    is_image = replace(settings[0], device="meta").ours().time_factor == 1
    sizes = SMALL_PICTURES if is_image else (*SMALL_PICTURES, SMALL_VIDEO)
    settings = [
        replace(each, size=size) for each in settings for size in ([each.size] if each.size else sizes)
    ]
    for task, _, race in _races(settings, selection.tasks):
        outcome = ["-", "-", "-"]
        if not race.absent:
            first = race.seconds["diffusers"] / race.seconds["ours"]
            race.time(["ours", "diffusers"], race.setting.repeats)
            ratio = race.seconds["diffusers"] / race.seconds["ours"]
            outcome = [f"{first:.2f}", f"{ratio:.2f}", verdict(ratio, 1)]
        yield markdown_row([f"{task} {race.setting}", race.cell("ours"), race.cell("diffusers"), *outcome])


class Table(NamedTuple):
    rows: Callable[[list[Setting], Selection], Iterator[str]]  # of one model
    header: str
    models: tuple[str, ...]  # unless others are asked for


_CELLS = "Seconds (relative error)"
TABLES = {
    "peers": Table(
        against_peers,
        markdown_header([_CELLS, "Weights", "CPU", "Ours", *CPU_PEERS, "Times the fastest", "Target"]),
        tuple(PEER_SIZES),
    ),
    "small": Table(
        small_sizes,
        markdown_header([_CELLS, "Ours", "diffusers", "Ratio of first calls", "Ratio", "Target"]),
        ("wan", "wan2_2", "cogvideox", "stable_diffusion"),
    ),
}
