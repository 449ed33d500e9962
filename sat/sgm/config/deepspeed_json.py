"""Translate a DeepSpeed JSON file into config sections. Each key is honoured, or refused by name."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import hjson

from sgm.config.reading import MAX_NESTING, read_text
from sgm.errors import UserError
from sgm.io.files import user_path

_AUTO = "auto"  # Hugging Face's mark for a value that the trainer's own settings decide

_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu")
_COPIED = (
    *_BATCH_SIZES,
    "gradient_accumulation_steps",
    "gradient_clipping",
    "bf16.enabled",
    "fp16.enabled",
    "fp16.loss_scale",
    "fp16.initial_scale_power",
    "fp16.loss_scale_window",
    "fp16.hysteresis",
    "fp16.min_loss_scale",
    "zero_optimization.stage",
    "zero_optimization.overlap_comm",
    "zero_optimization.contiguous_gradients",
    "zero_optimization.reduce_scatter",
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.allgather_bucket_size",
)
_CONFIG_KEYS = {
    **{key: f"deepspeed.{key}" for key in _COPIED},
    "bfloat16.enabled": "deepspeed.bf16.enabled",
    "steps_per_print": "args.log_interval",
    "wandb.enabled": "args.wandb",
}
# Keys that are honoured at one value only, which is what training always does.
_ONLY_VALUES = {
    "activation_checkpointing.contiguous_memory_optimization": False,
    "activation_checkpointing.cpu_checkpointing": False,
    "activation_checkpointing.partition_activations": False,
    "activation_checkpointing.profile": False,
    "activation_checkpointing.synchronize_checkpoint_boundary": False,
    "dump_state": False,
    "fp16.auto_cast": False,
    "fp16.consecutive_hysteresis": False,
    "gradient_predivide_factor": 1,
    "memory_breakdown": False,
    "optimizer.params.bias_correction": True,
    "optimizer.params.torch_adam": True,
    "prescale_gradients": False,
    "sparse_gradients": False,
    "tensorboard.enabled": True,
    "wall_clock_breakdown": False,
    "zero_allow_untested_optimizer": True,
    "zero_optimization.allgather_partitions": True,
    "zero_optimization.cpu_offload": False,
    "zero_optimization.offload_optimizer.device": "none",
    "zero_optimization.offload_param.device": "none",
    "zero_optimization.round_robin_gradients": False,
}
# As in DeepSpeed, these do nothing below stage 3.
_STAGE_3 = ("zero_optimization.stage3_", "zero_optimization.sub_group_size")
_INSTEAD = {
    "activation_checkpointing": "set args.checkpoint_activations",
    "scheduler": "set args.warmup and args.lr_decay_style",
    "tensorboard": "the events are always in the run's folder",
    "wandb": "set W&B's environment variables",
}

_OPTIMIZERS = {name.lower(): name for name in ("Adam", "AdamW", "Adagrad", "RAdam", "RMSprop", "SGD")}
_ADAM_DEFAULTS = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.0}  # FusedAdam's


def read_deepspeed_json(path: str) -> dict[str, Any]:
    """Read a DeepSpeed config file.

    Returns:
        The `deepspeed` and `args` sections that it stands for, to merge over earlier files.

    Raises:
        UserError: The file cannot be read, or has keys that training cannot honour. All of them are named.
    """
    stated = dict(_leaves(_parse(path)))
    settings = _optimizer(stated, path) | _displaced(stated)
    refused = []
    for key, value in stated.items():
        if value == _AUTO or key.startswith(_STAGE_3):
            continue
        if key in _CONFIG_KEYS:
            settings[_CONFIG_KEYS[key]] = value
        elif key in _ONLY_VALUES:
            if value != _ONLY_VALUES[key]:
                refused.append(f"{key}: only {json.dumps(_ONLY_VALUES[key])} is supported")
        elif not (key.endswith(".enabled") and value is False):
            refused.append(f"{key}: {_INSTEAD.get(key.partition('.')[0], 'training has no such setting')}")
    if refused:
        raise UserError("\n  ".join([f"Remove these keys from {path}, which cannot be honoured:", *refused]))
    return _nested(settings)


def _parse(path: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise UserError(f"{path} gives the key {twice[0]} twice. Keep one.")
        return dict(pairs)

    try:
        # DeepSpeed's own parser, which allows comments and trailing commas.
        document = hjson.loads(read_text(user_path(path)), object_pairs_hook=unique)
    except UserError:
        raise
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
    except (ValueError, ArithmeticError, IndexError, RecursionError) as error:  # cut short, or past a limit
        raise UserError(f"{path} is not valid JSON. Check that it is whole.") from error
    if not (isinstance(document, dict) and document):
        raise UserError(f'{path} is not a DeepSpeed config. It should hold keys such as "train_batch_size".')
    return document


def _leaves(block: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its dotted key. Of a block that is switched off, only the switch counts."""
    for switch, off in (("enabled", False), ("device", "none")):
        if prefix and block.get(switch) == off:
            block = {switch: off}
    for name, value in block.items():
        if isinstance(value, dict) and prefix.count(".") < MAX_NESTING:
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _displaced(stated: dict[str, Any]) -> dict[str, Any]:
    """Resets for the earlier files' keys that would overrule this file's batch or precision."""
    resets: dict[str, Any] = {}
    if any(stated.get(key, _AUTO) != _AUTO for key in _BATCH_SIZES):
        resets |= dict.fromkeys(_BATCH_SIZES) | {"gradient_accumulation_steps": 1}
    if any(stated.get(f"{name}.enabled") is True for name in ("bf16", "bfloat16", "fp16")):
        resets |= {"bf16.enabled": False, "fp16.enabled": False}
    return {f"deepspeed.{key}": value for key, value in resets.items()}


def _optimizer(stated: dict[str, Any], path: str) -> dict[str, Any]:
    """Take the optimizer's keys out of `stated`, and return them as a PyTorch `target` and its `params`."""
    prefix = "optimizer.params."
    keys = [key for key in stated if key.startswith(prefix) and key not in _ONLY_VALUES]
    params = {key.removeprefix(prefix): stated.pop(key) for key in keys}
    kind = stated.pop("optimizer.type", None)
    if kind is None and not params:
        return {}
    if (name := _OPTIMIZERS.get(str(kind).lower())) is None:
        raise UserError(
            f"In {path}, optimizer.type is {json.dumps(kind)}. Give one of "
            f"{', '.join(_OPTIMIZERS.values())}, or remove the block and name any class as "
            "deepspeed.optimizer.target."
        )
    if name in ("Adam", "AdamW"):
        # DeepSpeed's "Adam" decouples its weight decay unless told not to.
        name = "AdamW" if params.pop("adam_w_mode", True) or name == "AdamW" else "Adam"
        params = _ADAM_DEFAULTS | params
    settings = {f"deepspeed.{prefix}{key}": value for key, value in params.items() if value != _AUTO}
    return {"deepspeed.optimizer.target": f"torch.optim.{name}", **settings}


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        block = sections
        *parents, name = key.split(".", 3)
        for parent in parents:
            block = block.setdefault(parent, {})
        block[name] = value
    return sections
