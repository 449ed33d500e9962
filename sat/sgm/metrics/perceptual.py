"""The perceptual distance between images: LPIPS (Zhang et al., 2018), or its like on a ResNet."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from huggingface_hub import hf_hub_download
from torch import nn

from sgm.errors import UserError
from sgm.io.files import PathLike, check_input, user_path
from sgm.io.tensor_files import read_safetensors, read_torch
from sgm.metrics.backbones import VGG16, ResNet18

# backbone: (network, Hugging Face id, torchvision's name for the file)
_BACKBONES: dict[str, tuple[type[VGG16 | ResNet18], str, str]] = {
    "vgg": (VGG16, "timm/vgg16.tv_in1k", "vgg16-397923af.pth"),
    "resnet18": (ResNet18, "timm/resnet18.a1_in1k", "resnet18-f37072fd.pth"),
}
_HUB_FILE = "model.safetensors"

# LPIPS's authors publish their channel weights on GitHub only. This copy is IQA-PyTorch's; the checksum is
# that of the authors' own file, weights/v0.1/vgg.pth.
_HEADS_ON_HUB = ("chaofengc/IQA-PyTorch-Weights", "LPIPS_v0.1_vgg-a78928a0.pth")
_HEADS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
_HEADS_FILE = "vgg.pth"

_SMALLEST_SIDE = 16  # VGG halves the image four times


class PerceptualDistance(nn.Module):
    """`distance(a, b)`: `[N]` distances between images `[N, 3, H, W]` in [-1, 1].

    `vgg` is LPIPS. `resnet18` has no calibrated channel weights, so it weighs its channels and stages alike.
    `weights` is a Hugging Face id, or a folder with `model.safetensors` and, for `vgg`, LPIPS's `vgg.pth`.
    """

    shift: torch.Tensor
    scale: torch.Tensor
    channel_weights: torch.Tensor

    def __init__(self, backbone: str = "vgg", weights: PathLike | None = None) -> None:
        super().__init__()
        if backbone not in _BACKBONES:
            raise UserError(f"Unknown perceptual backbone {backbone!r}. Choose {' or '.join(_BACKBONES)}.")
        network, hub_id, torchvision_file = _BACKBONES[backbone]
        folder = user_path(weights) if weights is not None else None
        if folder is not None and not folder.is_dir():
            folder, hub_id = None, str(weights)

        with torch.device("meta"):
            self.network = network()
        file = _find(folder, _HUB_FILE, torchvision_file) if folder else _download(hub_id, _HUB_FILE)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.network.state_dict().items()}
        self.network.load_state_dict(_read(file, shapes), assign=True)

        if network is VGG16:
            file = _find(folder, _HEADS_FILE, _HEADS_ON_HUB[1]) if folder else _download_heads()
            shapes = {f"lin{i}.model.1.weight": (1, width, 1, 1) for i, width in enumerate(network.widths)}
            channel_weights = torch.cat([head.flatten() for head in _read(file, shapes).values()])
        else:
            channel_weights = torch.full((sum(network.widths),), 1 / len(network.widths))
        self.register_buffer("channel_weights", channel_weights.view(-1, 1, 1))
        # ImageNet's mean and deviation, for images in [-1, 1].
        self.register_buffer("shift", torch.tensor([-0.030, -0.088, -0.188]).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor([0.458, 0.448, 0.450]).view(3, 1, 1))
        self.float().requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """A measure stays as it is: its batch norms must not learn from what they measure."""
        return super().train(False)

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if min(a.shape[-2:]) < _SMALLEST_SIDE:
            raise UserError(
                f"The perceptual distance needs frames of at least {_SMALLEST_SIDE}x{_SMALLEST_SIDE}, not "
                f"{a.shape[-2]}x{a.shape[-1]}. Use larger frames, or leave it out."
            )
        weights = self.channel_weights.split(self.network.widths)
        stages = zip(weights, self._unit_features(a), self._unit_features(b), strict=True)
        return torch.stack([(w * (x - y).square()).sum(1).mean((1, 2)) for w, x, y in stages]).sum(0)

    def _unit_features(self, images: torch.Tensor) -> list[torch.Tensor]:
        images = (images.to(self.shift) - self.shift) / self.scale
        features = (x.to(self.shift.dtype) for x in self.network(images))  # back from autocast's type
        return [x / (torch.linalg.vector_norm(x, dim=1, keepdim=True) + 1e-10) for x in features]


def _find(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise UserError(f"The perceptual weights folder {folder} lacks {' or '.join(names)}. Put one there.")


def _download(hub_id: str, name: str) -> Path:
    try:
        return Path(hf_hub_download(hub_id, name))
    except Exception as error:  # the hub, the network and the cache each raise types of their own
        raise UserError(
            f"The perceptual weights {hub_id} are not a folder, and {name} could not be downloaded from "
            f"Hugging Face ({type(error).__name__}). Check the name and the network, or give a folder with "
            f"{_HUB_FILE} and, for LPIPS, {_HEADS_FILE}."
        ) from error


def _download_heads() -> Path:
    path = _download(*_HEADS_ON_HUB)
    if hashlib.sha256(path.read_bytes()).hexdigest() != _HEADS_SHA256:
        raise UserError(f"{path} is not LPIPS's published {_HEADS_FILE}. Give a folder with the weights.")
    return path


def _read(path: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """The tensors named in `shapes`, in that order. Published files also hold a classifier."""
    check_input(path)
    tensors = read_torch(path) if path.suffix == ".pth" else read_safetensors(path)
    # Older files lack the batch norms' counters, which nothing reads in eval mode.
    tensors = {name: torch.tensor(0) for name in shapes if name.endswith("num_batches_tracked")} | tensors
    for name, shape in shapes.items():
        if name not in tensors or tensors[name].shape != shape:
            raise UserError(
                f"{path} has no {name} of shape {tuple(shape)}. Give the weights of the chosen backbone."
            )
    return {name: tensors[name].clone() for name in shapes}
