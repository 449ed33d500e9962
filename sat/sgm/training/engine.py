"""One network's DeepSpeed engine: accumulation, averaging over ranks, ZeRO and the optimizer's step."""

import copy
import dataclasses
import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.optim import Optimizer

from sgm.errors import UserError
from sgm.io.tensor_files import Tensors
from sgm.parallel import Grid
from sgm.parallel.distributed import (
    all_reduce,
    ensure_process_group,
    is_first_rank,
    is_initialized,
    stop_distributed,
)
from sgm.runs.args import TrainArgs
from sgm.training.optimizer import build_optimizer, build_schedule
from sgm.training.param_groups import optimizer_groups
from sgm.training.settings import BatchShape, DeepSpeedSettings

_NUMBER = ":number"  # ends the name of a value that the optimizer keeps as a Python number
_GROUP = "param_group"  # where some optimizers, such as Apex's, count their steps


class Engine:
    """The backward pass and the optimizer step of one network. For the forward pass, call the module itself.

    Load the weights before making the engine: ZeRO keeps its own copy of them, and would undo a later load.

    Args:
        module: The network.
        parameters: What to train, by the names that `args.param_groups` matches, in `module` or not.
        args: The `args` section, for the parameter groups, the schedule and the timeout.
        settings: The `deepspeed` section.
        batch: The micro-batch size and the number of accumulation steps.
        grid: The ranks that share each clip. Gradients are summed over them, and averaged over replicas.
        saved_name: Gives the name under which a parameter's optimizer state is saved.
        rate_factor: A factor on the learning rates.
    """

    def __init__(
        self,
        module: nn.Module,
        parameters: dict[str, nn.Parameter],
        args: TrainArgs,
        settings: DeepSpeedSettings,
        batch: BatchShape,
        grid: Grid,
        saved_name: Callable[[str], str],
        rate_factor: float = 1.0,
    ) -> None:
        self.parameters = {saved_name(name): parameter for name, parameter in parameters.items()}
        self._group_size = grid.size
        self._max_norm = settings.gradient_clipping
        self._is_partitioned = settings.zero_optimization.stage > 0
        self._gradient_factor: float | None = None

        groups = optimizer_groups(args.param_groups, parameters)
        # Each parameter's group and its place among all, before ZeRO replaces the groups' contents.
        members = [(index, p) for index, group in enumerate(groups) for p in group["params"]]
        self._places = {p: (index, position) for position, (index, p) in enumerate(members)}
        options = {option for group in groups for option in group} - {"params"}
        self._optimizer = build_optimizer(settings.optimizer, groups)
        if "weight_decay" in options - self._optimizer.defaults.keys():
            raise UserError(f"{settings.optimizer['target']} has no weight_decay. Change args.param_groups.")
        for group in self._optimizer.param_groups:
            group["lr"] *= rate_factor
        self._optimizer.register_step_pre_hook(self._prepare_gradients)
        self.set_step = build_schedule(self._optimizer, args, settings.scheduler)
        everything = nn.ModuleList([module, nn.ParameterList(parameters.values())])
        self._engine = _initialize(everything, self._optimizer, settings, batch)
        # DeepSpeed makes a group of its own, with PyTorch's default timeout.
        self._engine.data_parallel_group.set_timeout(timedelta(seconds=args.timeout))

    @property
    def learning_rate(self) -> float:
        """The rate that `set_step` last set, for the parameters that have none of their own."""
        return float(self._optimizer.param_groups[0]["lr"])

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulate the gradients of one micro-batch's mean `loss`, which all ranks of the grid pass."""
        # DeepSpeed averages over all ranks, but the partial gradients within a grid must be summed.
        self._engine.backward(loss * self._group_size)
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()  # only counts the micro-batch

    def gradient_norm(self) -> torch.Tensor:
        """The norm of the step's gradient, after the last `backward`. Not finite if any rank's is not."""
        if self._is_partitioned:
            return self._engine.optimizer.scaled_global_norm()
        return nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])

    def step(self, gradient_norm: float, loss_scale: float) -> None:
        """Unscale, clip and apply the gradients. `gradient_norm` is their norm once unscaled."""
        clipping = min(1.0, self._max_norm / (gradient_norm + 1e-6)) if self._max_norm else 1.0
        self._gradient_factor = clipping / loss_scale
        self._engine.step()
        # ZeRO writes through a flat buffer, so weight caches would not see that the weights changed.
        torch.autograd.graph.increment_version(self.parameters.values())

    def skip(self) -> None:
        """Discard the gradients, and leave the weights and the optimizer as they are."""
        self._gradient_factor = None
        self._engine.step()

    def close(self) -> None:
        """Remove DeepSpeed's hooks, which would keep the engine's memory for as long as the process lives."""
        self._engine.destroy()

    def _prepare_gradients(self, optimizer: Optimizer, *_: Any) -> None:
        # Only in this hook does every ZeRO stage have its final gradients, whole or partitioned.
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if self._gradient_factor is None:
                tensor.grad = None
            elif self._gradient_factor != 1 and tensor.grad is not None:
                tensor.grad.mul_(self._gradient_factor)

    def optimizer_state(self) -> Tensors:
        """The unpartitioned state on rank 0, with names such as `parameter/key`. All ranks must call it."""
        state: Tensors = {}
        for name, parameter in self.parameters.items():
            owner = self._partition(self._places[parameter][0]) if self._is_partitioned else parameter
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
        """Load what `optimizer_state` gave. New parameters get no state, and removed ones are ignored."""
        # By key, since a scalar parameter's moments have the shape of a step count.
        per_weight = {path.rpartition("/")[2] for path, tensor in saved.items() if tensor.ndim}
        contents = self._optimizer.state_dict()
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for path, tensor in saved.items():
            name, key = path.removesuffix(_NUMBER).rsplit("/", 1)
            value = tensor.item() if path.endswith(_NUMBER) else tensor.clone()
            if name == _GROUP:
                for options in contents["param_groups"]:
                    options[key] = copy.copy(value)
            if name not in self.parameters:
                continue
            group, position = self._places[self.parameters[name]]
            if not self._is_partitioned:
                state[position][key] = value
            elif key not in per_weight:
                state[group].setdefault(key, value)  # a step count, which all parameters share
            else:
                if key not in state[group]:
                    state[group][key] = tensor.new_zeros(self._partition(group).shape)
                in_parameter, in_partition = _fragment(self.parameters[name])
                state[group][key][in_partition] = tensor.flatten()[in_parameter]
        self._optimizer.load_state_dict({**contents, "state": state})

    def _partition(self, group: int) -> torch.Tensor:
        """Under ZeRO a group has one tensor: this rank's slice of all its parameters, flattened."""
        return self._optimizer.param_groups[group]["params"][0]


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
    device = next(module.parameters()).device
    if device.type == "cpu":
        # DeepSpeed would first spend minutes compiling its own collectives, and gloo's suffice. Reading this
        # table probes every operator, which on a GPU without nvcc warns of each.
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
    # DeepSpeed would take the GPU numbered LOCAL_RANK, which may not exist when ranks share a GPU.
    gpu = Namespace(device_rank=device.index or 0)
    with ExitStack() as undo:
        if "LOCAL_RANK" not in os.environ:  # DeepSpeed insists on it
            os.environ["LOCAL_RANK"] = "0"
            undo.callback(os.environ.pop, "LOCAL_RANK")
        return deepspeed.initialize(gpu, module, optimizer=optimizer, config=config)[0]


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Engines need a process group. A process that has none gets its own, for this context only."""
    if is_initialized():
        yield
        return
    ensure_process_group(device)
    try:
        yield
    finally:
        if deepspeed.comm.is_initialized():
            deepspeed.comm.destroy_process_group()  # so that DeepSpeed also forgets its copy of the group
        else:
            stop_distributed()
