"""Where the Triton kernels run in tests: on the GPU if there is one, else in the interpreter."""

import collections
import dataclasses
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_tf32(x):
    """float32 values, rounded to the nearest with 10 bits after the point."""
    return ((x.contiguous().view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


class Operators(TorchDispatchMode):
    """Counts the calls of each operator, by its name."""

    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


@functools.cache
def adjust_interpreter():
    """Make the interpreter round as a GPU does, and spare it work that changes no result."""
    if DEVICE.type == "cuda":
        return
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def round_to_nearest(values, old, new, mode):  # the interpreter truncates to bfloat16
        if (old, new) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        return convert(values, old, new, mode)

    launch = interpreter.GridExecutor.__call__
    call = interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_anew(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_helper(self, *args, **kwargs):  # the language needs patching once a launch, not for each call
        module = self.fn.__module__
        if module.startswith("sgm.") or module in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(module)
        return call(self, *args, **kwargs)

    interpreter._convert_float = round_to_nearest
    interpreter.GridExecutor.__call__ = launch_anew
    interpreter.InterpretedFunction.__call__ = call_helper
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


adjust_interpreter()
