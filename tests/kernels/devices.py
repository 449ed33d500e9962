"""Where the Triton kernels run in tests: on the GPU if there is one, else in the interpreter."""

import dataclasses
import functools

import pytest
import torch

triton = pytest.importorskip("triton")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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

    call = interpreter.InterpretedFunction.__call__

    def call_helper(self, *args, **kwargs):  # a launch has already patched the language for our helpers
        ours = self.fn.__module__.startswith("sgm.")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    interpreter._convert_float = round_to_nearest
    interpreter.InterpretedFunction.__call__ = call_helper
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


adjust_interpreter()
