"""The autoencoder's loss and its parts, each a config target.

The model returns whole tensors on every rank, so the losses are ordinary PyTorch. Only their networks are
shared among the ranks.
"""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sgm.config import instantiate_from_config
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel import shard, unshard
from sgm.training.precision import Precision
from sgm.training.protocol import Autoencoder
from sgm.training.settings import require

logger = logging.getLogger(__name__)

Terms = dict[str, torch.Tensor]  # scalars to log


@dataclass(frozen=True)
class LossContext:
    model: Autoencoder
    precision: Precision
    step: int  # how many are done


class AutoencoderLoss(nn.Module):
    """Pixel error + perceptual distance + `kl_weight` x KL + the adversarial term.

    The KL of a clip is divided by its number of pixel values, as the pixel error is, so `kl_weight` means
    what it does in latent diffusion's recipes at any clip size. `regularization_weights` adds other terms
    of the regulariser, such as a quantiser's commitment loss, by name.
    """

    def __init__(
        self,
        pixel_config: dict[str, Any] | None = None,
        kl_weight: float = 1e-6,
        perceptual_config: dict[str, Any] | None = None,
        adversarial_config: dict[str, Any] | None = None,
        regularization_weights: dict[str, float] | None = None,
    ) -> None:
        super().__init__()
        require(kl_weight >= 0, "kl_weight", kl_weight, "at least 0")
        self.kl_weight = kl_weight
        self.regularization_weights = regularization_weights or {}
        self._named_terms = {"kl_loss", *self.regularization_weights}  # weighted, or warned of
        self.pixel = instantiate_from_config(pixel_config) if pixel_config else nn.L1Loss()
        self.perceptual = instantiate_from_config(perceptual_config) if perceptual_config else None
        self.adversarial = instantiate_from_config(adversarial_config) if adversarial_config else None

    def adversary_at(self, step: int) -> Any:
        """The adversarial loss, if there is one and it has started after `step` steps."""
        return self.adversarial if self.adversarial and step >= self.adversarial.start_step else None

    def own_state(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers that training may change, without the adversarial loss's."""
        fixed = {id(p) for p in self.parameters() if not p.requires_grad}
        for module in self.modules():
            if isinstance(module, PerceptualDistance):
                fixed |= {*map(id, module.buffers())}
        state = self.state_dict()  # without the buffers that are not persistent
        return {
            name: tensor
            for name, tensor in (*self.named_parameters(), *self.named_buffers())
            if name in state and id(tensor) not in fixed and not name.startswith("adversarial.")
        }

    def replicated_parameters(self) -> list[nn.Parameter]:
        """The trained parameters outside the networks whose work the ranks share."""
        shared = {*self.adversarial.discriminator.parameters()} if self.adversarial else set()
        for module in self.modules():
            if isinstance(module, PerceptualLoss):
                shared |= {*module.distance.parameters()}
        return [p for p in self.parameters() if p.requires_grad and p not in shared]

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, reg_log: Terms, context: LossContext
    ) -> tuple[torch.Tensor, Terms]:
        fidelity = self.pixel(reconstruction, clips)
        terms = {"pixel": fidelity}
        if self.perceptual is not None:
            terms["perceptual"] = self.perceptual(clips, reconstruction, context)
            fidelity = fidelity + self.perceptual.weight * terms["perceptual"]
        loss = fidelity
        for name, (weight, term) in self._regularization(reg_log, clips[0].numel()).items():
            terms[name] = term
            loss = loss + weight * term
        if adversary := self.adversary_at(context.step):
            terms["generator"], terms["generator_weight"] = adversary(reconstruction, fidelity, context)
            loss = loss + terms["generator_weight"] * terms["generator"]
        return loss, terms

    def _regularization(self, reg_log: Terms, pixels: int) -> dict[str, tuple[float, torch.Tensor]]:
        """The regulariser's terms with their weights, under the names that they are logged by."""
        weighted = {"kl": (self.kl_weight, reg_log["kl_loss"] / pixels)} if "kl_loss" in reg_log else {}
        for name, weight in self.regularization_weights.items():
            require(name in reg_log, "A key of regularization_weights", name, f"one of {list(reg_log)}")
            weighted[f"regularizer/{name}"] = weight, reg_log[name].mean()
        for name in sorted(reg_log.keys() - self._named_terms):
            self._named_terms.add(name)
            if getattr(reg_log[name], "requires_grad", False) and reg_log[name].ndim == 0:
                logger.warning(
                    "The loss leaves out the regulariser's term %s. Give it a weight, or 0, in "
                    "model.loss_config.params.regularization_weights.",
                    name,
                )
        return weighted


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
