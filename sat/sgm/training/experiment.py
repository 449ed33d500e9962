"""Tell a job that goes on with a run from a second experiment that was left with the first one's folder."""

import logging
from dataclasses import dataclass
from typing import Any, Self

from sgm.errors import UserError
from sgm.io.files import real_path, user_path
from sgm.runs.args import TINY_STUDENTS, TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.training.differences import differences, setting
from sgm.training.places import Place, is_at, place_of, without_paths
from sgm.training.resuming import refuse_changes
from sgm.training.run_data import DataRecord, source_names

logger = logging.getLogger(__name__)

_MODEL_SECTIONS = ("model", "model.first_stage_config")
_START_KEYS = ("args.load", "args.student")
_LOADING_KEYS = (
    *(f"args.{name}" for name in ("variant", "revision", "subfolder", "ema", "load_discriminator")),
    *(f"{block}.params.ignore_keys" for block in _MODEL_SECTIONS),
)
# What is learnt. A second experiment differs in these.
_AIM_KEYS = (
    "model.loss_config",
    *(f"{block}.params.loss_config" for block in _MODEL_SECTIONS),
    "data",
    "args.seed",
    "args.latent_noise",
    "args.param_groups",
)
# How it is learnt and scored. A run that has diverged, or that is extended, changes these.
_MEANS_KEYS = (
    "args.warmup",
    "args.lr_decay_style",
    "args.lr_decay_iters",
    "args.lr_decay_ratio",
    "args.ema_decay",
    "args.student_crop",
    "args.student_encoder_interval",
    "args.teacher_reuse",
    "args.teacher_pool",
    "args.eval_iters",
    "args.refit_scale",
    "model.scale_factor",
    "deepspeed.optimizer",
    "deepspeed.scheduler",
    "deepspeed.gradient_clipping",
    "deepspeed.bf16",
    "deepspeed.fp16",
    "deepspeed.train_batch_size",
    "deepspeed.train_micro_batch_size_per_gpu",
    "deepspeed.gradient_accumulation_steps",
)


@dataclass(frozen=True)
class StartingWeights:
    """The weights that a run started from. A resume does not read them again, so it must name the same.

    Attributes:
        weights: The place of `args.load`, `args.student` or the model's `ckpt_path`. None if random.
        options: The settings that were applied in loading them, by key.
    """

    weights: Place | None
    options: dict[str, Any]

    @classmethod
    def of(cls, config: dict[str, Any], args: TrainArgs, parts: dict[str, Any] | None) -> Self:
        """Those that `config` describes. `parts` is what it lays over the loaded architecture."""
        name = _weights_name(config)
        if name is None:
            return cls(None, {})
        options = {key: setting(config, key) for key in _LOADING_KEYS}
        if args.load and parts is not None:
            options["model.params"] = parts
        return cls(place_of(name, args.run_folder), without_paths(options))

    @classmethod
    def resumed(
        cls, config: dict[str, Any], args: TrainArgs, parts: dict[str, Any] | None, checkpoint: Checkpoint
    ) -> Self:
        """Those of the checkpoint's run. Raises `UserError` if `config` describes others."""
        record = checkpoint.record()
        run = args.run_folder
        saved = cls(**record["origin"]) if "origin" in record else cls.of(record["config"], args, None)
        name = _weights_name(config)
        if name and real_path(user_path(name)) == real_path(run):  # how SAT's users resume
            return saved
        is_same = is_at(name, saved.weights, run) if name and saved.weights else not (name or saved.weights)
        if not is_same:
            stated = (key for key in _START_KEYS if setting(config, key) or setting(record["config"], key))
            key = next(stated, "ckpt_path")
            refuse_changes([_moved(key, _weights_name(record["config"]), name)], checkpoint)
        ours = cls.of(config, args, parts).options
        shared = [key for key in ours if key in saved.options]
        refuse_changes(
            [line for key in shared for line in differences(key, saved.options[key], ours[key])], checkpoint
        )
        return saved


@dataclass(frozen=True)
class Change:
    """How a job differs from the one that wrote its checkpoint.

    Attributes:
        training: It trains otherwise, so it will not give the earlier models again.
        validation: It scores other clips, so its scores do not compare with the earlier ones.
    """

    training: bool = False
    validation: bool = False


def check_change(config: dict[str, Any], args: TrainArgs, checkpoint: Checkpoint) -> Change:
    """Refuse a job that may be meant as a new run, or whose settings no step is left to apply.

    Any other change is logged.
    """
    record = checkpoint.record()
    run = args.run_folder
    before = record["config"]
    step = record["progress"]["step"]
    data = DataRecord.read(checkpoint)
    aims = _changes(_AIM_KEYS, before, config)
    lines = aims + _changes(_MEANS_KEYS, before, config)
    moves = _changes(("data.params.path_column",), before, config)
    if not data.has_training_data(args):
        moves.append(_moved("args.train_data", source_names(before, "train_data"), args.train_data))
    if line := "; ".join(moves):
        if (data.train or step > 0) and not args.allow_new_data:
            raise UserError(
                f"{run} holds a run on other data: {line}. To train a new model, set args.save to a new "
                "folder. To go on with this one, on the new or moved data, set args.allow_new_data=true."
            )
        lines = list(dict.fromkeys(moves + lines))
    trains_otherwise = bool(lines)
    if not data.has_validation_data(args) and (data.valid or args.valid_data):
        lines.append(_moved("args.valid_data", source_names(before, "valid_data"), args.valid_data))

    listed = "; ".join(lines) or f"args.train_iters is {args.train_iters}"
    if step > args.train_iters or (lines and step == args.train_iters):
        raise UserError(
            f"{run} has already trained {step} steps, so none is left for these settings: {listed}. To train "
            "a new model, set args.save to a new folder. To go on with this one, set args.train_iters above "
            f"{step}."
        )
    if aims and not (args.save or args.allow_new_data):
        raise UserError(
            f"The default folder {run} holds another experiment: {'; '.join(aims)}. To train a new model, "
            f"set args.save to a new folder. To go on with that one in this way, set args.save={run}."
        )
    if lines:
        logger.warning(
            "The run in %s goes on with other settings, and step %d is kept: %s.", run, step, listed
        )
    other_clips = bool(_changes(("data", "args.eval_iters"), before, config))
    return Change(training=trains_otherwise, validation=other_clips or not data.has_validation_data(args))


def _changes(keys: tuple[str, ...], before: dict[str, Any], config: dict[str, Any]) -> list[str]:
    old, new = without_paths(before), without_paths(config)
    return [line for key in keys for line in differences(key, setting(old, key), setting(new, key))]


def _weights_name(config: dict[str, Any]) -> str | None:
    keys = ("args.load", *(f"{block}.params.ckpt_path" for block in _MODEL_SECTIONS))
    student = setting(config, "args.student")
    names = (None if student in TINY_STUDENTS else student, *(setting(config, key) for key in keys))
    return next((str(name) for name in names if name), None)


def _moved(key: str, old: Any, new: Any) -> str:
    line = f"{key} was {old or 'not set'} and is now {new or 'not set'}"
    return f"{line}, in another working directory" if old == new else line
