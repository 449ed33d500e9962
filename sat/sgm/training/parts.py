"""Name the parameters of a model and its loss, decide which of them train, and check that they can."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from torch import nn

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.runs.args import TrainArgs
from sgm.training.losses import AutoencoderLoss
from sgm.training.optimizer import check_optimizer
from sgm.training.param_groups import check_patterns, option_of
from sgm.training.settings import DeepSpeedSettings

Parameters = dict[str, nn.Parameter]

_LATENT_PARTS = ("encoder.", "regularizer.")  # a codebook decides the latents as much as the encoder does
_STUDENT_ENCODER = "student_encoder."


@dataclass(frozen=True)
class TrainedParameters:
    """The parameters that train, by the names that `args.param_groups` matches.

    Attributes:
        model: Those named `encoder.*`, `regularizer.*`, `decoder.*` and `student_encoder.*`.
        loss: The loss's own, named `loss.*`.
        discriminator: Those named `discriminator.*`, and any others of the adversarial loss.
    """

    model: Parameters
    loss: Parameters
    discriminator: Parameters

    @classmethod
    def select(cls, model: Autoencoder, loss: AutoencoderLoss, args: TrainArgs) -> Self:
        """Apply `args.decoder_only`, `args.teacher` and `args.param_groups`. It changes no parameter."""
        of_model = dict(model.named_parameters())
        of_loss = {f"loss.{name}": p for name, p in loss.own_state().items() if isinstance(p, nn.Parameter)}
        of_discriminator = dict(loss.adversarial.named_parameters()) if loss.adversarial else {}
        check_patterns(args.param_groups, [*of_model, *of_loss, *of_discriminator])

        def trains(name: str, parameter: nn.Parameter) -> bool:
            if args.keeps_latents and name.startswith(_LATENT_PARTS):
                return False
            if args.teacher is None and name.startswith(_STUDENT_ENCODER):
                return False
            return parameter.requires_grad and not option_of(args.param_groups, name, "frozen")

        def trained(part: Parameters) -> Parameters:
            return {name: parameter for name, parameter in part.items() if trains(name, parameter)}

        return cls(model=trained(of_model), loss=trained(of_loss), discriminator=trained(of_discriminator))

    @property
    def changes_latents(self) -> bool:
        """Whether any parameter of the encoder or of the regulariser trains."""
        return any(name.startswith(_LATENT_PARTS) for name in self.model)

    @property
    def student_encoder(self) -> Parameters:
        """Those of `model` that are in a student's own encoder."""
        return {name: each for name, each in self.model.items() if name.startswith(_STUDENT_ENCODER)}


def discriminator_settings(loss: AutoencoderLoss, settings: DeepSpeedSettings) -> DeepSpeedSettings:
    """`settings` with the discriminator's own optimizer, if the loss gives it one."""
    own = getattr(loss.adversarial, "optimizer_config", None)
    return dataclasses.replace(settings, optimizer=own) if own else settings


def check_groups_apply(args: TrainArgs) -> None:
    """Raise a `UserError` for a parameter group that is meant to train what stays frozen as a whole."""
    if not args.keeps_latents:
        return
    for group in args.param_groups:
        if not group.frozen and all(pattern.startswith(_LATENT_PARTS) for pattern in group.match):
            raise UserError(
                f"The parameter group {group.match} does nothing, since args.decoder_only, args.teacher and "
                "args.upscale freeze the encoder and the regulariser. Remove it, or freeze by "
                "args.param_groups alone."
            )


def check_parts(
    model: Autoencoder, loss: AutoencoderLoss, args: TrainArgs, settings: DeepSpeedSettings
) -> None:
    """Raise a `UserError` for a choice of parameters or a discriminator with which training would fail."""
    trained = TrainedParameters.select(model, loss, args)
    if len(trained.model) == len(trained.student_encoder):
        raise UserError("args.param_groups freezes all that was left to train of the model. Freeze less.")
    if not trained.changes_latents and (idle := loss.terms_that_need_encoder()):
        drop = " ".join(f"model.loss_config.params.terms.{name}=null" for name in idle)
        raise UserError(
            f"The encoder is frozen, so the latent cannot learn from {' and '.join(idle)}. Train the encoder "
            f"(see args.decoder_only, args.teacher and args.param_groups), or set {drop}."
        )
    if model.student_encoder is not None and trained.changes_latents:
        raise UserError(
            "This student's own encoder would not follow a change of its teacher's. Set "
            "args.decoder_only=true, or export the student and train that file."
        )
    if args.student_encoder_interval > 1 and not trained.student_encoder:
        raise UserError("args.student_encoder_interval does nothing: no tiny encoder trains. Set it to 1.")
    if not (adversary := loss.adversarial):
        return
    if not trained.discriminator:
        raise UserError("The discriminator has no parameter that trains. Check it and args.param_groups.")
    adversary.check_model(model, trains_last_layer=any(p is model.last_layer for p in trained.model.values()))
    if (own := discriminator_settings(loss, settings)) is not settings:
        check_optimizer(own, model.device)
