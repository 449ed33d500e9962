"""The `deepspeed` section of a training config."""

from dataclasses import dataclass, field
from typing import Any

from sgm.config.checks import check_at_least, check_setting
from sgm.errors import UserError
from sgm.volumes.boxes import ceil_div

DEFAULT_OPTIMIZER = "torch.optim.AdamW"
DEFAULT_RATE = 1e-4


@dataclass(frozen=True)
class BFloat16:
    """The `deepspeed.bf16` block."""

    enabled: bool = False


@dataclass(frozen=True)
class Float16:
    """The `deepspeed.fp16` block."""

    enabled: bool = False
    initial_scale_power: int = 16
    loss_scale_window: int = 1000
    loss_scale: float = 0.0  # 0 lets it adapt
    hysteresis: int = 1
    min_loss_scale: float = 1.0


@dataclass(frozen=True)
class Zero:
    """The `deepspeed.zero_optimization` block. It has only the options that do not change the result."""

    stage: int = 0
    overlap_comm: bool = False
    contiguous_gradients: bool = True
    reduce_scatter: bool = True
    reduce_bucket_size: int = 50_000_000
    allgather_bucket_size: int = 500_000_000


@dataclass(frozen=True)
class BatchShape:
    """In one step, each of `replicas` runs `accumulation` micro-batches of `micro` clips.

    If the replicas cannot share the step's clips evenly, the last `spare` places stay empty.
    """

    micro: int
    accumulation: int
    replicas: int
    spare: int = 0

    @property
    def total(self) -> int:
        """The number of clips in a step."""
        return self.micro * self.accumulation * self.replicas - self.spare

    def weight(self, turn: int, replica: int) -> float:
        """The factor on a micro-batch's mean under which every clip of the step counts the same."""
        clips_before = (turn * self.replicas + replica) * self.micro
        clips = min(self.micro, max(0, self.total - clips_before))
        return clips * self.accumulation * self.replicas / self.total


@dataclass(frozen=True)
class DeepSpeedSettings:
    """The `deepspeed` section, under DeepSpeed's names. `optimizer` and `scheduler` are config targets."""

    train_batch_size: int | None = None
    train_micro_batch_size_per_gpu: int | None = None
    gradient_accumulation_steps: int = 1
    gradient_clipping: float = 1.0
    zero_optimization: Zero = field(default_factory=Zero)
    bf16: BFloat16 = field(default_factory=BFloat16)
    fp16: Float16 = field(default_factory=Float16)
    optimizer: dict[str, Any] = field(
        default_factory=lambda: {"target": DEFAULT_OPTIMIZER, "params": {"lr": DEFAULT_RATE}}
    )
    scheduler: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_at_least(1, "deepspeed", self, "train_batch_size", "train_micro_batch_size_per_gpu")
        check_at_least(1, "deepspeed", self, "gradient_accumulation_steps")
        check_at_least(0, "deepspeed", self, "gradient_clipping")
        check_at_least(1, "deepspeed.fp16", self.fp16, "loss_scale_window", "hysteresis")
        check_at_least(0, "deepspeed.fp16", self.fp16, "loss_scale")
        least = self.fp16.min_loss_scale
        check_setting(least > 0, "deepspeed.fp16.min_loss_scale", least, "above 0")
        stage = self.zero_optimization.stage
        check_setting(stage in (0, 1, 2), "deepspeed.zero_optimization.stage", stage, "0, 1 or 2")
        if self.bf16.enabled and self.fp16.enabled:
            raise UserError("deepspeed.bf16.enabled and deepspeed.fp16.enabled are both true. Turn one off.")

    def batch_shape(self, replicas: int) -> BatchShape:
        """Divide a step's clips among `replicas` data-parallel replicas.

        If `train_batch_size` is set, the micro-batch size is an upper bound and the number of accumulation
        steps a lower one. One config then gives the same batch on any number of replicas.
        """
        micro = self.train_micro_batch_size_per_gpu
        accumulation = self.gradient_accumulation_steps
        if self.train_batch_size is None:
            return BatchShape(micro or 1, accumulation, replicas)
        each = ceil_div(self.train_batch_size, replicas)
        largest = max(1, min(micro or each, each // accumulation))
        micro = max(size for size in range(1, largest + 1) if each % size == 0)
        return BatchShape(micro, each // micro, replicas, spare=each * replicas - self.train_batch_size)
