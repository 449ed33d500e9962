"""Every plan gives one process's outputs and gradients, on real ranks."""

import functools
import tempfile
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from tests.helpers.models import (
    BY_CHUNKS,
    SPILL_ALL,
    SPILL_HISTORY,
    assert_same,
    assert_same_gradients,
    gradients,
    noise,
    restore,
    saved,
    scheduled,
    weighted_sum,
)
from tests.helpers.ranks import launch
from vae_modules import Plan

WAYS = {
    "": {},
    "by_chunks": BY_CHUNKS,
    "history": BY_CHUNKS | SPILL_HISTORY,
    "all": BY_CHUNKS | SPILL_ALL,
    "kept": SPILL_ALL,
}


class Case(NamedTuple):
    model: str
    latents: tuple[int, int, int]
    plan: Plan
    checkpoint: bool = False
    batch: int = 1
    way: str = ""  # of going beyond the device's memory

    def __str__(self):
        settings = "-".join(
            f"{key}{value}" for key, value in vars(self.plan).items() if value != getattr(Plan(), key)
        )
        parts = (
            self.model,
            "x".join(map(str, self.latents)),
            settings,
            "checkpoint" * self.checkpoint,
            self.way,
        )
        return "-".join(filter(None, parts))


# One launch for each number of ranks.
CASES = {
    1: [
        Case("cogvideox", (4, 1, 2), Plan(chunk_frames=8, micro_batch=1), batch=2),
        Case("cogvideox", (3, 2, 2), Plan(kernels="plain")),
        Case("wan21", (3, 1, 2), Plan(chunk_frames=4), checkpoint=True),
        Case("cogvideox", (4, 2, 2), Plan(chunk_frames=8), checkpoint=True, way="all"),
        Case("wan22", (3, 1, 2), Plan(chunk_frames=4), checkpoint=True, way="all"),
        Case("image", (1, 3, 3), Plan(), checkpoint=True, way="kept"),
        Case("qwen21", (2, 2, 1), Plan(chunk_frames=1), checkpoint=True, way="all"),
    ],
    2: [
        Case("cogvideox", (5, 1, 2), Plan(time=2)),
        Case("cogvideox", (1, 2, 2), Plan(time=2), checkpoint=True),
        Case("cogvideox", (3, 2, 3), Plan(width=2, kernels="plain")),
        Case("wan21", (2, 2, 2), Plan(time=2)),
        Case("wan22", (2, 3, 1), Plan(height=2), checkpoint=True),
        Case("image", (1, 3, 2), Plan(height=2)),
        Case("qwen21", (1, 3, 1), Plan(height=2)),
        Case("clip_norms", (5, 2, 2), Plan(time=2)),
        Case("wan21", (4, 1, 1), Plan(time=2, chunk_frames=8), way="history"),
        Case("hunyuan", (4, 1, 2), Plan(time=2, chunk_frames=8)),
        Case("hunyuan1", (3, 1, 2), Plan(time=2)),
        Case("seedvr2", (4, 1, 2), Plan(time=2, chunk_frames=8)),
        Case("ltx091", (2, 2, 2), Plan(height=2)),
    ],
    4: [
        Case("cogvideox", (3, 1, 2), Plan(time=2)),  # two replicas
        Case("frame_norms", (4, 3, 2), Plan(time=2, height=2, chunk_frames=8)),
        Case("patched", (3, 3, 3), Plan(height=2, width=2), checkpoint=True),
        Case("patched", (4, 3, 2), Plan(time=2, height=2, chunk_frames=4), checkpoint=True, way="all"),
    ],
}
FULL_CASES = {
    1: [
        Case("cogvideox", (6, 1, 2), Plan(chunk_frames=8, micro_batch=1), batch=2),
        Case("cogvideox", (6, 1, 2), Plan(chunk_frames=8), checkpoint=True),
        Case("wan21", (4, 1, 2), Plan(chunk_frames=4), checkpoint=True),
        Case("wan22", (3, 1, 1), Plan(chunk_frames=4, kernels="plain")),
        Case("wan22", (3, 1, 1), Plan(chunk_frames=4, kernels="plain"), way="all"),
        Case("cogvideox", (6, 1, 2), Plan(chunk_frames=8, kernels="plain"), checkpoint=True, way="all"),
        Case("cogvideox", (6, 1, 1), Plan(chunk_frames=8, micro_batch=1), batch=2, way="by_chunks"),
        Case("clip_norms", (3, 1, 2), Plan(micro_batch=1), checkpoint=True, batch=2, way="all"),
    ],
    2: [
        Case("cogvideox", (4, 1, 2), Plan(time=2), checkpoint=True),
        Case("cogvideox", (1, 135, 1), Plan(height=2)),
    ],
    3: [
        Case("cogvideox", (9, 1, 1), Plan(time=3)),
        Case("cogvideox", (7, 1, 1), Plan(time=3, chunk_frames=8), checkpoint=True),
        Case("cogvideox", (3, 4, 1), Plan(height=3)),
        Case("wan21", (5, 1, 1), Plan(time=3, chunk_frames=4)),
        Case("wan21", (2, 1, 2), Plan(width=3), checkpoint=True),
        Case("patched", (5, 2, 2), Plan(time=3)),
        Case("cogvideox", (6, 1, 1), Plan(time=3, chunk_frames=8), checkpoint=True, way="by_chunks"),
        Case("wan22", (3, 1, 2), Plan(width=3, chunk_frames=4), checkpoint=True, way="all"),
    ],
    4: [
        Case("cogvideox", (5, 1, 1), Plan(time=4)),
        Case("cogvideox", (4, 1, 1), Plan(time=4), checkpoint=True),
        Case("cogvideox", (1, 135, 1), Plan(height=4)),
        Case("cogvideox", (6, 3, 1), Plan(time=2, height=2, chunk_frames=8, micro_batch=1), True, batch=2),
        Case("cogvideox", (4, 3, 3), Plan(height=2, width=2, chunk_frames=8)),
        Case("cogvideox", (1, 1, 1), Plan(time=2, width=2), checkpoint=True),
        Case("wan21", (4, 3, 1), Plan(time=2, height=2, chunk_frames=8), checkpoint=True),
        Case("wan22", (4, 1, 3), Plan(time=2, width=2, chunk_frames=4)),
        Case("image", (2, 3, 3), Plan(height=2, width=2), checkpoint=True),
        Case("image", (3, 1, 2), Plan(time=2, height=2, chunk_frames=1)),
        Case("frame_norms", (4, 3, 2), Plan(time=2, height=2, chunk_frames=4)),
        Case("cogvideox", (4, 3, 3), Plan(height=2, width=2, chunk_frames=8), checkpoint=True, way="all"),
        Case("wan21", (4, 3, 1), Plan(time=2, height=2, chunk_frames=4), way="history"),
        Case("hunyuan", (4, 3, 1), Plan(time=2, height=2, chunk_frames=4), checkpoint=True, way="all"),
        Case("hunyuan1", (3, 3, 1), Plan(time=2, height=2), checkpoint=True, way="all"),
        Case("hunyuan1", (2, 2, 3), Plan(height=2, width=2, kernels="plain")),
        Case("seedvr2", (4, 3, 1), Plan(time=2, height=2, chunk_frames=4), checkpoint=True, way="all"),
        Case("ltx2", (5, 2, 2), Plan(time=2, width=2, chunk_frames=8), checkpoint=True, way="all"),
        Case("ltx2", (3, 2, 3), Plan(height=2, width=2)),  # each reflection comes from another rank
        Case("ltx090", (4, 1, 1), Plan(time=4, chunk_frames=4), checkpoint=True),
    ],
}


def video(vae, case, replica):
    frames, rows, columns = case.latents
    size = (1 + (frames - 1) * vae.time_factor, rows * vae.space_factor, columns * vae.space_factor)
    return noise(case.batch, vae.encoder.in_channels, *size, seed=replica)


def train(vae, x):
    x = x.clone().requires_grad_()
    z, reconstruction, terms = vae.train()(x)
    (weighted_sum(z, reconstruction) + terms["kl_loss"]).backward()
    return {"z": z.detach(), "reconstruction": reconstruction.detach(), "x.grad": x.grad}, gradients(vae)


def run_case(case, vae):
    vae.checkpoint_activations = case.checkpoint
    x = video(vae, case, vae.grid.replica)
    torch.manual_seed(vae.grid.rank)  # rank 0's generator decides
    trained, parameters = train(vae, x)
    torch.manual_seed(vae.grid.rank)
    with torch.no_grad():
        z, reconstruction, _ = vae(x)
        sampled = {"z": z, "reconstruction": reconstruction}
        if vae.norm_window != "clip":
            torch.manual_seed(vae.grid.rank)
            sampled["streamed z"] = torch.cat(list(vae.encode_stream(x.split(3, dim=2))), dim=2)
            sampled["streamed reconstruction"] = torch.cat(list(vae.decode_stream(z.split(1, dim=2))), dim=2)
    return trained, parameters, sampled


def run_cases(cases, models):
    results = []
    for case in cases:
        with tempfile.TemporaryDirectory() as folder, scheduled(**WAYS[case.way]):
            results.append(run_case(case, restore(*models[case.model], replace(case.plan, offload=folder))))
    return results


@functools.cache
def on_ranks(world, cases):
    return launch(run_cases, world, cases, {case.model: saved(case.model) for case in cases}, timeout=600)


@pytest.mark.parametrize(
    ("world", "cases", "index"),
    [
        pytest.param(world, tuple(cases), index, id=f"{world}ranks-{case}", marks=marks)
        for launches, marks in ((CASES, ()), (FULL_CASES, pytest.mark.full))
        for world, cases in launches.items()
        for index, case in enumerate(cases)
    ],
)
def test_plan_equals_one_process(world, cases, index):
    case = cases[index]
    for replica in range(world // case.plan.ranks):
        vae = restore(*saved(case.model))
        x = video(vae, case, replica)
        torch.manual_seed(0)
        expected, expected_gradients = train(vae, x)

        ranks = [results[index] for results in on_ranks(world, cases)]
        ranks = ranks[replica * case.plan.ranks :][: case.plan.ranks]
        for trained, _, sampled in ranks:
            for name, tensor in (*trained.items(), *sampled.items()):
                assert_same(tensor, expected[name.removeprefix("streamed ")])
        summed = {name: sum(shares[name] for _, shares, _ in ranks) for name in expected_gradients}
        assert_same_gradients(summed, expected_gradients)
