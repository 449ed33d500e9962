"""A `pickle_module` for `torch.load` that rebuilds tensors and plain data, and imports nothing from the file.

Training checkpoints hold callbacks and configs beside their weights. Each becomes a `Placeholder`.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class Placeholder:
    """Stands for any other class, function or object. It discards whatever a pickle gives it."""

    def _discard(self, *args: Any, **kwargs: Any) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _discard


class Unpickler(pickle.Unpickler):
    """PyTorch subclasses it, to resolve the types of storages."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so it gets nothing that outlives the load.
        if builder := _BUILDERS.get((module, name)):
            return lambda *args: builder(*args)
        return type("Placeholder", (Placeholder,), {})
