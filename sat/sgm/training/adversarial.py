"""The adversarial loss: hinge, VQGAN's adaptive weight, and LeCam regularisation (Tseng et al., 2021)."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sgm.config import instantiate_from_config
from sgm.config.checks import check_setting
from sgm.data.video.alpha import RGB, RGBA, on_black_and_white
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.layers import Network
from sgm.parallel.distributed import all_reduce
from sgm.training.losses import LossContext, Terms

_DEFAULT_DISCRIMINATOR = {"target": "sgm.training.discriminator.PatchDiscriminator"}
_MAX_ADAPTIVE_WEIGHT = 1e4


class AdversarialLoss(nn.Module):
    """The generator's and the discriminator's losses. It holds the discriminator.

    Args:
        discriminator_config: The target of a module from videos `[B, 3, T, H, W]` to logits `[B, ...]`. An
            `sgm.layers.Network`, such as the default `PatchDiscriminator`, runs under the model's plan. Any
            other module needs a plan with one rank to a clip. It sees a clip with alpha on black and on
            white, unless it has an `in_channels` of 4.
        start_step: The number of steps to train before both losses start.
        weight: The weight of the generator's loss.
        adaptive: Whether to multiply `weight` by VQGAN's ratio of gradient norms at the decoder's last layer.
        lecam_weight: The weight of the LeCam term in the discriminator's loss.
        lecam_decay: The decay of LeCam's running means of the logits.
        rate_factor: A factor on the discriminator's learning rate. It has the model's schedule.
        optimizer_config: The target of the discriminator's optimizer. The default is the model's block.
    """

    mean_real: torch.Tensor
    mean_fake: torch.Tensor

    def __init__(
        self,
        discriminator_config: dict[str, Any] | None = None,
        start_step: int = 0,
        weight: float = 0.5,
        adaptive: bool = True,
        lecam_weight: float = 0.001,
        lecam_decay: float = 0.999,
        rate_factor: float = 1.0,
        optimizer_config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("weight", weight), ("lecam_weight", lecam_weight), ("rate_factor", rate_factor)):
            check_setting(value >= 0, f"The adversarial loss's {name}", value, "at least 0")
        check_setting(0 <= lecam_decay < 1, "lecam_decay", lecam_decay, "in [0, 1)")
        config = discriminator_config or _DEFAULT_DISCRIMINATOR
        self.discriminator = instantiate_from_config(config)
        if not isinstance(self.discriminator, nn.Module):
            raise UserError(f"The discriminator {config['target']} is not a torch.nn.Module. Make it one.")
        params = (
            self.discriminator.params if isinstance(self.discriminator, Network) else config.get("params")
        )
        self.architecture = {"target": config["target"], "params": params or {}}
        self.optimizer_config = optimizer_config
        self.start_step = start_step
        self.weight = weight
        self.adaptive = adaptive
        self.lecam_weight = lecam_weight
        self.lecam_decay = lecam_decay
        self.rate_factor = rate_factor
        self.register_buffer("mean_real", torch.zeros(()))
        self.register_buffer("mean_fake", torch.zeros(()))

    def check_model(self, model: Autoencoder, trains_last_layer: bool) -> None:
        """Raise a `UserError` if this loss cannot train `model` under its plan."""
        taken = getattr(self.discriminator, "in_channels", RGB)
        if isinstance(self.discriminator, Network) and taken not in (RGB, model.decoder.out_channels):
            raise UserError(
                f"The discriminator takes {taken} channels, and the model gives "
                f"{model.decoder.out_channels}. Set the discriminator's in_channels to 3."
            )
        if model.grid.size > 1 and not isinstance(self.discriminator, Network):
            raise UserError(
                f"The plan splits each clip across {model.grid.size} ranks, but the discriminator "
                f"{self.architecture['target']} needs whole clips. Set plan.time, plan.height and plan.width "
                "to 1, or build it as an sgm.layers.Network."
            )
        if self.adaptive and not trains_last_layer:
            raise UserError(
                "The adaptive weight is measured at the decoder's last layer, which is frozen. Train that "
                "layer, or set the adversarial loss's adaptive to false."
            )

    def forward(
        self, reconstruction: torch.Tensor, fidelity: torch.Tensor, context: LossContext
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Compute the generator's loss.

        Args:
            reconstruction: The model's output, `[B, C, T, H, W]`.
            fidelity: The pixel, perceptual and named terms together, a scalar, for the adaptive weight.
            context: The model and the step.

        Returns:
            The loss and its weight, both scalars.
        """
        term = -self._logits(reconstruction, context).mean()
        factor = _adaptive_weight(fidelity, term, context) if self.adaptive else term.new_ones(())
        return term, self.weight * factor

    def discriminator_loss(
        self, clips: torch.Tensor, reconstruction: torch.Tensor, context: LossContext
    ) -> tuple[torch.Tensor, Terms]:
        """The discriminator's scalar loss on two videos `[B, C, T, H, W]`, and its terms to log."""
        real, fake = self._logits(torch.cat([clips, reconstruction.detach()]), context).chunk(2)
        hinge = (F.relu(1 - real).mean() + F.relu(1 + fake).mean()) / 2
        lecam = F.relu(real - self.mean_fake).square().mean() + F.relu(self.mean_real - fake).square().mean()
        terms = {"hinge": hinge, "lecam": lecam, "logits_real": real.mean(), "logits_fake": fake.mean()}
        return hinge + self.lecam_weight * lecam, terms

    def observe(self, terms: Mapping[str, float]) -> None:
        """Update LeCam's running means. Call it once a step, with the terms averaged over the whole batch."""
        self.mean_real += (1 - self.lecam_decay) * (terms["logits_real"] - self.mean_real)
        self.mean_fake += (1 - self.lecam_decay) * (terms["logits_fake"] - self.mean_fake)

    def _logits(self, video: torch.Tensor, context: LossContext) -> torch.Tensor:
        if getattr(self.discriminator, "in_channels", RGB) != RGBA:
            video = on_black_and_white(video)
        with context.precision.autocast():
            if isinstance(self.discriminator, Network):
                logits = self._run_network(video, context.model)
            else:
                logits = self.discriminator(video)
        if not isinstance(logits, torch.Tensor) or logits.ndim == 0 or len(logits) % len(video):
            raise UserError(
                f"The discriminator {self.architecture['target']} must return one tensor of logits, "
                "[B, ...]. Flatten several to [B, n] each, and join them."
            )
        return logits.to(video)

    def _run_network(self, video: torch.Tensor, model: Autoencoder) -> torch.Tensor:
        scale = self.discriminator.in_scale
        space = scale.space
        frames, height, width = video.shape[2:]
        if min(height, width) < space:
            raise UserError(
                f"The discriminator's patches are {space}x{space}, larger than the {height}x{width} frames. "
                "Lower its depth, or raise data.params.size."
            )
        # Crop to whole patches. With padding, the discriminator could learn from the padding itself.
        video = video[..., : scale.trimmed(frames), : height - height % space, : width - width % space]
        return model.runner(self.discriminator, video, checkpoint=model.checkpoint_activations)


def _adaptive_weight(fidelity: torch.Tensor, adversarial: torch.Tensor, context: LossContext) -> torch.Tensor:
    """The factor that gives `adversarial` the gradient norm of `fidelity` at the decoder's last layer."""
    model = context.model
    scale = context.precision.loss_scale.value
    gradients = torch.stack(
        [
            torch.autograd.grad(scale * loss, model.last_layer, retain_graph=True)[0].flatten()
            for loss in (fidelity, adversarial)
        ]
    )
    # A norm is not linear, so the gradients are summed over all ranks first.
    gradients *= context.weight
    all_reduce(gradients)
    fidelity_norm, adversarial_norm = (gradients / (scale * model.grid.replicas)).norm(dim=1)
    return (fidelity_norm / (adversarial_norm + 1e-4)).clamp(max=_MAX_ADAPTIVE_WEIGHT)
