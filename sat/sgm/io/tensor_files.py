"""Read and write safetensors and PyTorch files.

Reading never runs code from the file. Writing respects the umask, and fails with an `OSError`.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from sgm.errors import UserError
from sgm.io.files import PathLike, check_readable, is_utf8
from sgm.io.torch_files import PICKLE_START, ZIP_START, can_map, load_torch

Tensors = dict[str, Tensor]

TORCH_SUFFIXES = (".pt", ".pth")

_SAFETENSORS_MARK = b"\0\0\0\0{"  # the high half of its JSON header's 8-byte length, and that header's start
_TEXT_ENTRY = "__metadata__"  # in a state dict's `_metadata`, whose other entries are its modules'
_MAPPED_VALUES = 2**21  # read from one mapping of a file


class TensorIndex(NamedTuple):
    """The table of contents of a tensor file."""

    shapes: dict[str, tuple[int, ...]]
    integers: set[str]  # the names of the tensors that are not floats
    metadata: dict[str, str]  # a safetensors header's text, or that of `with_metadata`


class TensorFile:
    """A safetensors or PyTorch file, whatever its suffix. A single tensor in one is named "tensor"."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        check_readable(path)
        with self.path.open("rb") as file:
            start = file.read(9)
        self._is_safetensors = start[4:] == _SAFETENSORS_MARK
        if self._is_safetensors:
            check_safetensors_path(self.path)
        elif start.lstrip().startswith(b"<"):
            raise UserError(f"{path} is a web page, not the file that it links to. Download the file itself.")
        elif not start.startswith((ZIP_START, PICKLE_START)):
            raise UserError(f"{path} is not a safetensors or PyTorch file. Check the path, or copy it again.")

    @property
    def is_mapped(self) -> bool:
        """Whether a part of it can be read without reading the rest."""
        return self._is_safetensors or can_map(self.path)

    @cached_property
    def index(self) -> TensorIndex:
        """Its table of contents."""
        if self._is_safetensors:
            return read_safetensors_index(self.path)
        with _as_damage(self.path):
            content = load_torch(self.path)
        tensors = _tensors_among(content)
        return TensorIndex(
            shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
            integers={name for name, tensor in tensors.items() if not tensor.is_floating_point()},
            metadata=_text_of(content),
        )

    def tensors(self) -> Tensors:
        """Return all its tensors, on the CPU. They may be mapped, so copy any that must outlive the file."""
        with _as_damage(self.path):
            return load_file(self.path) if self._is_safetensors else _tensors_among(load_torch(self.path))

    def slices(self, name: str, dim: int, length: int) -> Iterator[Tensor]:
        """Yield a tensor in pieces of `length` along `dim`."""
        # Pages of a mapped file stay resident, so it is mapped anew after some megabytes. That parses the
        # header again, which is too slow to do for each slice.
        shape = self.index.shapes[name]
        total = shape[dim]
        pieces = max(1, _MAPPED_VALUES * total // (length * math.prod(shape)))
        step = length * pieces if self.is_mapped else total
        for start, stop in itertools.pairwise([*range(0, total, step), total]):
            block = self._read(name, (slice(None),) * dim + (slice(start, stop),))
            yield from (part.clone() for part in block.split(length, dim))

    def _read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        with _as_damage(self.path):
            if not self._is_safetensors:
                return self.tensors()[name][index].detach()
            with safe_open(self.path, "pt") as file:
                return file.get_slice(name)[index]


def read_tensors(path: PathLike) -> Tensors:
    """Return the named tensors of a file, as `TensorFile.tensors` does."""
    return TensorFile(path).tensors()


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return a file's `TensorIndex.metadata`. A file that cannot be mapped is not read again for it."""
    file = TensorFile(path)
    return file.index.metadata if file.is_mapped else {}


def read_safetensors_index(path: Path) -> TensorIndex:
    """Return the table of contents of a safetensors file. Raise `UserError` if it is not a whole one."""
    with _as_damage(path), safe_open(path, "numpy") as file:  # for PyTorch it would map the file twice
        parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        return TensorIndex(
            shapes={name: tuple(part.get_shape()) for name, part in parts.items()},
            integers={name for name, part in parts.items() if part.get_dtype().startswith(("I", "U"))},
            metadata=file.metadata() or {},
        )


def check_safetensors_path(path: Path) -> None:
    """Raise `UserError` if safetensors cannot open `path` because it is not UTF-8."""
    if not is_utf8(path):
        raise UserError(f"The path {path} is not UTF-8, and safetensors opens no other. Rename it.")


def with_metadata(tensors: Tensors, metadata: Mapping[str, str]) -> Tensors:
    """Return a state dict for `write_torch` that carries text where `load_state_dict` passes over it."""
    state = OrderedDict(tensors)
    state._metadata = {_TEXT_ENTRY: dict(metadata)}  # type: ignore[attr-defined]
    return state


def write_safetensors(tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write contiguous `tensors` to `path` as safetensors."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)  # safetensors leaves a file that only its owner can read


def write_torch(contents: Mapping[str, Any], path: Path) -> None:
    """Write `contents` to `path` with `torch.save`."""
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # After a failed write, closing the archive fails too and hides the original OSError.
            raise error.__context__ or error from None


def _tensors_among(content: dict[Any, Any]) -> Tensors:
    return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}


def _text_of(content: Any) -> dict[str, str]:
    with suppress(AttributeError, KeyError, TypeError, ValueError):  # it is another program's
        return dict(content._metadata[_TEXT_ENTRY])
    return {}


@contextmanager
def _as_damage(path: Path) -> Iterator[None]:
    """Report a reader's failure in plain words. PyTorch's own run to a paragraph."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{path} is cut short or damaged, as a half-downloaded file is. Download or copy it again."
        ) from error
