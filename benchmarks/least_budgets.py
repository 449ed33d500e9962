"""Calls that are far larger than their budgets: the peak of each, and what the budget costs in time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks.measure import Run, gib, peak_bytes, seconds
from benchmarks.setting import shipped_model
from sgm.inference.schedule import OverBudgetError
from vae_modules import Plan
from vae_modules.autoencoder import VideoAutoencoder


class Case(NamedTuple):
    model: str  # a file of configs/models
    size: tuple[int, int, int]  # frames, height, width
    gradients: bool
    gibibytes: int
    task: str = "decode"

    def __str__(self) -> str:
        name = f"{self.model} {self.task} {'x'.join(map(str, self.size))}"
        return f"{name} with gradients" if self.gradients else name

    def build(self, device: str) -> tuple[VideoAutoencoder, Run]:
        """The model in bfloat16, with random weights, and its call."""
        vae = shipped_model(self.model, torch.bfloat16, device)
        if self.task == "encode":
            x = torch.rand(1, 3, *self.size, device=device, dtype=vae.dtype)
            return vae, torch.no_grad()(lambda: vae.encode(x, sample=False))
        frames, *sides = self.size
        shape = (vae.timeline.latents(frames), *(side // vae.space_factor for side in sides))
        z = torch.randn(1, vae.latent_channels, *shape, device=device, dtype=vae.dtype, requires_grad=True)

        @torch.set_grad_enabled(self.gradients)
        def decode() -> None:
            video = vae.decode(z)
            if self.gradients:
                video.mean().backward()
                vae.zero_grad()

        return vae, decode


CASES = (
    Case("wan2_2", (121, 704, 1280), False, 3),
    Case("wan2_1", (121, 704, 1280), False, 3),
    Case("cogvideox", (81, 768, 1360), False, 6),
    Case("flux", (1, 4096, 4096), False, 6),
    Case("wan2_1", (81, 480, 832), True, 18),
    Case("cogvideox", (49, 480, 720), True, 21),
    Case("seedvr2", (33, 2160, 3840), False, 11),
    Case("seedvr2", (33, 2160, 3840), False, 12, "encode"),
)
HISTORY_ONLY = Case("cogvideox", (81, 768, 1360), False, 16)
"""A budget that spills no activations."""
STRIPED = {  # and the most seconds that each may count
    Case("wan2_1", (121, 704, 1280), False, 3): 1.9,
    Case("wan2_1", (121, 704, 1280), False, 6): 1.4,
    Case("wan2_2", (121, 704, 1280), False, 3): 3.6,
    Case("wan2_2", (121, 704, 1280), False, 6): 2.6,
    Case("hunyuan_video1_5", (121, 720, 1280), False, 6): 6.5,
    Case("wan2_1", (121, 704, 1280), False, 3, "encode"): 1.2,
    Case("qwen_image", (1, 2048, 2048), False, 6): None,
}


def least_budget(case: Case, offload: bool | None = None) -> int:
    """The least `plan.memory` that is accepted on CUDA."""
    vae, decode = case.build("meta")
    vae.plan = Plan(memory=1, offload=offload)
    try:
        decode()
    except OverBudgetError as refusal:
        return refusal.least
    raise AssertionError("A budget of one byte was accepted.")


def least_budgets(_: object) -> Iterator[str]:
    """From the estimates, so any machine will do."""
    for case in CASES:
        least, without = (gib(least_budget(case, offload)) for offload in (None, False))
        yield f"{case}: at least {least}; {without} without spilling"


def measure(case: Case) -> dict[str, float]:
    """On a GPU: the peaks in GiB, and the seconds within the budget and within all that is free.

    "peak" counts tensors, and "reserved" all that PyTorch's allocator took from the GPU for them.
    """
    vae, decode = case.build("cuda")
    vae.plan = Plan(memory=case.gibibytes * 2**30)
    torch.cuda.empty_cache()
    weights = torch.cuda.memory_reserved()
    figures = {"peak": peak_bytes(decode, "cuda") / 2**30}  # this run also compiles the kernels
    figures["reserved"] = (torch.cuda.max_memory_reserved() - weights) / 2**30
    figures["within"] = seconds(decode)
    vae.plan = None
    decode()
    return figures | {"free": seconds(decode)}
