"""The perceptual distance between images: LPIPS (Zhang et al., 2018), or the same measure on a ResNet.

The backbones are defined here, with torchvision's weight names, so that torchvision is not needed.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import nn

from sgm.errors import UserError
from sgm.io.files import PathLike, user_path
from sgm.io.tensor_files import read_tensors

# ImageNet's mean and deviation, for images in [-1, 1].
IMAGENET_SHIFT = (-0.030, -0.088, -0.188)
IMAGENET_SCALE = (0.458, 0.448, 0.450)

_HUB_FILE = "model.safetensors"

# LPIPS's channel weights. torchmetrics ships the authors' own file.
_HEADS_FILE = "vgg.pth"
_HEADS_IN_TORCHMETRICS = "functional/image/lpips_models"

_SMALLEST_SIDE = 16  # VGG halves the image four times


class VGG16(nn.Module):
    """VGG-16's features: images `[N, 3, H, W]` to the last activation of each of its five stages."""

    widths = (64, 128, 256, 512, 512)

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        self.stage_ends: list[int] = []
        channels = 3
        for width, depth in zip(self.widths, (2, 2, 3, 3, 3), strict=True):
            if self.stage_ends:
                self.features.append(nn.MaxPool2d(2))
            for _ in range(depth):
                self.features.append(nn.Conv2d(channels, width, 3, padding=1)).append(nn.ReLU(inplace=True))
                channels = width
            self.stage_ends.append(len(self.features))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs = []
        for count, layer in enumerate(self.features, start=1):
            x = layer(x)
            if count in self.stage_ends:
                outputs.append(x)
        return outputs


class ResNet18(nn.Module):
    """ResNet-18's features: images `[N, 3, H, W]` to the activations of its stem and its four stages."""

    widths = (64, 64, 128, 256, 512)

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(_Block(64, 64), _Block(64, 64))
        self.layer2 = nn.Sequential(_Block(64, 128), _Block(128, 128))
        self.layer3 = nn.Sequential(_Block(128, 256), _Block(256, 256))
        self.layer4 = nn.Sequential(_Block(256, 512), _Block(512, 512))

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs = [F.relu(self.bn1(self.conv1(x)))]
        x = F.max_pool2d(outputs[0], 3, stride=2, padding=1)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
            outputs.append(x)
        return outputs


class _Block(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = width // channels  # a block that doubles the width halves the size
        self.conv1 = nn.Conv2d(channels, width, 3, stride=stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(channels, width, 1, stride=stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(self.downsample(x) + residual)


# backbone: (network, Hugging Face id, torchvision's name for the file)
_BACKBONES: dict[str, tuple[type[VGG16 | ResNet18], str, str]] = {
    "vgg": (VGG16, "timm/vgg16.tv_in1k", "vgg16-397923af.pth"),
    "resnet18": (ResNet18, "timm/resnet18.a1_in1k", "resnet18-f37072fd.pth"),
}


def load_backbone(backbone: str, weights: PathLike | None) -> tuple[VGG16 | ResNet18, Path | None]:
    """Return a network with its weights, and their folder if they are local. See `PerceptualDistance`."""
    if backbone not in _BACKBONES:
        raise UserError(f"Unknown perceptual backbone {backbone!r}. Choose {' or '.join(_BACKBONES)}.")
    network_class, hub_id, torchvision_file = _BACKBONES[backbone]
    folder = user_path(weights) if weights is not None else None
    if folder is not None and not folder.is_dir():
        folder = None
        hub_id = str(weights)

    with torch.device("meta"):
        network = network_class()
    file = _find(folder, _HUB_FILE, torchvision_file) if folder else _download(hub_id, _HUB_FILE)
    shapes = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    network.load_state_dict(_read(file, shapes), assign=True)
    return network, folder


class PerceptualDistance(nn.Module):
    """The distance between the deep features of two images. Its weights are frozen.

    Args:
        backbone: "vgg" is LPIPS. "resnet18" is not calibrated: it weighs all channels and stages alike.
        weights: A Hugging Face id, or a folder with `model.safetensors`. By default the published backbone
            is downloaded. A `vgg.pth` in the folder replaces LPIPS's published channel weights.

    Example:
        >>> distance = PerceptualDistance("resnet18")
        >>> distance(torch.zeros(2, 3, 64, 64), torch.ones(2, 3, 64, 64)).shape
        torch.Size([2])
    """

    shift: torch.Tensor
    scale: torch.Tensor
    channel_weights: torch.Tensor

    def __init__(self, backbone: str = "vgg", weights: PathLike | None = None) -> None:
        super().__init__()
        self.network, folder = load_backbone(backbone, weights)
        self.name = "LPIPS" if backbone == "vgg" else "Perceptual (ResNet-18)"
        network = type(self.network)
        if network is VGG16:
            file = folder / _HEADS_FILE if folder and (folder / _HEADS_FILE).exists() else _published_heads()
            shapes = {f"lin{i}.model.1.weight": (1, width, 1, 1) for i, width in enumerate(network.widths)}
            channel_weights = torch.cat([head.flatten() for head in _read(file, shapes).values()])
        else:
            channel_weights = torch.full((sum(network.widths),), 1 / len(network.widths))
        self.register_buffer("channel_weights", channel_weights.view(-1, 1, 1))
        self.register_buffer("shift", torch.tensor(IMAGENET_SHIFT).view(3, 1, 1))
        self.register_buffer("scale", torch.tensor(IMAGENET_SCALE).view(3, 1, 1))
        self.float().requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that the batch norms never update their statistics."""
        return super().train(False)

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """The `[N]` distances between two batches of images, each `[N, 3, H, W]` in [-1, 1]."""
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
            f"{_HUB_FILE}."
        ) from error


def _published_heads() -> Path:
    package = find_spec("torchmetrics")  # importing it would take seconds
    if package is None or package.origin is None:
        raise UserError("LPIPS's channel weights come with torchmetrics. Run `pip install torchmetrics`.")
    return Path(package.origin).parent / _HEADS_IN_TORCHMETRICS / _HEADS_FILE


def _read(path: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    """The tensors named in `shapes`, in that order. Published files also hold a classifier."""
    tensors = read_tensors(path)
    # Older files lack the batch norms' counters, which nothing reads in eval mode.
    tensors = {name: torch.tensor(0) for name in shapes if name.endswith("num_batches_tracked")} | tensors
    for name, shape in shapes.items():
        if name not in tensors or tensors[name].shape != shape:
            raise UserError(
                f"{path} has no {name} of shape {tuple(shape)}. Give the weights of the chosen backbone."
            )
    return {name: tensors[name].clone() for name in shapes}
