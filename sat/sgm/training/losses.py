"""The autoencoder's loss and its parts, each a config target.

The model returns whole tensors on every rank, so a loss is ordinary PyTorch code. Only the perceptual network
and the discriminator divide their work among the ranks.
"""

import inspect
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sgm.config import instantiate_from_config
from sgm.config.checks import check_setting
from sgm.config.schema import convert
from sgm.data.video.alpha import on_black_and_white
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel import shard, unshard
from sgm.training.precision import MixedPrecision

logger = logging.getLogger(__name__)

Terms = dict[str, torch.Tensor]
"""Scalars, by the names that they are logged under."""

# What a run logs beside the terms. A term of the same name would replace it.
_TAKEN_NAMES = {
    "loss",
    "pixel",
    "kl",
    "magnitude",
    "student_encoder",
    "codes_in_use",
    "frames_per_second",
    "learning_rate",
    "loss_scale",
    "generator",
    "generator_weight",
    "hinge",
    "lecam",
    "logits_real",
    "logits_fake",
    "model_gradient_norm",
    "student_encoder_gradient_norm",
    "discriminator_gradient_norm",
}


@dataclass(frozen=True)
class LossContext:
    """What a loss gets besides the two videos.

    Attributes:
        model: The autoencoder.
        precision: Run a network under `precision.autocast()`.
        step: The number of steps done.
        latent: `[B, C, t, h, w]`, unscaled, with gradients, and without `args.latent_noise`.
        weight: How much this micro-batch counts in its step. The trainer applies it to the loss.
    """

    model: Autoencoder
    precision: MixedPrecision
    step: int
    latent: torch.Tensor | None = None
    weight: float = 1.0


class AutoencoderLoss(nn.Module):
    """The weighted sum of the pixel error, the perceptual distance, `terms`, KL and the adversarial term.

    Args:
        pixel_config: The target of the pixel loss, which is called as `(reconstruction, clips)`. Default: L1.
        kl_weight: The weight of the KL term. A clip's KL is divided by its number of pixel values, as the
            pixel error is, so the weight means the same as in latent diffusion's recipes at any clip size.
        perceptual_config: The target of a `PerceptualLoss`, or None to leave that term out.
        adversarial_config: The target of an `AdversarialLoss`, or None to leave that term out.
        regularization_weights: Weights for the regulariser's other terms by name, such as a quantiser's
            commitment loss.
        terms: Any more terms, by the names to log them under. Each is a `target`, its `params` and a `weight`
            (default 1), or None to leave it out. It is called as `term(clips, reconstruction, context)`.
        pixel_weight: The weight of the pixel loss.

    Example:
        >>> loss = AutoencoderLoss(pixel_config={"target": "torch.nn.MSELoss"}, kl_weight=1e-8)
        >>> loss = AutoencoderLoss(terms={"haar": {"weight": 2, "target": "sgm.training.terms.WaveletLoss"}})
    """

    def __init__(
        self,
        pixel_config: dict[str, Any] | None = None,
        kl_weight: float = 1e-6,
        perceptual_config: dict[str, Any] | None = None,
        adversarial_config: dict[str, Any] | None = None,
        regularization_weights: dict[str, float] | None = None,
        terms: dict[str, dict[str, Any] | None] | None = None,
        pixel_weight: float = 1.0,
    ) -> None:
        super().__init__()
        check_setting(kl_weight >= 0, "kl_weight", kl_weight, "at least 0")
        check_setting(pixel_weight >= 0, "pixel_weight", pixel_weight, "at least 0")
        self.kl_weight = kl_weight
        self.pixel_weight = pixel_weight
        self.regularization_weights = regularization_weights or {}
        self._named_terms = {"kl_loss", *self.regularization_weights}  # weighted, or already warned of
        self.pixel = instantiate_from_config(pixel_config) if pixel_config else nn.L1Loss()
        self.perceptual = instantiate_from_config(perceptual_config) if perceptual_config else None
        self.adversarial = instantiate_from_config(adversarial_config) if adversarial_config else None
        self.terms = nn.ModuleDict()
        for name, block in (terms or {}).items():
            if block is not None:
                self._check_term_name(name)
                self.terms[name] = WeightedTerm(name, block)

    def build(self, model: Autoencoder) -> None:
        """Let each term that has a `build` method make the parameters whose shapes follow from `model`."""
        for weighted in self.terms.children():
            if build := getattr(weighted.term, "build", None):
                build(model)

    def terms_that_need_encoder(self) -> list[str]:
        """The names of the terms that say that they act on the latent alone."""
        return [name for name, each in self.terms.items() if getattr(each.term, "needs_encoder", False)]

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
        """The trained parameters whose complete gradient every rank computes: all outside the networks."""
        shared = {*self.adversarial.discriminator.parameters()} if self.adversarial else set()
        for module in self.modules():
            if isinstance(module, PerceptualLoss):
                shared |= {*module.distance.parameters()}
        return [p for p in self.parameters() if p.requires_grad and p not in shared]

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, reg_log: Terms, context: LossContext
    ) -> tuple[torch.Tensor, Terms]:
        """Compute the autoencoder's loss for one micro-batch.

        Args:
            clips: The input, `[B, C, T, H, W]` in [-1, 1].
            reconstruction: The model's output, of the same shape.
            reg_log: The regulariser's terms, such as `kl_loss`.
            context: The model, the step and the latent.

        Returns:
            The scalar loss, and its terms before weighting.
        """
        terms = {"pixel": self.pixel(reconstruction, clips)}
        fidelity = self.pixel_weight * terms["pixel"]
        for name, extra in self._weighted_terms().items():
            terms[name] = extra(clips, reconstruction, context)
            fidelity = fidelity + extra.weight * terms[name]
        loss = fidelity
        self._check_weighted(reg_log, context.step)
        for name, (weight, term) in self._regularization(reg_log, clips[0].numel()).items():
            terms[name] = term
            loss = loss + weight * term
        if adversary := self.adversary_at(context.step):
            terms["generator"], terms["generator_weight"] = adversary(reconstruction, fidelity, context)
            loss = loss + terms["generator_weight"] * terms["generator"]
        return loss, terms

    def _weighted_terms(self) -> dict[str, Any]:
        """The terms that carry their `weight`. Checkpoints name the perceptual one outside `terms`."""
        perceptual = {} if self.perceptual is None else {"perceptual": self.perceptual}
        return perceptual | dict(self.terms.items())

    def _check_term_name(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
            raise UserError(f"A loss term is named {name!r}. Use only letters, digits, _ and -.")
        if name in _TAKEN_NAMES or name in self._weighted_terms() or hasattr(self.terms, name):
            raise UserError(f"A loss term cannot be named {name}, which is taken. Give it another name.")

    def _regularization(self, reg_log: Terms, pixels: int) -> dict[str, tuple[float, torch.Tensor]]:
        """The regulariser's terms with their weights, under the names that they are logged by."""
        weighted = {"kl": (self.kl_weight, reg_log["kl_loss"] / pixels)} if "kl_loss" in reg_log else {}
        for name, weight in self.regularization_weights.items():
            check_setting(name in reg_log, "A key of regularization_weights", name, f"one of {list(reg_log)}")
            weighted[f"regularizer/{name}"] = weight, reg_log[name].mean()
        return weighted

    def _check_weighted(self, reg_log: Terms, step: int) -> None:
        """Refuse a term that has gradients and no weight. A run that has trained without it may go on so."""
        for name in sorted(reg_log.keys() - self._named_terms):
            if getattr(reg_log[name], "requires_grad", False) and reg_log[name].ndim == 0:
                key = f"model.loss_config.params.regularization_weights.{name}"
                if step == 0:
                    raise UserError(f"The regulariser's term {name} has no weight. Set {key}, or make it 0.")
                logger.warning("The run goes on without the regulariser's term %s. %s adds it.", name, key)
            self._named_terms.add(name)


class WeightedTerm(nn.Module):
    """One of an `AutoencoderLoss`'s `terms`: the object that `block` describes, and its `weight`."""

    def __init__(self, name: str, block: Mapping[str, Any]) -> None:
        super().__init__()
        self.name = name
        self.weight: float = convert(block.get("weight", 1.0), float, ("terms", name, "weight"))
        check_setting(
            0 <= self.weight < math.inf, f"terms.{name}.weight", self.weight, "finite and at least 0"
        )
        if "target" not in block:
            raise UserError(f"terms.{name} needs a target, such as sgm.training.terms.WaveletLoss.")
        self.term = instantiate_from_config({key: value for key, value in block.items() if key != "weight"})
        if isinstance(self.term, PerceptualLoss) and self.term.weight != 1:
            raise UserError(f"terms.{name} has a weight among its params. Move it beside the target.")
        try:
            inspect.signature(getattr(self.term, "forward", self.term)).bind(None, None, None)
        except TypeError:
            raise UserError(
                f"terms.{name} cannot be called as term(clips, reconstruction, context). Give "
                f"{block['target']} those arguments. A loss of two videos alone goes in pixel_config."
            ) from None

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, context: LossContext
    ) -> torch.Tensor:
        """The unweighted term, a scalar, for two videos `[B, C, T, H, W]`."""
        value = self.term(clips, reconstruction, context)
        if isinstance(value, int | float):
            return clips.new_tensor(value)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            raise UserError(f"The loss term {self.name} returned {found}. It must return one scalar.")
        return value.reshape(())


class PerceptualLoss(nn.Module):
    """The mean perceptual distance between frames. The ranks that share the clips each take some frames.

    A frame with alpha counts twice: on black, and on white.

    Args:
        weight: The weight of this term in `AutoencoderLoss`.
        backbone: "vgg" for LPIPS, or "resnet18".
        weights: A folder or a Hugging Face id with the backbone's weights, in place of the published ones.
        frames_at_once: The most frames to run together. A rank that has more recomputes their features in
            the backward pass, to save memory.
    """

    def __init__(
        self, weight: float = 1.0, backbone: str = "vgg", weights: str | None = None, frames_at_once: int = 16
    ) -> None:
        super().__init__()
        check_setting(weight >= 0, "The perceptual loss's weight", weight, "at least 0")
        check_setting(frames_at_once >= 1, "frames_at_once", frames_at_once, "at least 1")
        self.weight = weight
        self.frames_at_once = frames_at_once
        self.distance = PerceptualDistance(backbone, weights)

    def forward(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, context: LossContext
    ) -> torch.Tensor:
        """The unweighted distance, a scalar, between two videos `[B, C, T, H, W]` in [-1, 1]."""
        grid = context.model.grid
        frames = (
            on_black_and_white(video.transpose(1, 2).flatten(0, 1)) for video in (clips, reconstruction)
        )
        real, fake = (shard(each, 0, grid).split(self.frames_at_once) for each in frames)
        with context.precision.autocast():
            if len(real) == 1:
                distances = self.distance(real[0], fake[0])
            else:
                pairs = zip(real, fake, strict=True)
                distances = torch.cat(
                    [checkpoint(self.distance, *pair, use_reentrant=False) for pair in pairs]
                )
        return unshard(distances, 0, grid).mean()
