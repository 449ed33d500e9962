"""Ranks must agree on what decides their messages and results. If they do not, all of them refuse.

The check of a call is one all-gather of a fixed size, so it completes whatever the ranks were about to do.
"""

import json
import math
import textwrap
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel.grid import Grid
from sgm.parallel.plan import Plan
from sgm.parallel.world import gather_from_all

_TEXT_BYTES = 2048
_SAMPLES = {"input": 1024, "weights": 256}
# Relative L2 distances. Denoising in bfloat16 on two GPUs leaves a few roundings of 2^-7 in a latent;
# weights are copies of one file.
_TOLERANCES = {"input": 2**-5, "weights": 1e-4}
_FAR = 1e30  # stands for what is not finite
# Replicas may differ in the rest of their plans, which changes no result.
_SAME_IN_JOB = ("plan.time", "plan.height", "plan.width", "plan.tiles")
_FIXES = {
    "input": "Pass the same whole tensor on every rank: in a pipeline, give each the same seed.",
    "weights": "Load the same weights on every rank, or seed their initialisation.",
}


def check_agreement(
    grid: Grid,
    device: torch.device,
    facts: Mapping[str, object],
    x: Tensor | None = None,
    weights: Iterable[Tensor] = (),
    *,
    allow_nan: bool = False,
    budget: int | None = None,
) -> int | None:
    """Raise `UserError` on every rank unless all of them pass the same. One rank alone does nothing.

    Args:
        device: This rank's, on which the message travels if the group has only NCCL.
        facts: Compared as text. The first that differs is named, so put causes before their effects.
        x: Compared at a sample of its positions, up to rounding. `first_ranks` settles the rest.
        weights: Compared by their sums.
        allow_nan: Leave out the positions that are not finite on some rank.
        budget: This rank's, which may differ. It travels here to save a message.

    Returns:
        The least of the ranks' budgets, if any has one.
    """
    if grid.group is None:
        return budget
    own = {name: _brief(fact) for name, fact in facts.items()}
    texts, samples = _exchange(grid, device, own | {"budget": budget}, x, weights)
    for rank, text in enumerate(texts):
        if "refusal" in text:
            raise UserError(f"{_name(grid, rank).capitalize()} refused this call: {text['refusal']}")
    budgets = [text.pop("budget") for text in texts]
    by_rank = {grid.global_rank(rank): text for rank, text in enumerate(texts)}
    _refuse_difference(by_rank, "Ranks that share a clip must make the same calls.")
    for name, rows in samples.items():
        rows = rows[:, rows.isfinite().all(dim=0)] if allow_nan else rows.nan_to_num(_FAR, _FAR, -_FAR)
        norms = rows.norm(dim=1)
        distances = (rows - rows[0]).norm(dim=1) / norms.maximum(norms[0]).clamp_min(1e-30)
        if (distance := distances.max()) > _TOLERANCES[name]:
            raise UserError(
                f"The ranks disagree on the values of the {name}: those of "
                f"{_name(grid, int(distances.argmax()))} are {100 * distance:.3g}% away from those of "
                f"{_name(grid, 0)}. {_FIXES[name]}"
            )
    return min(filter(None, budgets), default=None)


def check_job_agreement(facts: Mapping[str, object], plan: Plan, device: torch.device) -> None:
    """Before a job starts, raise `UserError` on all of its ranks unless their `facts` and plans agree."""
    of_plan = plan_facts(plan, device)
    of_job = {**facts, **{name: of_plan[name] for name in _SAME_IN_JOB}}
    jobs, plans = zip(*gather_from_all((of_job, of_plan)), strict=True)
    _refuse_difference(dict(enumerate(jobs)), "Run the same command, with the same model, on every machine.")
    for first in range(0, len(plans), plan.ranks):
        replica = dict(enumerate(plans[first : first + plan.ranks], start=first))
        _refuse_difference(
            replica, "Give ranks that share a video one plan. Only plan.memory's size may vary."
        )


def plan_facts(plan: Plan, device: torch.device) -> dict[str, object]:
    """What ranks that share a clip must agree on in their plans."""
    fields = asdict(plan) | {"tiles": plan.tile_side, "offload": plan.may_spill(device)}
    fields["memory"] = plan.memory and "a size"  # all of them plan for the least
    return {f"plan.{name}": value for name, value in fields.items()}


@contextmanager
def shared_refusal(grid: Grid, device: torch.device) -> Iterator[None]:
    """Round checks that one rank may fail alone, so that the others raise its `UserError` too.

    They do so in their next `check_agreement`, and must send nothing before it.
    """
    try:
        yield
    except UserError as error:
        if grid.group is not None:
            _exchange(grid, device, {"refusal": textwrap.shorten(str(error), 300)})
        raise


def tensor_facts(x: Tensor, split: Container[int] = ()) -> dict[str, object]:
    """What ranks must agree on about `x`, for `check_agreement`. Its `split` dims may differ in length."""
    sizes = ("*" if dim in split else str(size) for dim, size in enumerate(x.shape))
    return {
        "the input's shape": f"[{', '.join(sizes)}]",
        "the input's type": x.dtype,
        "the input's device": x.device.type,
        "whether the input needs a gradient": x.requires_grad and torch.is_grad_enabled(),
    }


def _refuse_difference(by_rank: Mapping[int, Mapping[str, object]], fix: str) -> None:
    (first, ours), *others = by_rank.items()
    for rank, theirs in others:
        for name in {**ours, **theirs}:
            if ours.get(name) != theirs.get(name):
                raise UserError(
                    f"The ranks disagree on {name}: {ours.get(name)} on rank {first}, but {theirs.get(name)} "
                    f"on rank {rank}. {fix}"
                )


def _exchange(
    grid: Grid,
    device: torch.device,
    text: Mapping[str, object],
    x: Tensor | None = None,
    weights: Iterable[Tensor] = (),
) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """Every rank's text, and its samples as the rows of a matrix."""
    numbers = torch.cat([_sample(x, _SAMPLES["input"]), _sums(weights, _SAMPLES["weights"])])
    encoded = bytearray(json.dumps(text, ensure_ascii=False).encode(errors="replace").ljust(_TEXT_BYTES))
    assert len(encoded) == _TEXT_BYTES
    message = torch.cat([numbers.view(torch.uint8), torch.frombuffer(encoded, dtype=torch.uint8)])
    with grid.turn():
        rows = grid.gather_message(message, device)
    samples = rows[:, :-_TEXT_BYTES].view(torch.float32).double().split(list(_SAMPLES.values()), dim=1)
    texts = [json.loads(row.numpy().tobytes()) for row in rows[:, -_TEXT_BYTES:]]
    return texts, dict(zip(_SAMPLES, samples, strict=True))


def _sample(x: Tensor | None, count: int) -> Tensor:
    """`count` elements, on the host. Steps of the golden ratio spread evenly over every axis."""
    if x is None or x.is_meta or x.numel() == 0:
        return torch.zeros(count, dtype=torch.float32, device="cpu")
    places = torch.arange(count, dtype=torch.float64, device="cpu") * (math.sqrt(5) - 1) / 2 % 1
    return x.detach().take((places * x.numel()).long().to(x.device)).cpu().float()


def _sums(weights: Iterable[Tensor], count: int) -> Tensor:
    """`count` sums on the host, each of some of the weights, so that every value takes part."""
    sums = [weight.detach().sum(dtype=torch.float32) for weight in weights if not weight.is_meta]
    if not sums:
        return _sample(None, count)
    return F.pad(torch.stack(sums).cpu(), (0, -len(sums) % count)).view(-1, count).sum(0)


def _brief(fact: object) -> str:
    text = str(fact)
    return text if len(text) <= 64 else f"{text[:40]}... (digest {zlib.crc32(text.encode()):08x})"


def _name(grid: Grid, rank: int) -> str:
    return f"rank {grid.global_rank(rank)}"
