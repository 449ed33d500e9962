"""Peak memory above the loaded weights, each figure from a fresh process."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.measure import gib, in_fresh_processes, peak_bytes, seconds
from benchmarks.setting import Setting
from benchmarks.speed import our_run, peer_is_emulated, peer_run
from sgm.data import VideoWriter
from sgm.inference.schedule import OverBudgetError
from vae_modules.commands.sample import main as sample_video


@torch.no_grad()
def _decode_peak(setting: Setting, ours: bool, budget: int | None = None) -> int:
    run = (
        our_run(setting, "decode", setting.ours(memory=budget))
        if ours
        else peer_run(setting, "decode", setting.peer())
    )
    return peak_bytes(run, setting.device)


class _BlankConvolutions(TorchFunctionMode):
    """A convolution gives zeros: the memory of its result, without its time or its workspace."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function not in (torch.conv2d, torch.conv3d):
            return function(*args, **(kwargs or {}))
        shapes: list[Any] = [each.to("meta") if isinstance(each, Tensor) else each for each in args]
        return torch.zeros_like(function(*shapes), device=args[0].device)


@torch.no_grad()
def _blank_peer_peak(setting: Setting) -> int:
    """For a type in which diffusers' convolutions would take hours. Leaving them out flatters it."""
    run = peer_run(setting, "decode", setting.peer())
    with _BlankConvolutions():
        return peak_bytes(run, setting.device)


def memory(settings: list[Setting]) -> Iterator[str]:
    """The ratio takes the highest of our peaks, which vary with the holes in the heap."""
    for setting in settings:
        peaks = sorted(in_fresh_processes(_decode_peak, setting, True)[0] for _ in range(setting.repeats))
        line = f"decode peak {setting}: ours {', '.join(map(gib, peaks))}"
        if peer_is_emulated(setting):
            (theirs,) = in_fresh_processes(_blank_peer_peak, setting)
            yield f"{line}; diffusers with blank convolutions {gib(theirs)}: {peaks[-1] / theirs:.2f}"
        else:
            (theirs,) = in_fresh_processes(_decode_peak, setting, False)
            yield f"{line}; diffusers {gib(theirs)}: {peaks[-1] / theirs:.2f}"


@torch.no_grad()
def _least_budget(setting: Setting) -> int:
    try:
        our_run(setting, "decode", setting.ours(memory=1))()
    except OverBudgetError as refusal:
        return refusal.least
    raise AssertionError("A budget of one byte was accepted.")


def budgets(settings: list[Setting]) -> Iterator[str]:
    """The least budget that is accepted, and two larger ones."""
    setting = settings[0]
    least = _least_budget(setting)
    for budget in (least, int(1.2 * least), int(1.5 * least)):
        (peak,) = in_fresh_processes(_decode_peak, setting, True, budget)
        yield f"decode {setting} within {gib(budget)}: peak {gib(peak)}"


def _file_to_file(setting: Setting, folder: Path) -> tuple[float, int]:
    frames, *size = setting.size
    with VideoWriter(folder / f"{frames}.mp4", 24) as writer:
        for _ in range(frames):
            writer.write(torch.rand(3, 1, *size) * 2 - 1)
    arguments = {
        "--load": folder / "model",
        "--input": folder / f"{frames}.mp4",
        "--output": folder / f"{frames}_out.mp4",
        "--device": setting.device,
        "--dtype": str(setting.dtype).removeprefix("torch."),
    }
    times = []
    argv = [str(word) for pair in arguments.items() for word in pair]
    peak = peak_bytes(lambda: times.append(seconds(lambda: sample_video(argv))), setting.device)
    return times[0], peak


def streaming(settings: list[Setting]) -> Iterator[str]:
    """`sample_video.py` from file to file, loading and weights included."""
    short = settings[0]
    long = replace(short, size=(10 * short.size[0], *short.size[1:]))
    with tempfile.TemporaryDirectory() as folder:
        short.peer().save_pretrained(Path(folder, "model"))
        (first,), (second,) = (
            in_fresh_processes(_file_to_file, each, Path(folder)) for each in (short, long)
        )
    yield f"reconstruct {short}: {first[0]:.1f} s, peak {gib(first[1])}"
    yield (
        f"reconstruct {long}: {second[0]:.1f} s ({second[0] / first[0]:.1f}x), "
        f"peak {gib(second[1])} ({second[1] / first[1]:.2f}x)"
    )
