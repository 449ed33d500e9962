"""Keeps `torch.compile` out of our code, which plans in Python and talks to other ranks."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds that importing Dynamo costs those who never compile."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        run = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return run(*args, **kwargs)

    return wrapper
