"""One network's DeepSpeed engine: accumulation, averaging over ranks, ZeRO and the optimizer's step."""

import dataclasses
import os
from argparse import Namespace
from collections import defaultdict
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.optim import Optimizer

from sgm.parallel import Grid
from sgm.parallel.distributed import all_reduce, is_first_rank
from sgm.training.checkpoint import Tensors
from sgm.training.optimizer import build_optimizer
from sgm.training.schedule import build_schedule
from sgm.training.settings import BatchShape, DeepSpeedSettings, TrainArgs

_NUMBER = ":number"  # ends the name of a value that the optimizer keeps as a Python number
_GROUP = "param_group"  # where some optimizers, such as Apex's, count their steps


class Engine:
    """Trains `parameters`: those of `module`, and any others. Their gradients add up over `grid`.

    Load the weights first: ZeRO keeps a copy of its own, and would revert them. Call the module itself for
    the forward pass.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: dict[str, nn.Parameter],
        args: TrainArgs,
        settings: DeepSpeedSettings,
        batch: BatchShape,
        grid: Grid,
        rate_factor: float = 1.0,
    ) -> None:
        self.parameters = parameters
        self._group_size = grid.size
        self._max_norm = settings.gradient_clipping
        self._is_partitioned = settings.zero_optimization.stage > 0
        self._gradient_factor: float | None = None

        self._optimizer = build_optimizer(settings.optimizer, parameters.values())
        self._optimizer.param_groups[0]["lr"] *= rate_factor
        self._optimizer.register_step_pre_hook(self._prepare_gradients)
        self.set_step = build_schedule(self._optimizer, args, settings.scheduler)
        everything = nn.ModuleList([module, nn.ParameterList(parameters.values())])
        self._engine = _initialize(everything, self._optimizer, settings, batch)
        # DeepSpeed makes a group of its own, with PyTorch's default timeout.
        self._engine.data_parallel_group.set_timeout(timedelta(seconds=args.timeout))

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def backward(self, loss: torch.Tensor) -> None:
        """Add one micro-batch's gradients. `loss` is its mean, the same on all ranks that share the clips."""
        # DeepSpeed averages over all ranks, but the shares of a group must add up.
        self._engine.backward(loss * self._group_size)
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # only counts the micro-batch

    def gradient_norm(self) -> torch.Tensor:
        """Of the whole step's gradient, after the last `backward`. Not finite if any rank's is not."""
        if self._is_partitioned:
            return self._engine.optimizer.scaled_global_norm()
        return nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])

    def step(self, gradient_norm: float, loss_scale: float) -> None:
        """Apply the gradients. Divided by `loss_scale`, their norm is `gradient_norm`."""
        clipping = min(1.0, self._max_norm / (gradient_norm + 1e-6)) if self._max_norm else 1.0
        self._gradient_factor = clipping / loss_scale
        self._engine.step()
        # ZeRO writes through a flat buffer, unseen by whatever caches a function of a weight.
        torch.autograd.graph.increment_version(self.parameters.values())

    def skip(self) -> None:
        """Discard the gradients, and leave the weights and the optimizer as they are."""
        self._gradient_factor = None
        self._engine.step()

    def _prepare_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        # The one point that every ZeRO stage passes with its final gradients, whole or partitioned.
        for tensor in optimizer.param_groups[0]["params"]:
            if self._gradient_factor is None:
                tensor.grad = None
            elif self._gradient_factor != 1 and tensor.grad is not None:
                tensor.grad.mul_(self._gradient_factor)

    def optimizer_state(self) -> Tensors:
        """On rank 0, the whole state as `parameter/key`, whatever the ZeRO stage. Collective."""
        state: Tensors = {}
        for name, parameter in self.parameters.items():
            owner = self._partition if self._is_partitioned else parameter
            for key, value in sorted(self._optimizer.state.get(owner, {}).items()):
                if self._is_partitioned and isinstance(value, torch.Tensor) and value.ndim:
                    whole = value.new_zeros(parameter.numel())
                    in_parameter, in_partition = _fragment(parameter)
                    whole[in_parameter] = value[in_partition]
                    all_reduce(whole)
                    value = whole.view_as(parameter)
                if is_first_rank() and value is not None:
                    state |= _entry(f"{name}/{key}", value)
        if (step := self._optimizer.param_groups[0].get("step")) is not None:
            state |= _entry(f"{_GROUP}/step", step)
        return state

    def load_optimizer_state(self, saved: Tensors) -> None:
        """Parameters that `saved` lacks start afresh, and those that only it has are passed over."""
        positions = {name: position for position, name in enumerate(self.parameters)}
        # By key, since a scalar parameter's moments have the shape of a step count.
        per_weight = {path.rpartition("/")[2] for path, tensor in saved.items() if tensor.ndim}
        contents = self._optimizer.state_dict()
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for path, tensor in saved.items():
            name, key = path.removesuffix(_NUMBER).rsplit("/", 1)
            value = tensor.item() if path.endswith(_NUMBER) else tensor.clone()
            if name == _GROUP:
                contents["param_groups"][0][key] = value
            elif name not in positions:
                continue
            elif not self._is_partitioned:
                state[positions[name]][key] = value
            elif key not in per_weight:
                state[0].setdefault(key, value)  # a step count, which all parameters share
            else:
                if key not in state[0]:
                    state[0][key] = tensor.new_zeros(self._partition.shape)
                in_parameter, in_partition = _fragment(self.parameters[name])
                state[0][key][in_partition] = tensor.flatten()[in_parameter]
        self._optimizer.load_state_dict({**contents, "state": state})

    @property
    def _partition(self) -> torch.Tensor:
        """Under ZeRO the optimizer has one tensor: this rank's stretch of all the parameters, flattened."""
        return self._optimizer.param_groups[0]["params"][0]


def _fragment(parameter: Any) -> tuple[slice, slice]:
    """Where this rank's part of `parameter` lies in it, and in the rank's partition.

    DeepSpeed's public setters of optimizer state work only once a step has been taken, so this reads the
    mapping that they use.
    """
    mapping = parameter._hp_mapping
    if mapping is None:
        return slice(0), slice(0)
    whole, part = mapping.lp_fragment_address, mapping.hp_fragment_address
    return slice(whole.start, whole.start + whole.numel), slice(part.start, part.start + part.numel)


def _entry(path: str, value: torch.Tensor | float) -> Tensors:
    """One value of an optimizer's state, as a checkpoint holds it."""
    if isinstance(value, torch.Tensor):
        return {path: value.to("cpu", copy=True).contiguous()}
    return {path + _NUMBER: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)}


def _initialize(
    module: nn.Module, optimizer: Optimizer, settings: DeepSpeedSettings, batch: BatchShape
) -> Any:
    os.environ.setdefault("LOCAL_RANK", "0")
    # On the CPU, DeepSpeed would first spend minutes compiling collectives of its own. gloo's do.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    zero = dataclasses.asdict(settings.zero_optimization)
    config = {
        "train_micro_batch_size_per_gpu": batch.micro,
        "gradient_accumulation_steps": batch.accumulation,
        # The norm is measured before the step, to decide on skipping it, and clipping reuses that figure.
        "gradient_clipping": 0.0,
        "zero_optimization": {**zero, "compute_grad_norm": False} if zero["stage"] else zero,
        "zero_allow_untested_optimizer": True,
    }
    # DeepSpeed would take the card numbered LOCAL_RANK, which ranks that share a card do not have.
    card = Namespace(device_rank=next(module.parameters()).device.index or 0)
    return deepspeed.initialize(card, module, optimizer=optimizer, config=config)[0]
