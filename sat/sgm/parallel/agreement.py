"""Ranks that share a clip must make the same call. If they do not, all of them refuse it.

Each check is one all-gather of a fixed size, so it completes whatever the ranks were about to do.
"""

import json
import math
import textwrap
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.errors import UserError
from sgm.parallel.grid import Grid

_TEXT_BYTES = 2048
_SAMPLES = {"input": 1024, "weights": 256}
# Relative L2 distances. Denoising in bfloat16 on two GPUs leaves a few roundings of 2^-7 in a latent;
# weights are copies of one file.
_TOLERANCES = {"input": 2**-5, "weights": 1e-4}
_FAR = 1e30  # stands for what is not finite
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
) -> None:
    """Raise `UserError` on every rank unless all of them pass the same. One rank alone does nothing.

    Args:
        device: This rank's, on which the message travels if the group has only NCCL.
        facts: Compared as text. The first that differs is named, so put causes before their effects.
        x: Compared at a sample of its positions, up to rounding. `first_ranks` settles the rest.
        weights: Compared by their sums.
        allow_nan: Leave out the positions that are not finite on some rank.
    """
    if grid.group is None:
        return
    texts, samples = _exchange(grid, device, {name: _brief(fact) for name, fact in facts.items()}, x, weights)
    for rank, text in enumerate(texts):
        if "refusal" in text:
            raise UserError(f"{_name(grid, rank).capitalize()} refused this call: {text['refusal']}")
    for rank, text in enumerate(texts):
        for name in texts[0] | text:
            if (ours := texts[0].get(name)) != (theirs := text.get(name)):
                raise UserError(
                    f"The ranks disagree on {name}: {ours} on {_name(grid, 0)}, but {theirs} on "
                    f"{_name(grid, rank)}. Ranks that share a clip must make the same calls."
                )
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


def _exchange(
    grid: Grid,
    device: torch.device,
    text: dict[str, str],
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
