"""Fréchet distances between videos and their reconstructions, and the features that they compare."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.io.files import PathLike, as_user_error, check_readable, user_path
from sgm.metrics.perceptual import IMAGENET_SCALE, IMAGENET_SHIFT, load_backbone

_SIDE = 224  # of the frames that both networks were trained on


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """The squared Fréchet distance between Gaussians fitted to features `[N, D]` and `[M, D]`.

    That is `|mean_a - mean_b|² + tr(A + B - 2 (A B)^½)` for the sample covariances `A` and `B`, as in FID and
    FVD. It is exact also with fewer samples than dimensions, where `A B` is singular.
    """
    if min(len(a), len(b)) < 2:
        raise UserError(
            f"A Fréchet distance needs at least 2 samples of each set, not {len(a)} and {len(b)}."
        )
    a, b = a.double(), b.double()
    # With A = Pᵀ P and B = Qᵀ Q, the trace of (A B)^½ is the sum of the singular values of P Qᵀ.
    p, q = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (a, b))
    spread = p.square().sum() + q.square().sum() - 2 * torch.linalg.svdvals(p @ q.T).sum()
    return max(0.0, ((a.mean(0) - b.mean(0)).square().sum() + spread).item())


class FeatureExtractor(Protocol):
    """Turns a clip, which arrives in chunks, into feature vectors. `name` heads the distance's column."""

    name: str

    def prepare(self, frames: Tensor, first: int) -> Tensor:
        """Reduce the frames `[3, t, H, W]` in [-1, 1], from index `first` on, to what `finish` needs."""

    def finish(self, prepared: Sequence[Tensor]) -> Tensor:
        """Return the clip's features, `[N, D]`. `N` may be 0."""


class FrameFeatures(nn.Module):
    """A ResNet-18's 512 pooled features for each frame, for a distance in the manner of rFID.

    Its values are not comparable with FID's, which come from Inception-v3.

    Args:
        weights: A Hugging Face id, or a folder with `model.safetensors`. By default, timm's are downloaded.
    """

    name = "rFD-ResNet18"

    def __init__(self, weights: PathLike | None = None) -> None:
        super().__init__()
        self.network, _ = load_backbone("resnet18", weights)
        self.float().requires_grad_(False).eval()

    def prepare(self, frames: Tensor, first: int) -> Tensor:
        images = F.interpolate(frames.transpose(0, 1), _SIDE, mode="bilinear", antialias=True)
        shift, scale = (
            images.new_tensor(values).view(3, 1, 1) for values in (IMAGENET_SHIFT, IMAGENET_SCALE)
        )
        return self.network((images - shift) / scale)[-1].mean((2, 3))

    def finish(self, prepared: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(prepared))


class I3DFeatures(nn.Module):
    """The 400 logits of the Kinetics I3D for each clip, for rFVD.

    Frames are resized to 224x224 as StyleGAN-V does it. A clip of fewer than 10 frames has no features, and
    frames after the 128th are left out.

    Args:
        path: StyleGAN-V's `i3d_torchscript.pt`. A TorchScript file holds code, so name only one you trust.
    """

    name = "rFVD"
    min_frames = 10
    max_frames = 128

    def __init__(self, path: PathLike) -> None:
        super().__init__()
        self._path = user_path(path)
        check_readable(self._path)
        with self._errors(), self._path.open("rb") as file:
            self.network = torch.jit.load(file, map_location="cpu").eval()

    def prepare(self, frames: Tensor, first: int) -> Tensor:
        images = frames[:, : max(0, self.max_frames - first)].transpose(0, 1)
        return F.interpolate(images, _SIDE, mode="bilinear").transpose(0, 1)

    def finish(self, prepared: Sequence[Tensor]) -> Tensor:
        clip = torch.cat(list(prepared), dim=1)
        if clip.shape[1] < self.min_frames:
            return clip.new_empty(0)
        with self._errors():
            return self.network(clip[None].contiguous(), rescale=False, resize=False, return_features=True)

    def _errors(self) -> AbstractContextManager[None]:
        return as_user_error(f"{self._path} does not work as I3D", "Name StyleGAN-V's i3d_torchscript.pt.")
