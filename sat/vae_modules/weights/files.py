"""Read files that came from elsewhere, without running anything in them."""

import json
from pathlib import Path
from typing import Any

import torch

from sgm.errors import UserError
from sgm.io.files import PathLike, check_input
from sgm.io.tensor_files import read_safetensors, read_torch

Tensors = dict[str, torch.Tensor]

MAX_JSON_BYTES = 16 * 2**20

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
# Where CogVideoX's files and SAT's checkpoints keep their weights.
_WRAPPERS = ("state_dict", "module")


def read_tensors(path: PathLike) -> Tensors:
    """The named tensors of a safetensors or PyTorch file. A file of one bare tensor names it "tensor".

    The tensors may be mapped from the file, and are then read only when used: copy those you keep.
    """
    path = Path(path)
    check_input(path)
    with path.open("rb") as file:
        start = file.read(9)
    # A safetensors file opens with the 8-byte length of its JSON header.
    if start[4:] == b"\0\0\0\0{":
        return read_safetensors(path)
    if start.startswith((_ZIP_START, _PICKLE_START)):
        return _read_pytorch(path)
    if start.lstrip().startswith(b"<"):
        raise UserError(f"{path} is a web page, not the file that it links to. Download the file itself.")
    raise UserError(f"{path} is not a safetensors or PyTorch file. Check the path, or download it again.")


def read_json(path: Path) -> dict[str, Any]:
    check_input(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a config. Check the path.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Mend it or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Mend it or download it again.")
    return content


def _read_pytorch(path: Path) -> Tensors:
    content = read_torch(path)
    if isinstance(content, torch.Tensor):
        return {"tensor": content}
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named tensors. Check the path.")
    content = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    return {str(name): value for name, value in content.items() if isinstance(value, torch.Tensor)}
