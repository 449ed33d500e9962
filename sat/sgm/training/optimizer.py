"""The optimizer that a config names, and a trial of it before a run relies on it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgm.config import instantiate_from_config, load_partial_from_config
from sgm.errors import UserError
from sgm.training.settings import DeepSpeedSettings

_TRIAL_STEPS, _TRIAL_RATE = 3, 0.1  # enough for a difference to stand out from rounding


def build_optimizer(config: dict[str, Any], parameters: Iterable[nn.Parameter]) -> Optimizer:
    build = load_partial_from_config(config)
    try:
        return build(list(parameters))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot build the optimizer: {error}. Check deepspeed.optimizer.") from error


def check_optimizer(settings: DeepSpeedSettings, device: torch.device) -> None:
    """Refuse an optimizer or a scheduler that would fail later, or that ZeRO would change."""
    name, stage = settings.optimizer["target"], settings.zero_optimization.stage
    generator = torch.Generator().manual_seed(0)
    matrices = torch.randn(1 + _TRIAL_STEPS, 4, 8, generator=generator).to(device)
    whole, optimizer = _try_steps(settings.optimizer, matrices)
    for key, value in optimizer.state[whole].items():
        if not isinstance(value, Tensor | int | float | None):
            raise UserError(
                f"The optimizer {name} keeps {key} as a {type(value).__name__}, and a checkpoint holds only "
                "tensors and numbers. Choose another deepspeed.optimizer.target."
            )
    if stage > 0:
        partitions = [_try_steps(settings.optimizer, part)[0] for part in matrices.flatten(1).chunk(2, dim=1)]
        if not torch.allclose(torch.cat(partitions), whole.flatten(), atol=1e-5):
            raise UserError(
                f"ZeRO {stage} hands the optimizer flat stretches of the weights, which changes the result "
                f"of {name}: it does not treat each weight by itself. "
                "Set deepspeed.zero_optimization.stage=0."
            )
    if settings.scheduler is not None:
        _check_scheduler(settings.scheduler, optimizer)


def _try_steps(config: dict[str, Any], values: Tensor) -> tuple[Tensor, Optimizer]:
    """Optimise a parameter that starts as the first of `values`. The others are its gradients."""
    parameter = nn.Parameter(values[0].clone())
    optimizer = build_optimizer(config, [parameter])
    try:
        optimizer.param_groups[0]["lr"] = _TRIAL_RATE
        for gradient in values[1:]:
            parameter.grad = gradient.clone()
            optimizer.step()
    except Exception as error:  # the class is the user's
        raise UserError(
            f"The optimizer {config['target']} cannot take a plain step: {error}. Check deepspeed.optimizer."
        ) from error
    return parameter, optimizer


def _check_scheduler(config: dict[str, Any], optimizer: Optimizer) -> None:
    try:
        scheduler = instantiate_from_config(config, optimizer=optimizer)
        scheduler.last_epoch  # noqa: B018 (how a resumed run finds its place)
        optimizer.step()
        scheduler.step()
    except UserError:
        raise
    except Exception as error:  # the class is the user's
        raise UserError(
            f"The scheduler {config['target']} does not work here: {error}. It must count its steps in "
            "last_epoch and need no metric, as those of torch.optim.lr_scheduler do. For a warm-up and a "
            "decay, leave deepspeed.scheduler out and set args.warmup and args.lr_decay_style."
        ) from error
