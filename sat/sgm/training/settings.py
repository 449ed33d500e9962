"""The `args` and `deepspeed` sections of a training config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgm.errors import UserError
from sgm.io.files import user_path
from sgm.volumes.boxes import ceil_div

DEFAULT_OPTIMIZER, DEFAULT_RATE = "torch.optim.AdamW", 1e-4
_MAX_TIMEOUT = 10**9  # a process group counts its deadlines in 64 bits of nanoseconds


def require(condition: bool, key: str, value: object, expected: str) -> None:
    """Unless `condition` holds, raise a `UserError` that gives the key, its value and what is `expected`."""
    if not condition:
        raise UserError(f"{key} is {value!r}. It must be {expected}.")


def _require_at_least(least: int, section: str, settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or value >= least, f"{section}.{name}", value, f"at least {least}")


@dataclass(frozen=True)
class ParamGroup:
    """An entry of `args.param_groups`: options for the parameters whose names fit a pattern in `match`."""

    match: list[str]
    frozen: bool | None = None
    lr: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        _require_at_least(0, "args.param_groups", self, "lr", "weight_decay")
        require(bool(self.match), "args.param_groups.match", self.match, "a pattern, or a list of them")
        if (self.frozen, self.lr, self.weight_decay) == (None, None, None):
            raise UserError(f"The parameter group {self.match} does nothing. Set frozen, lr or weight_decay.")


@dataclass(frozen=True)
class TrainArgs:
    """The `args` section. Options that SAT also has keep SAT's names. docs/training.md explains each."""

    experiment_name: str = "vae"
    save: str | None = None
    load: str | None = None
    variant: str | None = None  # this and the next three choose among the weights of `load` and `teacher`
    revision: str | None = None
    subfolder: str | None = None
    ema: bool = True
    load_discriminator: bool = False
    teacher: str | None = None
    student_width: float = 0.25
    decoder_only: bool = False
    refit_scale: bool = False
    param_groups: list[ParamGroup] = field(default_factory=list)
    seed: int = 0

    train_data: list[str] = field(default_factory=list)
    valid_data: list[str] = field(default_factory=list)
    allow_new_data: bool = False
    num_workers: int = 1

    train_iters: int = 10_000
    warmup: float = 0.01
    lr_decay_style: str = "cosine"
    lr_decay_iters: int | None = None
    lr_decay_ratio: float = 0.1
    ema_decay: float = 0.999
    checkpoint_activations: bool = False

    wandb: bool = False
    log_interval: int = 50
    eval_interval: int = 1000
    eval_iters: int = 8
    save_interval: int = 1000
    keep_checkpoints: int = 3

    max_skipped_steps: int = 20
    timeout: float = 900.0

    def __post_init__(self) -> None:
        _require_at_least(0, "args", self, "seed", "num_workers", "train_iters")
        _require_at_least(0, "args", self, "log_interval", "eval_interval", "save_interval")
        _require_at_least(1, "args", self, "lr_decay_iters", "eval_iters", "keep_checkpoints")
        _require_at_least(1, "args", self, "max_skipped_steps", "timeout")
        require(self.seed < 2**64, "args.seed", self.seed, "below 2**64")
        require(self.timeout <= _MAX_TIMEOUT, "args.timeout", self.timeout, f"at most {_MAX_TIMEOUT} seconds")
        require(0 < self.student_width <= 1, "args.student_width", self.student_width, "a share, in (0, 1]")
        require(0 <= self.warmup <= 0.5, "args.warmup", self.warmup, "a share of the steps, from 0 to 0.5")
        require(0 < self.lr_decay_ratio <= 1, "args.lr_decay_ratio", self.lr_decay_ratio, "in (0, 1]")
        require(0 <= self.ema_decay < 1, "args.ema_decay", self.ema_decay, "in [0, 1); 0 turns it off")
        require(
            self.lr_decay_style in ("cosine", "linear", "constant"),
            "args.lr_decay_style",
            self.lr_decay_style,
            "cosine, linear or constant",
        )

    @property
    def keeps_latents(self) -> bool:
        """Whether the encoder and the regulariser are frozen as a whole."""
        return self.decoder_only or self.teacher is not None

    @property
    def weight_choice(self) -> dict[str, Any]:
        """The arguments of `load_vae` that choose among a source's weights."""
        return {name: getattr(self, name) for name in ("variant", "revision", "subfolder", "ema")}

    @property
    def run_folder(self) -> Path:
        """`save`, or else `runs/<experiment_name>`."""
        return user_path(self.save) if self.save else Path("runs", self.experiment_name)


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
        _require_at_least(1, "deepspeed", self, "train_batch_size", "train_micro_batch_size_per_gpu")
        _require_at_least(1, "deepspeed", self, "gradient_accumulation_steps")
        _require_at_least(0, "deepspeed", self, "gradient_clipping")
        _require_at_least(1, "deepspeed.fp16", self.fp16, "loss_scale_window", "hysteresis")
        _require_at_least(0, "deepspeed.fp16", self.fp16, "loss_scale")
        least = self.fp16.min_loss_scale
        require(least > 0, "deepspeed.fp16.min_loss_scale", least, "above 0")
        stage = self.zero_optimization.stage
        require(stage in (0, 1, 2), "deepspeed.zero_optimization.stage", stage, "0, 1 or 2")
        if self.bf16.enabled and self.fp16.enabled:
            raise UserError("deepspeed.bf16.enabled and deepspeed.fp16.enabled are both true. Turn one off.")

    def batch_shape(self, replicas: int) -> BatchShape:
        """Divide a step's clips among `replicas` data-parallel replicas.

        If `train_batch_size` is set, the micro-batch size is an upper bound and the number of accumulation
        steps a lower one. One config then gives the same batch on any number of replicas.
        """
        micro, accumulation = self.train_micro_batch_size_per_gpu, self.gradient_accumulation_steps
        if self.train_batch_size is None:
            return BatchShape(micro or 1, accumulation, replicas)
        each = ceil_div(self.train_batch_size, replicas)
        largest = max(1, min(micro or each, each // accumulation))
        micro = max(size for size in range(1, largest + 1) if each % size == 0)
        return BatchShape(micro, each // micro, replicas, spare=each * replicas - self.train_batch_size)
