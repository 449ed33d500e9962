"""The learning rate, as a function of the step alone: that is all there is to resume."""

import warnings
from collections.abc import Callable
from typing import Any

from sat.training.learning_rates import AnnealingLR
from torch.optim import Optimizer

from sgm.config import instantiate_from_config
from sgm.training.settings import TrainArgs

Schedule = Callable[[int], None]  # sets the optimizer's rate, given how many steps are done


def build_schedule(optimizer: Optimizer, args: TrainArgs, config: dict[str, Any] | None) -> Schedule:
    """The PyTorch scheduler that `config` names, or else SAT's `AnnealingLR` as `args` sets it."""
    return _annealing(optimizer, args) if config is None else _stepped(optimizer, config)


def _annealing(optimizer: Optimizer, args: TrainArgs) -> Schedule:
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


def _stepped(optimizer: Optimizer, config: dict[str, Any]) -> Schedule:
    scheduler = instantiate_from_config(config, optimizer=optimizer)

    def advance(done: int) -> None:
        with warnings.catch_warnings():
            # Catching up after a resume looks to PyTorch like steps in the wrong order.
            warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
            while scheduler.last_epoch < done:
                scheduler.step()

    return advance
