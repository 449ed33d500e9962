"""Build the optimizer and the learning rate schedule from a config, and try them before a run starts."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sgm.config import instantiate_from_config, load_partial_from_config
from sgm.errors import UserError
from sgm.runs.args import TrainArgs
from sgm.training.settings import DeepSpeedSettings

RateSchedule = Callable[[int], None]
"""Sets the optimizer's rate from the number of steps done. That number is all that a resume needs."""

# Enough for a difference to stand out from rounding.
_TRIAL_STEPS = 3
_TRIAL_RATE = 0.1


def build_optimizer(config: dict[str, Any], parameters: Iterable[nn.Parameter | dict[str, Any]]) -> Optimizer:
    """The optimizer that the `target`/`params` block `config` describes, for parameters or their groups."""
    build = load_partial_from_config(config)
    try:
        return build(list(parameters))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot build the optimizer: {error}. Check deepspeed.optimizer.") from error


def check_optimizer(settings: DeepSpeedSettings, device: torch.device) -> None:
    """Take a few trial steps on a small matrix, so that a bad choice fails before training starts.

    Raises:
        UserError: The optimizer or the scheduler cannot step or be saved, or ZeRO would change the result.
    """
    name = settings.optimizer["target"]
    stage = settings.zero_optimization.stage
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
                f"ZeRO {stage} gives the optimizer flat partitions of the weights, which changes the result "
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


def build_schedule(optimizer: Optimizer, args: TrainArgs, config: dict[str, Any] | None) -> RateSchedule:
    """The schedule of the PyTorch scheduler that `config` names; without one, of SAT's `AnnealingLR`."""
    return _annealing(optimizer, args) if config is None else _stepped(optimizer, config)


def _annealing(optimizer: Optimizer, args: TrainArgs) -> RateSchedule:
    # SAT takes seconds to import, and `check_optimizer` should not wait for it.
    from sat.training.learning_rates import AnnealingLR

    steps = args.lr_decay_iters or max(args.train_iters, 1)
    warmup = int(args.warmup * steps)
    scheduler = AnnealingLR(
        optimizer,
        start_lr=1.0,  # a factor on the optimizer's own rate
        warmup_iter=warmup,
        num_iters=steps - warmup,  # SAT counts these from the end of the warm-up
        decay_style=args.lr_decay_style,
        decay_ratio=args.lr_decay_ratio,
        last_iter=0,
        auto_warmup_steps=0,
    )
    return lambda done: scheduler.step(min(done + 1, steps))


def _stepped(optimizer: Optimizer, config: dict[str, Any]) -> RateSchedule:
    scheduler = instantiate_from_config(config, optimizer=optimizer)

    def advance(done: int) -> None:
        with warnings.catch_warnings():
            # Catching up after a resume looks to PyTorch like steps in the wrong order.
            warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
            while scheduler.last_epoch < done:
                scheduler.step()

    return advance
