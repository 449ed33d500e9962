"""Refuse the keys of a training config that would have no effect."""

import logging
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from sgm.config import Config
from sgm.config.merging import COMMAND_LINE
from sgm.errors import UserError
from sgm.io.files import user_path
from sgm.runs.args import TrainArgs
from sgm.runs.folder import is_run
from sgm.training.differences import setting
from sgm.training.places import without_paths
from vae_modules.settings import COGVIDEOX_KEYS, OUR_KEYS, SAMPLING_KEYS
from vae_modules.weights.sources import is_weight_file

logger = logging.getLogger(__name__)

NO_LOSS = "torch.nn.Identity"  # in CogVideoX's published configs, which are for inference

_WEIGHT_CHOICE = tuple(TrainArgs().weight_choice)
_SCHEDULE = ("args.warmup", "args.lr_decay_style", "args.lr_decay_iters", "args.lr_decay_ratio")
_SAMPLING_HINTS = {
    "dtype": "Set the precision as deepspeed.bf16.enabled",
    "size": "Set data.params.size",
    "fps": "Set data.params.fps",
    "frames": "Set data.params.num_frames",
    "input": "Set args.train_data",
    "output": "Set args.save",
    "dry_run": "args.train_iters=0 tries a config",
}


def idle_keys(config: Config) -> dict[str, str]:
    """Why each such key would do nothing, and what to type. It needs CogVideoX's keys still in `config`."""
    found = (*_of_other_programs(config), *_not_offered(config), *_overruled(config), *_never_read(config))
    return {key: reason for key, reason in found if config.get(key) is not None}


def refuse_idle_keys(idle: dict[str, str], config: dict[str, Any], resumed: dict[str, Any] | None) -> None:
    """Raise a `UserError` for `idle_keys`, except those with which the `resumed` config has trained."""
    old, new = without_paths(resumed), without_paths(config)
    refused = [key for key in idle if old is None or setting(old, key) != setting(new, key)]
    if refused:
        lines = (f"{key}: {idle[key]}." for key in refused)
        raise UserError("\n  ".join(["Training would make no use of these keys:", *lines]))
    if idle:
        logger.info("As in the run so far, these keys do nothing: %s.", ", ".join(idle))


def _of_other_programs(config: Config) -> Iterator[tuple[str, str]]:
    """A file may serve other programs too. A command line serves only this one."""
    used = {option.name for option in fields(TrainArgs)}
    if not (config.get("args.load") or config.get("args.teacher")):
        used -= {*_WEIGHT_CHOICE}
    for name in SAMPLING_KEYS:
        if name in used or config.origin(f"args.{name}") != COMMAND_LINE:
            continue
        if name in _WEIGHT_CHOICE:
            yield f"args.{name}", "it chooses among the weights of args.load or args.teacher. Remove it"
        else:
            yield f"args.{name}", f"it is for sample_video.py. {_SAMPLING_HINTS.get(name, 'Remove it')}"

    is_cogvideox = config.get("model.first_stage_config") is not None
    for key in (f"{section}.{name}" for section, names in COGVIDEOX_KEYS.items() for name in names):
        if config.origin(key) == COMMAND_LINE or (key in OUR_KEYS and config.get(key) and not is_cogvideox):
            yield key, "it is CogVideoX's. " + (f"Use {OUR_KEYS[key]}" if key in OUR_KEYS else "Remove it")


def _not_offered(config: Config) -> Iterator[tuple[str, str]]:
    """A choice of weights that no model on this disk offers. A file's may be meant for another model."""
    names = (config.get(key) for key in ("args.load", "args.teacher"))
    paths = [user_path(str(name)) / str(config.get("args.subfolder") or "") for name in names if name]
    if not (paths and all(path.exists() for path in paths)):
        return
    if config.origin("args.ema") == COMMAND_LINE and not (config.get("args.ema") or any(map(is_run, paths))):
        yield "args.ema", "only a run has raw weights. Remove it"
    has_folder = not all(is_run(path) or is_weight_file(path) for path in paths)
    if config.origin("args.variant") == COMMAND_LINE and not has_folder:
        yield "args.variant", "only a diffusers folder has variants. Remove it"


def _overruled(config: Config) -> Iterator[tuple[str, str]]:
    """A later file may overrule a key of an earlier one. One file, or a command line, means both."""
    rulers = {
        "deepspeed.scheduler": _SCHEDULE,
        "data.params.buckets": ("data.params.num_frames", "data.params.size"),
    }
    if config.get("args.lr_decay_style") in ("linear", "constant"):
        rulers["args.lr_decay_style"] = ("args.lr_decay_ratio",)
    for ruler, keys in rulers.items():
        for key in keys:
            if config.get(ruler) and config.origin(key) in (COMMAND_LINE, config.origin(ruler)):
                yield key, f"{ruler} overrules it. Remove one of them"


def _of_distillation(config: Config) -> Iterator[tuple[str, str]]:
    names = ("student_width", "student_crop", "student_encoder_interval", "teacher_reuse", "teacher_pool")
    stated = [name for name in names if config.get(f"args.{name}") != getattr(TrainArgs, name)]
    if config.get("args.student") and "student_width" in stated:
        yield "args.student_width", "args.student overrules it. Remove one of them"
    if config.get("args.teacher_reuse") in (None, 1) and config.origin("args.teacher_pool") == COMMAND_LINE:
        yield "args.teacher_pool", "it needs args.teacher_reuse above 1"
    if not config.get("args.teacher"):
        yield from ((f"args.{name}", "it needs args.teacher") for name in stated)


def _never_read(config: Config) -> Iterator[tuple[str, str]]:
    yield "data.params.sources", "set args.train_data"
    yield "data.params.seed", "set args.seed"
    if config.get("args.refit_scale"):
        yield "model.scale_factor", "args.refit_scale replaces it. Set it to null"
    has_teacher = bool(config.get("args.teacher"))
    has_width = config.get("args.student_width") != TrainArgs.student_width
    yield from _of_distillation(config)
    for params in ("model.params", "model.first_stage_config.params"):
        if config.get("model.loss_config") and config.get(f"{params}.loss_config.target") != NO_LOSS:
            yield f"{params}.loss_config", "model.loss_config overrules it. Set one of them to null"
        weights = config.get("args.load") or config.get(f"{params}.ckpt_path")
        is_bare = bool(weights) and not has_teacher and is_weight_file(str(weights))
        if config.origin(f"{params}.latent_scale") == COMMAND_LINE and not is_bare:
            yield f"{params}.latent_scale", "only a bare weight file takes it. Set model.scale_factor"
        if has_teacher:
            yield f"{params}.ckpt_path", "a student starts from args.teacher and args.load. Set it to null"
        if config.get("args.student"):
            yield f"{params}.decoder_config", "args.student overrules it. Set one of them to null"
        if has_teacher and has_width and config.get(f"{params}.decoder_config"):
            yield "args.student_width", f"{params}.decoder_config overrules it. Set that to null"
