"""The names that CogVideoX's configs and code import from `sgm.util`."""

import ast
import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from sgm.config import get_obj_from_str, instantiate_from_config, load_partial_from_config
from sgm.io.files import PathLike, user_path
from sgm.layers import SafeConv3d
from sgm.parallel.groups import (
    get_context_parallel_group,
    get_context_parallel_group_rank,
    get_context_parallel_rank,
    get_context_parallel_world_size,
    initialize_context_parallel,
    is_context_parallel_initialized,
    set_context_parallel_group,
)

__all__ = [
    "SafeConv3d",
    "autocast",
    "count_params",
    "default",
    "disabled_train",
    "exists",
    "expand_dims_like",
    "get_context_parallel_group",
    "get_context_parallel_group_rank",
    "get_context_parallel_rank",
    "get_context_parallel_world_size",
    "get_obj_from_str",
    "get_string_from_tuple",
    "initialize_context_parallel",
    "instantiate_from_config",
    "is_context_parallel_initialized",
    "is_power_of_two",
    "isheatmap",
    "isimage",
    "ismap",
    "isneighbors",
    "load_partial_from_config",
    "log_txt_as_img",
    "make_path_absolute",
    "mean_flat",
    "partialclass",
    "set_context_parallel_group",
]

P = ParamSpec("P")
T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def exists(x: object) -> bool:
    """Whether `x` is not None."""
    return x is not None


def default(val: Any, d: Any) -> Any:
    """`val` unless it is None, and otherwise `d`. If `d` is a function (not a class or module), `d()`."""
    if val is not None:
        return val
    return d() if inspect.isroutine(d) or isinstance(d, functools.partial) else d


def partialclass(cls: type[T], *args: Any, **kwargs: Any) -> type[T]:
    """A subclass of `cls` whose constructor has these arguments bound."""
    return type(cls.__name__, (cls,), {"__init__": functools.partialmethod(cls.__init__, *args, **kwargs)})


def is_power_of_two(n: int) -> bool:
    """Whether `n` is 1, 2, 4, 8 and so on."""
    return n > 0 and n & (n - 1) == 0


def mean_flat(tensor: Tensor) -> Tensor:
    """The mean over all but the batch axis: `[B, ...]` to `[B]`."""
    return tensor.reshape(len(tensor), math.prod(tensor.shape[1:])).mean(1)


def expand_dims_like(x: Tensor, y: Tensor) -> Tensor:
    """`x` with trailing axes of size 1 added until it has as many as `y`, such as `[B]` to `[B, 1, 1]`."""
    if x.ndim > y.ndim:
        raise ValueError(f"x has {x.ndim} axes, which is more than y's {y.ndim}.")
    return x.reshape(*x.shape, *[1] * (y.ndim - x.ndim)) if x.ndim < y.ndim else x


def count_params(model: nn.Module, verbose: bool = False) -> int:
    """The number of values in the parameters of `model`, trained or not. `verbose` also prints it."""
    count = sum(parameter.numel() for parameter in model.parameters())
    if verbose:
        print(f"{type(model).__name__} has {count / 1e6:.2f} M parameters.")
    return count


def disabled_train(self: T, mode: bool = True) -> T:
    """Assign this to a module's `train` to keep the module in its present mode."""
    return self


def isimage(x: object) -> bool:
    """Whether `x` is a tensor `[B, C, H, W]` with 1 or 3 channels."""
    return isinstance(x, Tensor) and x.ndim == 4 and x.shape[1] in (1, 3)


def ismap(x: object) -> bool:
    """Whether `x` is a tensor `[B, C, H, W]` with more than 3 channels."""
    return isinstance(x, Tensor) and x.ndim == 4 and x.shape[1] > 3


def isheatmap(x: object) -> bool:
    """Whether `x` is a tensor `[H, W]`."""
    return isinstance(x, Tensor) and x.ndim == 2


def isneighbors(x: object) -> bool:
    """Whether `x` is a tensor `[B, N, C, H, W]` with 1 or 3 channels."""
    return isinstance(x, Tensor) and x.ndim == 5 and x.shape[2] in (1, 3)


def autocast(f: Callable[P, T], enabled: bool = True) -> Callable[P, T]:
    """Wrap `f` so that it runs under autocast: on the accelerator, or on the CPU if there is none."""

    @functools.wraps(f)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        with torch.autocast(accelerator.type if accelerator else "cpu", enabled=enabled):
            return f(*args, **kwargs)

    return wrapped


def make_path_absolute(path: PathLike) -> str:
    """A local path made absolute. A URL other than `file://` is unchanged."""
    text = str(path).removeprefix("file://")
    return text if _URL.match(text) else str(user_path(text).resolve())


def get_string_from_tuple(s: str) -> Any:
    """The first item of a string that spells a tuple, or else the string."""
    try:
        value = ast.literal_eval(s) if s.startswith("(") and s.endswith(")") else None
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return s
    return value[0] if isinstance(value, tuple) and value else s


def log_txt_as_img(wh: tuple[int, int], xc: Sequence[str | Sequence[str]], size: int = 10) -> Tensor:
    """Draw captions in black on white.

    Args:
        wh: The width and height of each image.
        xc: One caption for each image. If a caption is a list, its first item is drawn.
        size: The font size.

    Returns:
        The images, `[len(xc), 3, height, width]` in [-1, 1].
    """
    width, height = wh
    font = ImageFont.load_default(size)
    pixels = torch.empty(len(xc), 3, height, width)
    for index, caption in enumerate(xc):
        image = Image.new("L", (width, height), "white")
        text = caption if isinstance(caption, str) else caption[0]
        ImageDraw.Draw(image).multiline_text((0, 0), _wrap(text, width, font.getlength), "black", font)
        pixels[index] = torch.from_numpy(np.array(image))
    return pixels / 127.5 - 1


def _wrap(text: str, width: int, measure: Callable[[str], float]) -> str:
    lines = [""]
    for character in " ".join(text.split()):
        if lines[-1] and measure(lines[-1] + character) > width:
            lines.append("")
        lines[-1] += character
    return "\n".join(lines)
