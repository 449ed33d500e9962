"""The model that a training config starts from: new, loaded, converted, a student or resumed."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import PathLike, real_path, user_path
from sgm.runs.args import TINY_STUDENTS, TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.training.differences import differences, setting
from sgm.training.places import without_paths
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.conversions.alpha import add_alpha
from vae_modules.conversions.inflation import inflate
from vae_modules.conversions.upscaling import upscale_decoder
from vae_modules.distillation import build_student, student_from
from vae_modules.loading import load_vae
from vae_modules.tiny import TinyDecoder
from vae_modules.training.config import TrainSettings
from vae_modules.training.stated_parts import DECODER, ENCODER, PARTS, REGULARIZER
from vae_modules.weights.family import AUTOENCODER, Params
from vae_modules.weights.registry import ForeignClassError
from vae_modules.weights.runs import as_taught, as_trained
from vae_modules.weights.sources import is_weight_file, open_source

# For each of `TrainArgs.conversions`: from a model and the option's value to the new model.
_CONVERSIONS: dict[str, Callable[[VideoAutoencoder, Any], VideoAutoencoder]] = {
    "inflate_time": inflate,
    "alpha": lambda vae, _: add_alpha(vae),
    "upscale": lambda vae, _: upscale_decoder(vae),
}


def build_models(
    settings: TrainSettings, resume: Checkpoint | None, device: torch.device
) -> tuple[VideoAutoencoder, VideoAutoencoder | None]:
    """The model to train, and the frozen model of `args.teacher` if that is set."""
    args = settings.args
    teacher = None
    if args.teacher is None:
        vae = _build_model(settings, resume, device)
    else:
        teacher = _with_stated_scale(_load_teacher(args.teacher, settings, resume, device), settings)
        vae = _build_student(teacher, settings, resume)
    if args.refit_scale and isinstance(vae.decoder, TinyDecoder) and vae.decoder.scale != LatentScale():
        raise UserError(
            "This tiny decoder reads the latents under a scale that args.refit_scale would replace, and then "
            "it would not export. Refit its teacher in a run of its own, and distil that."
        )
    return _with_stated_scale(vae, settings), teacher


def _with_stated_scale(vae: VideoAutoencoder, settings: TrainSettings) -> VideoAutoencoder:
    if settings.model.scale_factor is not None:
        vae.set_scaling_factor(settings.model.scale_factor)
    return vae


def _build_model(
    settings: TrainSettings, resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    """The model of `args.load` under the stated parts, or else that of the `model` section."""
    args = settings.args
    config = settings.model.autoencoder
    if not (args.load or config):
        raise UserError(
            "There is no model to train. Give a config with a `model` section, as in "
            "`--base configs/*.yaml`, or set args.load to a model to fine-tune, or args.teacher to distil."
        )
    if args.decoder_only and not (args.load or resume or settings.model.params.get("ckpt_path")):
        raise UserError("args.decoder_only would freeze a random encoder. Set args.load to a trained model.")

    if resume:
        return _resume(settings, settings.parts, resume, device)
    if args.load:
        return _converted(_load(args.load, settings, settings.parts, device, **args.weight_choice), args)
    return load_vae(None, device=device, plan=settings.plan, config=config)


def _converted(vae: VideoAutoencoder, args: TrainArgs) -> VideoAutoencoder:
    for name, value in args.conversions.items():
        try:
            vae = _CONVERSIONS[name](vae, value)
        except UserError as error:
            undo = f"args.{name}={json.dumps(getattr(TrainArgs, name))}"
            if args.keeps_latents and not args.decoder_only:  # the conversion is what froze the encoder
                undo += " args.decoder_only=true"
            raise UserError(
                f"args.{name} does not apply to {args.load}. {error} To train it as it is, set {undo}."
            ) from error
    return vae


def _load_teacher(
    source: str, settings: TrainSettings, resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    args = settings.args
    if real_path(user_path(source)) == real_path(args.run_folder):
        raise UserError("args.teacher and args.save are one folder. Give the student a folder of its own.")
    load = partial(load_vae, source, **args.weight_choice)
    if not resume:
        return load(device=device, plan=settings.plan).requires_grad_(False)
    config = as_taught(load(device="meta").architecture, resume.record())
    # Built apart from its file, whose header a run of format 1 did not follow.
    teacher = load_vae(None, device="meta", plan=settings.plan, config=config)
    open_source(source, **args.weight_choice).load_into(teacher, device=device)
    return teacher.requires_grad_(False)


def _build_student(
    teacher: VideoAutoencoder, settings: TrainSettings, resume: Checkpoint | None
) -> VideoAutoencoder:
    """The teacher's encoder, with the decoder of `args.student`, of `args.load` or else of the config."""
    args = settings.args
    parts = settings.parts
    decoder = {DECODER: parts[DECODER]} if DECODER in parts else {}
    if resume and _has_same_student(settings, resume):
        return _resume(settings, decoder, resume, teacher.device)

    _check_teachers_parts(teacher, parts)
    if args.student in TINY_STUDENTS:
        return build_student(teacher, args.student)
    if args.student:
        return student_from(teacher, _load_tiny(args.student, teacher.device))
    if not args.load:
        config = {"params": settings.model.params}
        config = as_trained(config, resume.record()["architecture"]) if resume else config
        return build_student(teacher, config["params"].get(DECODER), args.student_width)
    if resume:
        start = _load_under(resume.folder, settings, decoder, teacher.device)
    else:
        start = _load_under(args.load, settings, decoder, teacher.device, **args.weight_choice)
    student = student_from(teacher, start)
    _check_width(student, teacher, args)
    return student


def _load_tiny(source: str, device: torch.device) -> VideoAutoencoder:
    choices = f"args.student takes {', '.join(TINY_STUDENTS)}, or such a model to start from"
    try:
        start = load_vae(source, device=device)
    except UserError as error:
        raise UserError(f"{choices}. {error}") from error
    if not isinstance(start.decoder, TinyDecoder):
        raise UserError(f"{choices}, and {source} is neither. To start from its decoder, set args.load.")
    return start


def _resume(
    settings: TrainSettings, parts: Params, checkpoint: Checkpoint, device: torch.device
) -> VideoAutoencoder:
    """The run's own model, or the changed one that the config describes, for `check_unchanged` to judge."""
    args = settings.args
    if _has_same_parts(settings, checkpoint):  # then nothing changes it, not even a new default
        with suppress(ForeignClassError):
            return load_vae(checkpoint.folder, device=device, plan=settings.plan)
        if not (args.load and args.conversions):
            return _load_under(checkpoint.folder, settings, parts, device)
    if args.load and args.conversions:  # the config describes the model as it was before them
        vae = _converted(_load(args.load, settings, parts, device, **args.weight_choice), args)
        vae.latent_scale = open_source(checkpoint.folder).latent_scale
        return vae
    if args.load and not (_has_networks(settings) and is_weight_file(args.load)):
        return _load_under(checkpoint.folder, settings, parts, device)
    params = {key: value for key, value in settings.model.params.items() if key != "ckpt_path"}
    saved = open_source(checkpoint.folder)
    config = saved.complete({**(settings.model.autoencoder or {}), "params": params})
    vae = load_vae(None, device=device, plan=settings.plan, config=config)  # the trainer fills in the weights
    vae.latent_scale = saved.latent_scale
    vae.source_config = saved.diffusers_config
    return vae


def _load(
    source: str, settings: TrainSettings, parts: Params, device: torch.device, **choice: Any
) -> VideoAutoencoder:
    """A file of weights has no architecture, so networks in the config stand for it."""
    if not (_has_networks(settings) and is_weight_file(source)):
        return _load_under(source, settings, parts, device, **choice)
    try:
        return load_vae(
            source, device=device, plan=settings.plan, config=settings.model.autoencoder, **choice
        )
    except UserError:
        if parts.keys() & {ENCODER, DECODER}:
            raise
    return _load_under(source, settings, parts, device, **choice)  # the quick model yields


def _load_under(
    source: PathLike, settings: TrainSettings, parts: Params, device: torch.device, **choice: Any
) -> VideoAutoencoder:
    """Load `source` with `parts` laid over its architecture. A param that they leave out is the source's."""
    load = partial(load_vae, source, device=device, plan=settings.plan, **choice)
    block = settings.model.autoencoder or {"target": AUTOENCODER}
    others = {key: value for key, value in settings.model.params.items() if key not in PARTS}
    if not (parts or others) and block["target"] == AUTOENCODER:
        return load()
    try:
        saved = open_source(source, **choice).architecture()["params"]
    except ForeignClassError as error:  # only the user's config may name those classes
        saved = error.own_parts
        if not {*PARTS} <= {*saved, *parts}:
            raise
    merged = {part: _laid_over(saved.get(part), parts.get(part)) for part in PARTS}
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
    for part in (ENCODER, REGULARIZER):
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


def _has_networks(settings: TrainSettings) -> bool:
    return all(settings.model.params.get(part) for part in (ENCODER, DECODER))


def _has_same_parts(settings: TrainSettings, checkpoint: Checkpoint) -> bool:
    config = checkpoint.record()["config"]
    before = setting(config, "model.first_stage_config.params") or setting(config, "model.params") or {}
    old, new = without_paths(before), without_paths(settings.model.params)
    return all(old.get(part) == new.get(part) for part in PARTS)


def _has_same_student(settings: TrainSettings, checkpoint: Checkpoint) -> bool:
    config = checkpoint.record()["config"]
    args = settings.args
    student = setting(config, "args.student")
    # `StartingWeights` has compared the places of two files.
    is_same = student == args.student or not {student, args.student} & {None, *TINY_STUDENTS}
    has_width = float(setting(config, "args.student_width")) == args.student_width
    return is_same and has_width and _has_same_parts(settings, checkpoint)
