"""The autoencoder's loss and its parts, each a config target.

The model returns whole tensors on every rank, so the losses are ordinary PyTorch. Only their networks are
shared among the ranks.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sgm.config import instantiate_from_config
from sgm.parallel import shard, unshard
from sgm.training.perceptual import PerceptualDistance
from sgm.training.precision import Precision
from sgm.training.protocol import Autoencoder
from sgm.training.settings import require

Terms = dict[str, torch.Tensor]  # scalars to log


@dataclass(frozen=True)
class LossContext:
    model: Autoencoder
    precision: Precision
    step: int  # how many are done


class AutoencoderLoss(nn.Module):
    """Pixel error + perceptual distance + `kl_weight` x KL + the adversarial term.

    The KL of a clip is divided by its number of pixel values, as the pixel error is, so `kl_weight` means
    what it does in latent diffusion's recipes at any clip size.
    """

    def __init__(
        self,
        pixel_config: dict[str, Any] | None = None,
        kl_weight: float = 1e-6,
        perceptual_config: dict[str, Any] | None = None,
        adversarial_config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        require(kl_weight >= 0, "kl_weight", kl_weight, "at least 0")
        self.kl_weight = kl_weight
        self.pixel = instantiate_from_config(pixel_config) if pixel_config else nn.L1Loss()
        self.perceptual = instantiate_from_config(perceptual_config) if perceptual_config else None
        self.adversarial = instantiate_from_config(adversarial_config) if adversarial_config else None

    def adversary_at(self, step: int) -> Any:
        """The adversarial loss, if there is one and it has started after `step` steps."""
        return self.adversarial if self.adversarial and step >= self.adversarial.start_step else None

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, reg_log: Terms, context: LossContext
    ) -> tuple[torch.Tensor, Terms]:
        fidelity = self.pixel(reconstruction, clips)
        terms = {"pixel": fidelity, "kl": reg_log["kl_loss"] / clips[0].numel()}
        if self.perceptual is not None:
            terms["perceptual"] = self.perceptual(clips, reconstruction, context)
            fidelity = fidelity + self.perceptual.weight * terms["perceptual"]
        loss = fidelity + self.kl_weight * terms["kl"]
        if adversary := self.adversary_at(context.step):
            terms["generator"], terms["generator_weight"] = adversary(reconstruction, fidelity, context)
            loss = loss + terms["generator_weight"] * terms["generator"]
        return loss, terms


class PerceptualLoss(nn.Module):
    """The mean perceptual distance of all frames. The ranks that share the clips take some frames each.

    A rank with more than `frames_at_once` keeps no features, and computes them again for the backward pass.
    """

    def __init__(
        self, weight: float = 1.0, backbone: str = "vgg", weights: str | None = None, frames_at_once: int = 16
    ) -> None:
        super().__init__()
        require(weight >= 0, "The perceptual loss's weight", weight, "at least 0")
        require(frames_at_once >= 1, "frames_at_once", frames_at_once, "at least 1")
        self.weight = weight
        self.frames_at_once = frames_at_once
        self.distance = PerceptualDistance(backbone, weights)

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, context: LossContext
    ) -> torch.Tensor:
        grid = context.model.grid
        real, fake = (
            shard(video.transpose(1, 2).flatten(0, 1), 0, grid).split(
                self.frames_at_once
            )  # [frames, 3, H, W]
            for video in (clips, reconstruction)
        )
        with context.precision.autocast():
            if len(real) == 1:
                distances = self.distance(real[0], fake[0])
            else:
                pairs = zip(real, fake, strict=True)
                distances = torch.cat(
                    [checkpoint(self.distance, *pair, use_reentrant=False) for pair in pairs]
                )
        return unshard(distances, 0, grid).mean()
