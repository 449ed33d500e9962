"""Writing tensors as any other file is written: the umask holds, and a failure is an OSError."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file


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
