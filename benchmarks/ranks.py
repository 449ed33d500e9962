"""Two ranks against one, each with one thread or one card."""

import importlib.util
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.measure import Run, gib, in_fresh_processes, in_turns
from benchmarks.setting import Setting
from benchmarks.speed import our_run, peer_run
from vae_modules import Plan

PLANS: dict[str, dict[str, Any]] = {"1 rank": {}, "2 in time": {"time": 2}, "2 in height": {"height": 2}}
CONTROL = "a whole decode on each rank"  # shows what sharing the machine costs by itself


@torch.no_grad()
def _decode_times(setting: Setting) -> dict[str, list[float]]:
    peer = setting.peer()
    runs: dict[str, Run] = {
        name: our_run(setting, "decode", setting.ours(peer, **plan)) for name, plan in PLANS.items()
    }
    runs[CONTROL] = runs["1 rank"]
    if dist.get_rank() > 0:
        runs["1 rank"] = lambda: None
    if setting.family == "wan" and importlib.util.find_spec("distvae"):
        from distvae.vae import parallelize_decoder

        parallelize_decoder(peer, dist.group.WORLD)
        runs["distvae on 2"] = peer_run(setting, "decode", peer)
    for run in runs.values():
        run()
    return in_turns(runs, setting.repeats)


def scaling(settings: list[Setting]) -> Iterator[str]:
    setting = settings[0]
    times = in_fresh_processes(_decode_times, setting, ranks=2)[0]
    for name, turns in times.items():
        decodes = 2 if name == CONTROL else 1
        ratio = decodes * median(times["1 rank"]) / median(turns)
        each = ", ".join(f"{time:.1f}" for time in turns)
        yield f"decode {setting}, {name}: {median(turns):.2f} s ({each}): {ratio:.2f}x"


def _saved_bytes(setting: Setting) -> dict[str, int]:
    vae, x = setting.ours().train(), setting.video()
    weights = {weight.untyped_storage().data_ptr() for weight in vae.parameters()}
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    totals = {}
    for name, plan in PLANS.items():
        vae.plan = Plan(**plan)
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            vae(x)
        totals[name] = sum(saved.values())
    return totals


def activations(settings: list[Setting]) -> Iterator[str]:
    """All that the forward pass saves for the backward pass, weights aside, on the rank that saves more."""
    setting = settings[0]
    ranks = in_fresh_processes(_saved_bytes, setting, ranks=2)
    for name in PLANS:
        most = max(totals[name] for totals in ranks)
        yield f"activations {setting}, {name}: {gib(most)}: {most / ranks[0]['1 rank']:.2f}"
