"""The `args` section of a run's config."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sgm.config.checks import check_at_least, check_setting
from sgm.errors import UserError
from sgm.io.files import user_path

TINY_STUDENTS = ("taesd", "taehv")
"""The values of `student` that name an architecture. Any other is a model to load."""

_MAX_TIMEOUT = 10**9  # a process group counts its deadlines in 64 bits of nanoseconds
# The options that convert the model of `load`, in their order, and whether the encoder must then train.
_CONVERSIONS = {"inflate_time": False, "alpha": True, "upscale": False}


@dataclass(frozen=True)
class ParamGroup:
    """An entry of `args.param_groups`: options for the parameters whose names fit a pattern in `match`."""

    match: list[str]
    frozen: bool | None = None
    lr: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        check_at_least(0, "args.param_groups", self, "lr", "weight_decay")
        check_setting(bool(self.match), "args.param_groups.match", self.match, "a pattern, or a list of them")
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
    student: str | None = None
    student_width: float = 0.25
    student_crop: int | None = None
    student_encoder_interval: int = 1
    teacher_reuse: int = 1
    teacher_pool: int = 64
    inflate_time: int | None = None
    alpha: bool = False
    upscale: int = 1
    decoder_only: bool = False
    latent_noise: float = 0.0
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
        check_at_least(0, "args", self, "seed", "num_workers", "train_iters")
        check_at_least(0, "args", self, "log_interval", "eval_interval", "save_interval")
        check_at_least(1, "args", self, "lr_decay_iters", "eval_iters", "keep_checkpoints")
        check_at_least(1, "args", self, "max_skipped_steps", "timeout")
        check_at_least(1, "args", self, "student_crop", "teacher_reuse", "teacher_pool")
        check_at_least(1, "args", self, "student_encoder_interval")
        check_setting(self.seed < 2**64, "args.seed", self.seed, "below 2**64")
        check_setting(
            self.timeout <= _MAX_TIMEOUT, "args.timeout", self.timeout, f"at most {_MAX_TIMEOUT} seconds"
        )
        check_setting(
            0 < self.student_width <= 1, "args.student_width", self.student_width, "a share, in (0, 1]"
        )
        check_setting(
            0 <= self.warmup <= 0.5, "args.warmup", self.warmup, "a share of the steps, from 0 to 0.5"
        )
        check_setting(
            0 <= self.latent_noise < math.inf, "args.latent_noise", self.latent_noise, "finite and at least 0"
        )
        check_setting(0 < self.lr_decay_ratio <= 1, "args.lr_decay_ratio", self.lr_decay_ratio, "in (0, 1]")
        check_setting(0 <= self.ema_decay < 1, "args.ema_decay", self.ema_decay, "in [0, 1); 0 turns it off")
        check_setting(
            self.lr_decay_style in ("cosine", "linear", "constant"),
            "args.lr_decay_style",
            self.lr_decay_style,
            "cosine, linear or constant",
        )
        check_setting(
            self.inflate_time in (None, 1, 2, 4), "args.inflate_time", self.inflate_time, "1, 2 or 4"
        )
        check_setting(self.upscale in (1, 2), "args.upscale", self.upscale, "2, or 1 to keep the size")
        self._check_student()
        self._check_conversions()

    def _check_student(self) -> None:
        if self.student is None:
            return
        if self.teacher is None:
            raise UserError("args.student needs a model to learn from. Set args.teacher.")
        if self.load:
            raise UserError("args.student and args.load both say where the student starts. Remove one.")

    def _check_conversions(self) -> None:
        for name in self.conversions:
            if self.teacher is not None:
                raise UserError(
                    f"args.{name} converts a model, and a student must match its teacher. Convert the "
                    "teacher in a run of its own, and give that run as args.teacher."
                )
            if not self.load:
                raise UserError(f"args.{name} converts a trained model. Set args.load to one.")
            if self.decoder_only and _CONVERSIONS[name]:
                raise UserError(
                    f"args.{name} gives the encoder new weights, which args.decoder_only would leave "
                    "untrained. Set args.decoder_only=false."
                )

    @property
    def conversions(self) -> dict[str, Any]:
        """The options that are set to convert the model of `load`, in the order in which they apply."""
        values = {name: getattr(self, name) for name in _CONVERSIONS}
        return {name: value for name, value in values.items() if value != getattr(TrainArgs, name)}

    @property
    def keeps_latents(self) -> bool:
        """Whether the encoder and the regulariser are frozen as a whole."""
        return self.decoder_only or self.teacher is not None or self.conversions.keys() == {"upscale"}

    @property
    def weight_choice(self) -> dict[str, Any]:
        """The arguments of `load_vae` that choose among a source's weights."""
        return {name: getattr(self, name) for name in ("variant", "revision", "subfolder", "ema")}

    @property
    def run_folder(self) -> Path:
        """`save`, or else `runs/<experiment_name>`."""
        return user_path(self.save) if self.save else Path("runs", self.experiment_name)
