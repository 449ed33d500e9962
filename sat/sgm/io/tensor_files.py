"""Read and write safetensors and PyTorch files.

Reading never runs code from the file. Writing respects the umask, and fails with an `OSError`.
"""

import errno
import os
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.io import inert_pickle
from sgm.io.files import PathLike, check_input

Tensors = dict[str, torch.Tensor]

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_SAFETENSORS_MARK = b"\0\0\0\0{"  # the high half of its JSON header's 8-byte length, and that header's start
_TEXT_ENTRY = "__metadata__"  # in a state dict's `_metadata`, whose other entries are its modules'
# The keys under which CogVideoX's files and SAT's checkpoints keep their weights.
_WRAPPERS = ("state_dict", "module")


class _PickledObjectsError(UserError):
    """PyTorch's own safe reader refuses the file."""


def read_tensors(path: PathLike) -> Tensors:
    """Return the named tensors of a safetensors or PyTorch file, whatever its suffix.

    A file that holds a single tensor gives it the name "tensor". The tensors may be memory-mapped, so
    copy any that must outlive the file.
    """
    path = Path(path)
    check_input(path)
    start = _start_of(path)
    if start[4:] == _SAFETENSORS_MARK:
        return read_safetensors(path)
    if start.startswith((_ZIP_START, _PICKLE_START)):
        return _read_torch_tensors(path)
    if start.lstrip().startswith(b"<"):
        raise UserError(f"{path} is a web page, not the file that it links to. Download the file itself.")
    raise UserError(f"{path} is not a safetensors or PyTorch file. Check the path, or download it again.")


def read_metadata(path: Path) -> dict[str, str]:
    """Return the text of a file that `read_tensors` has read: its header's, or that of `with_metadata`."""
    if _start_of(path)[4:] == _SAFETENSORS_MARK:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    with suppress(UserError, AttributeError, KeyError, TypeError, ValueError):  # it is another program's
        return dict(read_torch(path)._metadata[_TEXT_ENTRY]) if can_map(path) else {}
    return {}


def with_metadata(tensors: Tensors, metadata: Mapping[str, str]) -> Tensors:
    """Return a state dict for `write_torch` that carries text where `load_state_dict` passes over it."""
    state = OrderedDict(tensors)
    state._metadata = {_TEXT_ENTRY: dict(metadata)}  # type: ignore[attr-defined]
    return state


def check_safetensors_path(path: Path) -> None:
    """Raise `UserError` if safetensors cannot open `path` because it is not UTF-8."""
    if not _is_utf8(path):
        raise UserError(f"The path {path} is not UTF-8, and safetensors opens no other. Rename it.")


def can_map(path: Path) -> bool:
    """Return whether `read_torch` memory-maps this file, rather than reading all of it."""
    return _is_utf8(path) and zipfile.is_zipfile(path)


def read_safetensors(path: Path) -> Tensors:
    """Return the tensors of a safetensors file, on the CPU."""
    check_safetensors_path(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise _damaged(path) from error


def read_torch(path: Path) -> Any:
    """Return what `torch.save` wrote, on the CPU. Tensors may be memory-mapped: copy those you keep."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map(path))
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise _damaged(path) from error
        raise _PickledObjectsError(
            f"{path} holds pickled objects, and loading those could run code. "
            "If you trust the file, load it yourself and save its tensors alone."
        ) from error
    except Exception as error:  # PyTorch raises many types, depending on where the file was cut
        raise _damaged(path) from error


def write_safetensors(tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None) -> None:
    """Write contiguous `tensors` to `path` as safetensors."""
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, str(error)) from error
    path.chmod(mode)  # safetensors leaves a file that only its owner can read


def write_torch(contents: Mapping[str, Any], path: Path) -> None:
    """Write `contents` to `path` with `torch.save`."""
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # After a failed write, closing the archive fails too and hides the original OSError.
            raise error.__context__ or error from None


def _read_torch_tensors(path: Path) -> Tensors:
    try:
        content = read_torch(path)
    except _PickledObjectsError:
        if (content := _weights_beside_objects(path)) is None:
            raise
    if isinstance(content, torch.Tensor):
        return {"tensor": content}
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named tensors. Check the path.")
    content = _wrapped_weights(content) or content
    return {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def _wrapped_weights(content: Any) -> dict[Any, Any] | None:
    entries = (content.get(key) for key in _WRAPPERS) if isinstance(content, dict) else ()
    return next((entry for entry in entries if isinstance(entry, dict)), None)


def _weights_beside_objects(path: Path) -> dict[str, Any] | None:
    """The state dict of a training checkpoint, such as Lightning's, if it holds no object itself."""
    if not _start_of(path).startswith(_ZIP_START):  # the older format has steps beyond its pickle
        return None
    try:
        content = torch.load(
            path, map_location="cpu", pickle_module=inert_pickle, weights_only=False, mmap=can_map(path)
        )
    except Exception:  # a pickle that cannot do without its objects may raise anything
        return None
    weights = _wrapped_weights(content) or {}
    # Tools that merge checkpoints leave an empty `state_dict` within it.
    is_plain = all(isinstance(value, torch.Tensor) or value == {} for value in weights.values())
    return {"state_dict": weights} if weights and is_plain else None


def _is_utf8(path: Path) -> bool:
    return os.fsencode(path).decode(errors="replace") == str(path)


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is cut short or damaged, as a half-downloaded file is. Download it again.")
