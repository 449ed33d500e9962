"""Which backend runs a plan on a device."""

import functools
import logging

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.kernels.backend import Backend, CompiledBackend, TorchBackend
from sgm.kernels.comparison import compare_with_plain
from sgm.kernels.deferred import working_dtype
from sgm.kernels.triton.backend import TritonBackend
from sgm.parallel.region import Region

log = logging.getLogger(__name__)

BACKENDS: dict[str, type[Backend]] = {
    "auto": TorchBackend,  # where the Triton kernels do not apply
    "plain": Backend,
    "compiled": CompiledBackend,
    "triton": TritonBackend,
}


def choose_backend(kernels: str, device: torch.device, dtype: torch.dtype, room: int = 0) -> Backend:
    """A new backend for `plan.kernels`, which may keep `room` bytes of laid-out weights.

    Meta tensors take the path of CUDA ones.
    """
    if kernels == "triton" and (fault := triton_fault(device, dtype)):
        raise UserError(f"plan.kernels=triton cannot run: {fault}. Mend that, or use plan.kernels=auto.")
    if kernels == "auto" and device.type in ("cuda", "meta") and dtype != torch.float64:
        if not (fault := triton_fault(device, dtype)):
            return TritonBackend(room)
        _say_once(f"Running PyTorch's operations, which are slower than our GPU kernels: {fault}.")
    return BACKENDS[kernels](room)


def backend_of(region: Region, like: Tensor) -> Backend:
    """The backend of the region's stream. Outside a stream, a new one for tensors `like` this."""
    return region.backend or choose_backend(region.kernels, like.device, working_dtype(like))


@functools.cache
def triton_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot serve this device and type, or None if they can."""
    if device.type == "meta":
        return None
    try:
        from sgm.kernels.triton.programs import INTERPRETED
    except ImportError as error:
        return f"Triton cannot be imported ({error}); it comes with PyTorch's CUDA builds for Linux"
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
def _say_once(message: str) -> None:
    log.warning(message)
