"""What makes a run repeat: its seeds, and cuDNN's choice of algorithms."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*numbers: int) -> int:
    """A 32-bit seed from non-negative `numbers`. Different numbers give unrelated seeds."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_global_generators(seed: int, device: torch.device) -> None:
    """Seed PyTorch's generators of the CPU and of `device`."""
    # `torch.manual_seed` visits every kind of device, which takes too long for each step.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def deterministic_cudnn() -> Iterator[None]:
    """Convolve by algorithms that sum in a fixed order, or a resumed run would drift from an unbroken one."""
    before = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
