"""The ImageNet networks whose features the perceptual distance compares, under torchvision's weight names."""

import torch
import torch.nn.functional as F
from torch import nn


class VGG16(nn.Module):
    """The last activation of each of the five stages."""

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
    """The activations of the stem and of the four stages."""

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
