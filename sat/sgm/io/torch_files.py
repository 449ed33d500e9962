"""The named tensors in a file from `torch.save`, read without running code from it."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgm.errors import UserError
from sgm.io import inert_pickle
from sgm.io.files import is_utf8

ZIP_START = b"PK\x03\x04"
PICKLE_START = b"\x80"  # of the older format

# The keys under which CogVideoX's files and SAT's checkpoints keep their weights.
_WRAPPERS = ("state_dict", "module")


def load_torch(path: Path) -> dict[Any, Any]:
    """Return the file's dict, or the state dict within it, on the CPU.

    A list's items are named by their indices, and a single tensor "tensor". For a damaged file PyTorch
    raises many types, depending on where it was cut.
    """
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map(path))
    except pickle.UnpicklingError as error:
        if weights := _load_inertly(path):
            return weights
        raise UserError(
            f"{path} holds pickled objects, or has a pickle protocol that PyTorch's safe reader refuses, and "
            "loading it could run code. If you trust the file, load it yourself and save its tensors alone."
        ) from error
    if (named := _named(content)) is None:
        raise UserError(f"{path} holds a {type(content).__name__}, not named tensors. Check the path.")
    return named


def can_map(path: Path) -> bool:
    """Return whether `load_torch` memory-maps this file, rather than reading all of it."""
    return is_utf8(path) and zipfile.is_zipfile(path)


def _load_inertly(path: Path) -> dict[Any, Any] | None:
    """The tensors of a file that PyTorch's safe reader refuses, if no object is among them.

    Such are training checkpoints, as from Lightning, and files of pickle protocol 4 or 5.
    """
    with path.open("rb") as file:
        if file.read(len(ZIP_START)) != ZIP_START:  # the older format has steps beyond its pickle
            return None
    try:
        content = torch.load(
            path, map_location="cpu", pickle_module=inert_pickle, weights_only=False, mmap=can_map(path)
        )
    except Exception:  # a pickle that cannot do without its objects may raise anything
        return None
    weights = _named(content) or {}
    # Tools that merge checkpoints leave an empty `state_dict` within it.
    is_plain = all(isinstance(value, Tensor) or value == {} for value in weights.values())
    return weights if is_plain else None


def _named(content: Any) -> dict[Any, Any] | None:
    if isinstance(content, Tensor):
        return {"tensor": content}
    if isinstance(content, list | tuple):
        return dict(enumerate(content))
    if not isinstance(content, dict):
        return None
    wrapped = (content.get(key) for key in _WRAPPERS)
    return next((entry for entry in wrapped if isinstance(entry, dict) and entry), content)
