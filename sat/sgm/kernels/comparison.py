"""A small comparison of a backend with the plain one, made before a GPU first uses it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Backend, Method
from sgm.kernels.deferred import Deferred, wide_dtype
from sgm.parallel.boxes import Box
from sgm.parallel.exchange import zero_padded
from sgm.parallel.volume import allocate

_SLICE_BYTES = 2**24
_TOLERANCE = 0.03  # far above the rounding of any type, and far below any fault in indexing


@torch.inference_mode(False)  # the plain backend differentiates by autograd
@torch.no_grad()
def compare_with_plain(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ArithmeticError` unless each kernel gives what the plain backend gives on the CPU."""
    plain = _results(Backend(), torch.device("cpu"), wide_dtype(dtype))
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(lambda x: x, lambda x: x),  # out of sight of a caller's activation checkpointing
    ):
        for (name, ours), (_, expected) in zip(_results(backend, device, dtype), plain, strict=True):
            error = float((ours.to(expected) - expected).norm() / expected.norm())
            if not error <= _TOLERANCE:
                raise ArithmeticError(f"{name} is off by {error:.2g}")


def _results(backend: Backend, device: torch.device, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    generator, wide = torch.Generator().manual_seed(0), wide_dtype(dtype)

    def noise(dtype: torch.dtype, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return allocate(shape, dtype, device).copy_(values)

    x, gradient = noise(dtype, 1, 32, 5, 6, 10), noise(dtype, 1, 32, 5, 6, 10)
    yield "a group norm's moments", torch.stack(backend.frame_moments(x, 4, _SLICE_BYTES))

    modulation = [noise(wide, 1, 32, 5, 3, 5) for _ in range(2)]
    operations = {
        "a modulation": (backend.modulate((2, 2), silu=True), [x, *modulation]),
        "an RMS norm": (backend.unit_length(silu=True), [x, noise(wide, 1, 32, 1, 1, 1)]),
        "an interleaving": (
            backend.interleave((2, 2, 2), (1, 1, 1), (1, 2, 2)),
            [noise(dtype, 1, 128, 3, 4, 6)],
        ),
    }
    for name, (op, inputs) in operations.items():
        yield name, Deferred(op, x.shape, *inputs).whole(_SLICE_BYTES)
        for share in op.backward(gradient, inputs, _SLICE_BYTES):
            yield f"the gradient of {name}", share

    method = Method(torch.float16, 4) if dtype == torch.bfloat16 else Method(dtype)
    algorithm = backend.lay_out(noise(dtype, 32, 32, 3, 3, 3), Stepping(), method)
    padded, out = zero_padded(x, (1, 1, 1), _SLICE_BYTES), torch.empty_like(x)
    backend.convolve(algorithm, padded, Box.of(padded.shape), 9 * noise(dtype, 32), 9 * gradient, out)
    yield "a convolution", out
