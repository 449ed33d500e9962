"""What a GPU has to do for a call, counted on meta tensors: launches, bytes and arithmetic.

Each operator costs the longest of its arithmetic, its bytes and one launch, at about an H200's rates. Every
tensor that it is handed counts once. The sum is a floor and not a timing: it sees neither a slow kernel nor
the copies inside cuDNN.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.setting import GPU_SIZES, WITHOUT_PEER, Setting
from benchmarks.speed import our_run, peer_run

FLOPS, BYTES, LAUNCH = 650e12, 3.6e12, 3e-6  # a second, a second, and seconds
TARGETS = {  # seconds, at `GPU_SIZES`
    ("wan2_2", torch.bfloat16): {"decode": 1.3, "encode": 0.36},
    ("wan", torch.bfloat16): {"decode": 0.32, "encode": 0.2, "train": 0.11},
    ("wan", torch.float32): {"decode": 0.48},
    ("cogvideox", torch.bfloat16): {"decode": 0.35, "encode": 0.19, "train": 0.2},
    ("flux2", torch.bfloat16): {"decode": 0.019, "encode": 0.011},
}

_FREE = ("empty", "new_empty", "_unsafe_view", "detach")
_ONLY_WRITE_THEIR_FIRST = ("copy_", "zero_", "fill_")


@dataclass
class Cost:
    launches: int = 0
    bytes: int = 0
    flops: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        work = f"{self.launches} launches, {self.bytes / 1e9:.0f} GB, {self.flops / 1e12:.0f} TFLOP"
        return f"{1e3 * self.seconds:.1f} ms ({work})"


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.total = Cost()
        self.operators: dict[str, Cost] = defaultdict(Cost)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), func.overloadpacket.__name__
        # A tensor that is only written comes back as the result, and counts there.
        read = (
            args[name in _ONLY_WRITE_THEIR_FIRST :],
            [value for key, value in kwargs.items() if key != "out"],
        )
        tensors = [x for x in tree_leaves((read, result)) if isinstance(x, Tensor) and x.is_meta]
        if tensors and not func.is_view and not name.startswith(_FREE):
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            moved = sum(map(_stored_bytes, tensors))
            again = _idle_launches(func, args)
            for cost in (self.total, self.operators[name]):
                cost.launches += 1 + again
                cost.bytes += moved
                cost.flops += flops
                cost.seconds += max(flops / FLOPS, moved / BYTES, LAUNCH) + again * LAUNCH
        return result


def _idle_launches(func: Any, args: Any) -> int:
    """`prepare` launches a second time where it may have to rescale. That leaves at once if it need not."""
    if func is not torch.ops.halo.prepare.default:
        return 0
    named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
    return int(named["state"] is not None)


def _stored_bytes(x: Tensor) -> int:
    lengths = (
        length if stride else min(length, 1) for length, stride in zip(x.shape, x.stride(), strict=True)
    )
    return x.element_size() * math.prod(lengths)


def count(setting: Setting, task: str, ours: bool = True) -> Counter:
    setting = replace(setting, device="meta")
    run = our_run(setting, task, setting.ours()) if ours else peer_run(setting, task, setting.peer())
    with torch.set_grad_enabled(task == "train"), Counter() as counter:
        run()
    return counter


def roofline(settings: list[Setting]) -> Iterator[str]:
    """Without a size, each task takes its own, for which it may have a target."""
    for given, task in itertools.product(settings, GPU_SIZES[settings[0].family]):
        setting = replace(given, size=given.size or GPU_SIZES[given.family][task])
        ours = count(setting, task)
        theirs = "has no class" if given.family in WITHOUT_PEER else count(setting, task, ours=False).total
        target = None if given.size else TARGETS.get((given.family, given.dtype), {}).get(task)
        goal = "" if target is None else f", target {1e3 * target:.0f} ms"
        yield f"{task} {setting}, counted: ours {ours.total}{goal}; diffusers {theirs}"
        for name, cost in sorted(ours.operators.items(), key=lambda item: -item[1].seconds)[:8]:
            yield f"  {name:<22}{cost}"
