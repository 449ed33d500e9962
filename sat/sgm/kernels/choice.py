"""Which backend runs a plan on a device, and the check that a GPU's kernels pass before their first use."""

import functools
import logging
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sgm.errors import UserError
from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Backend, CompiledBackend, Method, TorchBackend
from sgm.kernels.cpu import library
from sgm.kernels.cpu.backend import CpuBackend
from sgm.kernels.deferred import Deferred, wide_dtype, working_dtype
from sgm.kernels.triton.backend import TritonBackend
from sgm.parallel.boxes import Box
from sgm.parallel.exchange import zero_padded
from sgm.parallel.region import Region
from sgm.parallel.volume import Volume, allocate

logger = logging.getLogger(__name__)

BACKENDS: dict[str, type[Backend]] = {
    "auto": TorchBackend,  # where the Triton kernels do not apply
    "plain": Backend,
    "compiled": CompiledBackend,
    "triton": TritonBackend,
}


def choose_backend(kernels: str, device: torch.device, dtype: torch.dtype, cache_bytes: int = 0) -> Backend:
    """A new backend for `plan.kernels`, which may keep `cache_bytes` of laid-out weights.

    Meta tensors take the path of CUDA ones.
    """
    if kernels == "triton" and (reason := why_no_triton(device, dtype)):
        raise UserError(f"plan.kernels=triton cannot run: {reason}. Fix that, or use plan.kernels=auto.")
    if kernels == "auto" and device.type in ("cuda", "meta") and dtype != torch.float64:
        if not (reason := why_no_triton(device, dtype)):
            return TritonBackend(cache_bytes)
        _warn_once(f"Running PyTorch's operations, which are slower than our GPU kernels: {reason}.")
    if kernels == "auto" and device.type == "cpu" and dtype in library.TYPES and has_cpu_kernels():
        return CpuBackend(cache_bytes)
    return BACKENDS[kernels](cache_bytes)


def backend_of(region: Region, like: Tensor | Volume) -> Backend:
    """The backend of the region's stream. Outside a stream, a new one for tensors `like` this."""
    backend = region.execution.backend
    if isinstance(backend, str):
        return choose_backend(backend, like.device, working_dtype(like))
    assert isinstance(backend, Backend)
    return backend


@functools.cache
def has_cpu_kernels() -> bool:
    """Whether the compiled kernels can run. If they could have, a warning says how to get them."""
    if library.build_for_this_cpu() is None:
        return False
    try:
        library.library()
    except OSError as error:
        logger.warning(
            f"Running PyTorch's operations, which are slower than our CPU kernels: {error}. "
            "To build them, install the package again where GCC or Clang has OpenMP."
        )
        return False
    return True


@functools.cache
def why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot serve this device and type, or None if they can."""
    if device.type == "meta":
        return None
    try:
        from sgm.kernels.triton.programs import INTERPRETED
    except ImportError as error:
        return f"Triton cannot be imported ({error}); it comes with PyTorch's CUDA builds for Linux"
    except Exception as error:  # an older or newer one lacks names that the kernels use
        return f"this Triton does not suit our kernels ({error}); install the version that PyTorch pins"
    if device.type != "cuda":
        return None if INTERPRETED else f"on the {device.type} it needs TRITON_INTERPRET=1 in the environment"
    try:
        compare_with_plain(TritonBackend(), device, dtype)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernels, and must not be remembered
    except Exception as error:  # a missing C compiler, an old driver, a wrong result
        return f"the Triton kernels failed their first check on {device} ({type(error).__name__}: {error})"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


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
