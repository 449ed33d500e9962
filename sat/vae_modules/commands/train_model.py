"""The model that a training config starts from: a new one, a loaded one, a student or a resumed one."""

import hashlib
import json
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from sgm.config import Config
from sgm.config.reading import read_file
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, real_path, user_path
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.training.experiment import setting
from sgm.training.fault_tolerance import differences
from sgm.training.places import without_paths
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.distillation import build_student
from vae_modules.loading import load_vae
from vae_modules.settings import Settings
from vae_modules.weights.family import AUTOENCODER, Params
from vae_modules.weights.registry import ForeignClassError
from vae_modules.weights.runs import as_taught, as_trained
from vae_modules.weights.sources import is_weight_file, open_source

_ENCODER, _DECODER, _REGULARIZER = _PARTS = ("encoder_config", "decoder_config", "regularizer_config")
# Of the params in the shipped configs/model.yaml. A copy is still the quick model, and an edited one is not.
_QUICK_DIGEST = "1ed81b40a731c9d4"


def stated_parts(config: Config) -> Params:
    """The networks' and the regulariser's blocks, without what only the quick model says of them.

    `--base configs/*.yaml` brings that model along, also where the user wants only the quick run's recipe.
    """
    section = "model.first_stage_config" if config.get("model.first_stage_config") else "model"
    is_quick = cache(_is_quick_model)

    def is_stated(part: str, key: str) -> bool:
        if not is_quick(config.origin(f"{section}.params.{part}.{key}")):
            return True
        follows_encoder = part == _DECODER and key != "target"  # the quick decoder's params are references
        return follows_encoder and is_stated(_ENCODER, key)

    parts: Params = {}
    for part in _PARTS:
        if block := config.get(f"{section}.params.{part}"):
            params = (block.get("params") or {}).items()
            stated = {name: value for name, value in params if is_stated(part, f"params.{name}")}
            if stated or is_stated(part, "target"):
                parts[part] = {"target": block["target"], "params": stated}
    return parts


def build_model(
    settings: Settings[TrainArgs], parts: Params, resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    """The model of `args.load` under the stated `parts`, or else that of the `model` section."""
    args, config = settings.args, settings.model.autoencoder
    if not (args.load or config):
        raise UserError(
            "There is no model to train. Give a config with a `model` section, as in "
            "`--base configs/*.yaml`, or set args.load to a model to fine-tune, or args.teacher to distil."
        )
    if args.decoder_only and not (args.load or resume or settings.model.params.get("ckpt_path")):
        raise UserError("args.decoder_only would freeze a random encoder. Set args.load to a trained model.")

    if resume:
        vae = _resume(settings, parts, resume, device)
    elif args.load:
        vae = _load(args.load, settings, parts, device, **args.weight_choice)
    else:
        vae = load_vae(None, device=device, plan=settings.plan, config=config)
    if settings.model.scale_factor is not None:
        vae.set_scaling_factor(settings.model.scale_factor)
    return vae


def load_teacher(
    settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder | None:
    """The frozen model of `args.teacher`, if that is set."""
    args = settings.args
    if args.teacher is None:
        return None
    if real_path(user_path(args.teacher)) == real_path(args.run_folder):
        raise UserError("args.teacher and args.save are one folder. Give the student a folder of its own.")
    load = partial(load_vae, args.teacher, **args.weight_choice)
    config = None
    if resume:
        config = as_taught(load(device="meta").architecture, resume.record())
    teacher = load(device=device, plan=settings.plan, config=config)
    if settings.model.scale_factor is not None:
        teacher.set_scaling_factor(settings.model.scale_factor)
    return teacher.requires_grad_(False)


def build_student_of(
    teacher: VideoAutoencoder, settings: Settings[TrainArgs], parts: Params, resume: Checkpoint | None
) -> VideoAutoencoder:
    """The teacher's encoder, with the decoder of `args.load`, or else the one that the config describes."""
    args = settings.args
    decoder = {_DECODER: parts[_DECODER]} if _DECODER in parts else {}
    if resume and _has_same_student(settings, resume):
        student = _resume(settings, decoder, resume, teacher.device)
        if settings.model.scale_factor is not None:
            student.set_scaling_factor(settings.model.scale_factor)
        return student

    _check_teachers_parts(teacher, parts)
    if not args.load:
        config = {"params": settings.model.params}
        config = as_trained(config, resume.record()["architecture"]) if resume else config
        return build_student(teacher, config["params"].get(_DECODER), args.student_width)
    source, choice = (resume.folder, {}) if resume else (args.load, args.weight_choice)
    start = _load_under(source, settings, decoder, teacher.device, **choice)
    student = build_student(teacher, start.architecture["params"][_DECODER])
    student.decoder.load_state_dict(start.decoder.state_dict())
    _check_width(student, teacher, args)
    return student


def _resume(
    settings: Settings[TrainArgs], parts: Params, checkpoint: Checkpoint, device: torch.device
) -> VideoAutoencoder:
    """The run's own model, or the changed one that the config describes, for `check_unchanged` to judge."""
    args = settings.args
    if _has_same_parts(settings, checkpoint):  # then nothing changes it, not even a new default
        with suppress(ForeignClassError):
            return load_vae(checkpoint.folder, device=device, plan=settings.plan)
        return _load_under(checkpoint.folder, settings, parts, device)
    if args.load and not (_has_networks(settings) and is_weight_file(args.load)):
        return _load_under(checkpoint.folder, settings, parts, device)
    params = {key: value for key, value in settings.model.params.items() if key != "ckpt_path"}
    record = checkpoint.record()
    config = as_trained({**(settings.model.autoencoder or {}), "params": params}, record["architecture"])
    vae = load_vae(None, device=device, plan=settings.plan, config=config)  # the trainer fills in the weights
    vae.latent_scale = LatentScale.from_record(record["latent_scale"])
    vae.source_config = record["source_config"]
    return vae


def _load(
    source: str, settings: Settings[TrainArgs], parts: Params, device: torch.device, **choice: Any
) -> VideoAutoencoder:
    """A file of weights has no architecture, so networks in the config stand for it."""
    if not (_has_networks(settings) and is_weight_file(source)):
        return _load_under(source, settings, parts, device, **choice)
    try:
        return load_vae(
            source, device=device, plan=settings.plan, config=settings.model.autoencoder, **choice
        )
    except UserError:
        if parts.keys() & {_ENCODER, _DECODER}:
            raise
    return _load_under(source, settings, parts, device, **choice)  # the quick model yields


def _load_under(
    source: PathLike, settings: Settings[TrainArgs], parts: Params, device: torch.device, **choice: Any
) -> VideoAutoencoder:
    """Load `source` with `parts` laid over its architecture. A param that they leave out is the source's."""
    load = partial(load_vae, source, device=device, plan=settings.plan, **choice)
    block = settings.model.autoencoder or {"target": AUTOENCODER}
    others = {key: value for key, value in settings.model.params.items() if key not in _PARTS}
    if not (parts or others) and block["target"] == AUTOENCODER:
        return load()
    try:
        saved = open_source(source, **choice).architecture()["params"]
    except ForeignClassError as error:  # only the user's config may name those classes
        saved = error.own_parts
        if not {*_PARTS} <= {*saved, *parts}:
            raise
    merged = {part: _laid_over(saved.get(part), parts.get(part)) for part in _PARTS}
    try:
        return load(config={"target": block["target"], "params": others | merged})
    except UserError as error:
        changes = [line for part in parts for line in differences(part, saved.get(part), merged[part])]
        if not changes:
            raise
        raise UserError(
            f"The `model` section does not fit {source}: {'; '.join(changes)}. To train that model as it is, "
            f"leave these keys out, or set {', '.join(parts)} to null.\n{error}"
        ) from error


def _laid_over(saved: Params | None, stated: Params | None) -> Params | None:
    if saved and stated and saved["target"] == stated["target"]:
        return {**saved, "params": (saved.get("params") or {}) | stated["params"]}
    return stated or saved


def _check_teachers_parts(teacher: VideoAutoencoder, parts: Params) -> None:
    architecture = teacher.architecture["params"]
    for part in (_ENCODER, _REGULARIZER):
        own = architecture[part]
        stated = _laid_over(own, parts.get(part))
        if changes := list(differences(part, own, stated)):
            raise UserError(
                f"A student keeps its teacher's {part}, but the config changes it: {'; '.join(changes)}. "
                f"Leave {part} out, or set it to null."
            )


def _check_width(student: VideoAutoencoder, teacher: VideoAutoencoder, args: TrainArgs) -> None:
    if args.student_width == TrainArgs.student_width:
        return
    if build_student(teacher, width=args.student_width).architecture != student.architecture:
        raise UserError(f"The decoder of {args.load} does not have this args.student_width. Leave that out.")


def _has_networks(settings: Settings[TrainArgs]) -> bool:
    return all(settings.model.params.get(part) for part in (_ENCODER, _DECODER))


def _has_same_parts(settings: Settings[TrainArgs], checkpoint: Checkpoint) -> bool:
    config = checkpoint.record()["config"]
    before = setting(config, "model.first_stage_config.params") or setting(config, "model.params") or {}
    old, new = without_paths(before), without_paths(settings.model.params)
    return all(old.get(part) == new.get(part) for part in _PARTS)


def _has_same_student(settings: Settings[TrainArgs], checkpoint: Checkpoint) -> bool:
    width = setting(checkpoint.record()["config"], "args.student_width")
    return float(width) == settings.args.student_width and _has_same_parts(settings, checkpoint)


def _is_quick_model(origin: str | None) -> bool:
    if origin is None or not Path(origin).is_file():
        return False
    text = json.dumps(setting(read_file(origin), "model.params"), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest().startswith(_QUICK_DIGEST)
