"""What a small budget costs in time: counted for a GPU, and timed on the CPU, where nothing spills."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.least_budgets import STRIPED, Case
from benchmarks.measure import gib, in_fresh_processes, medians, peak_bytes
from benchmarks.roofline import Counter
from benchmarks.setting import Setting
from benchmarks.speed import our_run
from sgm.inference.duration import BUS_BYTES
from sgm.io.stores import MetaStore
from sgm.testing import LiveBytes
from vae_modules import Plan


@contextmanager
def _bus_traffic() -> Iterator[list[int]]:
    """The bytes of each copy to or from a store of meta tensors."""
    sizes: list[int] = []
    load = MetaStore.load

    def loading(*arguments: Any) -> Tensor:
        data = load(*arguments)
        sizes.append(data.nbytes)
        return data

    with mock.patch.multiple(
        MetaStore, load=loading, save=lambda *arguments: sizes.append(arguments[-1].nbytes)
    ):
        yield sizes


def count(case: Case) -> tuple[float, int, int]:
    """The seconds, with the bus not overlapped; the peak of live bytes; and the bytes that cross the bus."""
    vae, run = case.build("meta")
    vae.plan = Plan(memory=case.gibibytes * 2**30)
    with Counter() as counter, LiveBytes() as live, _bus_traffic() as sizes:
        run()
    return counter.total.seconds + sum(sizes) / BUS_BYTES, live.peak, sum(sizes)


def counted(_: object) -> Iterator[str]:
    for case, target in STRIPED.items():
        seconds, peak, traffic = count(case)
        goal = "" if target is None else f" (target {target})"
        figures = f"{seconds:.2f} s{goal}, peak {gib(peak)}, bus {gib(traffic)}"
        yield f"{case} within {case.gibibytes} GiB, counted: {figures}"


@torch.no_grad()
def _peak(setting: Setting, budget: int | None) -> int:
    return peak_bytes(our_run(setting, "decode", setting.ours(memory=budget)), setting.device)


@torch.no_grad()
def timed(settings: list[Setting]) -> Iterator[str]:
    """A decode whose budget is half of its measured peak without one."""
    setting = settings[0]
    (free,) = in_fresh_processes(_peak, setting, None)
    (tight,) = in_fresh_processes(_peak, setting, free // 2)
    runs = {"free": our_run(setting, "decode", setting.ours())}
    runs["tight"] = our_run(setting, "decode", setting.ours(memory=free // 2))
    times = medians(runs, setting.repeats)
    yield (
        f"decode {setting}: {gib(free)} in {times['free']:.1f} s; within {gib(free // 2)}, "
        f"{gib(tight)} in {times['tight']:.1f} s ({times['tight'] / times['free']:.2f}x)"
    )
