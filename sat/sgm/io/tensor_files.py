"""Tensor files, read without running anything in them.

They are written as any other file is: the umask holds, and a failure is an OSError.
"""

import errno
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from sgm.errors import UserError


def check_safetensors_path(path: Path) -> None:
    if not _is_utf8(path):
        raise UserError(f"The path {path} is not UTF-8, and safetensors opens no other. Rename it.")


def can_map(path: Path) -> bool:
    """Whether `read_torch` maps this file. Otherwise it reads all of it."""
    return _is_utf8(path) and zipfile.is_zipfile(path)


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    check_safetensors_path(path)
    try:
        return load_file(path)
    except SafetensorError as error:
        raise _damaged(path) from error


def read_torch(path: Path) -> Any:
    """What `torch.save` wrote. The tensors may be mapped from the file: copy those you keep."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map(path))
    except pickle.UnpicklingError as error:
        if "GLOBAL" not in str(error):
            raise _damaged(path) from error
        raise UserError(
            f"{path} holds pickled objects, and loading those could run code. "
            "If you trust the file, load it yourself and save its tensors alone."
        ) from error
    except Exception as error:  # a cut can fall anywhere, and PyTorch raises whatever it trips over
        raise _damaged(path) from error


def write_safetensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.ENOSPC if "No space" in str(error) else errno.EIO, str(error)) from error
    path.chmod(mode)  # safetensors leaves a file that only its owner can read


def write_torch(contents: Mapping[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:
            # PyTorch trips over a failed write as it closes the archive, which hides the cause.
            raise error.__context__ or error from None


def _is_utf8(path: Path) -> bool:
    return os.fsencode(path).decode(errors="replace") == str(path)


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is cut short or damaged, as a half-downloaded file is. Download it again.")
