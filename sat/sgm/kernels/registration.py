"""How a function that launches our kernels becomes a `torch.library` operator."""

from collections.abc import Callable

import torch

from sgm.recording import open_operator

_LIBRARY = torch.library.Library("halo", "FRAGMENT")


def operator(*written: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """As `torch.library.custom_op`, whose checks in Python take the host longer than a kernel takes a GPU.

    The function may write only the arguments in `written`. It also gets meta tensors, and then does nothing.
    A recording holds the kernels that it launches, bound to their arguments.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = function.__name__
        _LIBRARY.define(torch.library.infer_schema(function, mutates_args=written, op_name=name))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        registered = getattr(torch.ops.halo, name).default
        open_operator(registered, function)
        return registered

    return register
