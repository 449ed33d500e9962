"""Asynchronous copies between the host and a GPU, on CUDA streams of their own."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Return `x` on `device`. A copy to a GPU goes through pinned memory and overlaps earlier work."""
    if device.type != "cuda" or not x.is_cpu:
        return x.to(device)
    computing, copying = torch.cuda.current_stream(device), copy_stream(device, "up")
    with torch.cuda.stream(copying):
        copy = x.pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)
    return copy


def download(*tensors: Tensor) -> Callable[[], list[Tensor]]:
    """Start copying tensors from one device. Return a function, for any thread, that awaits the copies."""
    device = tensors[0].device
    if device.type != "cuda":
        return lambda: [x.cpu() for x in tensors]
    copying = copy_stream(device, "down")
    copying.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(copying):
        copies = [torch.empty_like(x, device="cpu", pin_memory=True).copy_(x, True) for x in tensors]
    for x in tensors:
        x.record_stream(copying)
    arrived = copying.record_event()

    def wait() -> list[Tensor]:
        arrived.synchronize()
        return copies

    return wait


@functools.cache
def copy_stream(device: torch.device, direction: str) -> torch.cuda.Stream:
    """One stream for each direction, so that an upload never waits behind a pending download."""
    return torch.cuda.Stream(device)
