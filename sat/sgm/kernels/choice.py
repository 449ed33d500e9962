"""Which backend runs a plan on a device."""

import functools
import logging

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.kernels.backend import Backend, CompiledBackend, TorchBackend
from sgm.kernels.check import compare_with_plain
from sgm.kernels.cpu import library
from sgm.kernels.cpu.backend import CpuBackend
from sgm.kernels.deferred import working_dtype
from sgm.kernels.triton.backend import TritonBackend
from sgm.parallel.region import Region
from sgm.volumes.volume import Volume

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
    if kernels == "auto" and torch.autograd.forward_ad._current_level >= 0:
        return TorchBackend(cache_bytes)  # which refuses a tangent, where our kernels would drop it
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
