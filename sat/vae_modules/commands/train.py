"""`train_video_vae.py`: turn a config into a training job, and run it."""

import logging
import math
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from sgm.config import Config, instantiate_from_config, load_partial_from_config
from sgm.data import ClipDataset, synthetic
from sgm.data.video.frames import parse_rate
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.files import user_path
from sgm.metrics import LatentMeter
from sgm.parallel import start_distributed
from sgm.parallel.distributed import ensure_process_group, on_first_rank
from sgm.training.checkpoint import CLIPS_FOLDER, Checkpoint, CheckpointManager, find_checkpoint, is_run
from sgm.training.fault_tolerance import check_unchanged, fixed_settings, load_discriminator
from sgm.training.losses import AutoencoderLoss
from sgm.training.model import deterministic_cudnn
from sgm.training.optimizer import check_optimizer
from sgm.training.parts import check_parts
from sgm.training.run_data import check_data
from sgm.training.settings import DEFAULT_OPTIMIZER, DEFAULT_RATE, DeepSpeedSettings, TrainArgs
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands import VERSION
from vae_modules.commands.environment import keep_freed_memory
from vae_modules.commands.process import run_command
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.settings import (
    CommandParser,
    ModelSettings,
    Settings,
    parse_command_line,
    read_settings,
)
from vae_modules.distillation import build_student
from vae_modules.loading import load_vae
from vae_modules.weights.export import export_obstacle
from vae_modules.weights.registry import ForeignClassError
from vae_modules.weights.runs import as_trained, with_trained_encoder
from vae_modules.weights.sources import is_weight_file

logger = logging.getLogger(__name__)

_DESCRIPTION = """\
Train or fine-tune a video VAE, under python or torchrun. Start from `--base configs/*.yaml`, or a file of
configs/recipes/, and set args.train_data=[folder] and args.save=folder. args.load names a model to
fine-tune, and args.teacher one to distil. The same command run again resumes. docs/training.md lists
every key."""

# The target of a block that gives only params, or is absent.
_DEFAULT_TARGETS = {"data": "sgm.data.ClipDataset", "deepspeed.optimizer": DEFAULT_OPTIMIZER}
# Keys of SAT and DeepSpeed, for which the nearest valid key would mislead.
_ELSEWHERE = {
    "args.lr": "Set the rate as deepspeed.optimizer.params.lr.",
    "deepspeed.optimizer.type": f"Give a class as deepspeed.optimizer.target, such as {DEFAULT_OPTIMIZER}.",
    "deepspeed.scheduler.type": "Set args.warmup and args.lr_decay_style, or a PyTorch class as its target.",
}
_TRAINING_PACKAGES = ("deepspeed", "sat", "tensorboard")
_SYNTHETIC_CLIPS = {"train": 32, "valid": 4}
_SPARE_FRAMES = 16  # so that a clip can start at many places


def main(argv: Sequence[str] | None = None) -> None:
    """Run as this process's program. `argv` defaults to the process's own."""
    for library in ("DeepSpeed", "sat"):  # a filter, since each sets its logger's level on import
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)

    finished = False

    def command() -> None:
        nonlocal finished
        finished = train(read_command_line(argv))

    run_command(command)
    if not finished:
        sys.exit(128 + signal.SIGTERM)  # so that whatever follows in a script does not take it for done


def read_command_line(argv: Sequence[str] | None = None) -> Config:
    """The config that a command line describes."""
    parser = CommandParser(description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("--seed", type=int, metavar="N", help="fixes the initial weights, data and noise")
    return parse_command_line(parser, argv)


def train(config: Config) -> bool:
    """Run the job that `config` describes. Return whether it finished, rather than stopped on SIGTERM."""
    for key, fix in _ELSEWHERE.items():
        if config.get(key) is not None:
            raise UserError(f"In {config.origin(key)}: Unknown key {key}. {fix}")
    _fill_defaults(config)
    settings = read_settings(config, TrainArgs, SampleArgs)
    _warn_of_sampling_keys(config, settings.args)
    args, deepspeed = settings.args, config.section("deepspeed", DeepSpeedSettings)
    data = config.target("data") or {}
    for key in ("deepspeed.optimizer", "deepspeed.scheduler"):
        config.target(key)
    if sys.platform == "win32":
        raise UserError("Training does not run on Windows. Use WSL; sampling works as it is.")
    if missing := [name for name in _TRAINING_PACKAGES if find_spec(name) is None]:
        raise UserError(
            f"Training needs {', '.join(missing)}. Install halo-vae with its extra: halo-vae[train]."
        )

    device = start_distributed(args.timeout)
    if deepspeed.fp16.enabled and device.type != "cuda":
        raise UserError("deepspeed.fp16.enabled needs a CUDA device. Use deepspeed.bf16.enabled instead.")
    if device.type == "cpu":
        keep_freed_memory()
    ensure_process_group(device)
    check_optimizer(deepspeed, device)
    with closing(CheckpointManager(args.run_folder)) as run, deterministic_cudnn():
        resume = on_first_rank(run.find_resume_point)
        if resume and not resume.folder.is_dir():
            raise UserError(
                f"This machine cannot see {resume.folder}. args.save must be a folder that all share."
            )
        if resume and args.load:
            _check_same_source(args, resume)
        was_finished = resume is not None and resume.record()["progress"]["step"] >= args.train_iters
        torch.manual_seed(args.seed)
        teacher = _load_teacher(settings, resume, device)
        vae = _build_student(teacher, settings, resume) if teacher else _build_model(settings, resume, device)
        loss = _build_loss(settings.model)
        check_parts(vae, loss, args, deepspeed)
        if obstacle := export_obstacle(vae):
            logger.warning("This model will not export to any format. %s", obstacle)
        if resume:
            check_unchanged(fixed_settings(vae, loss, args, deepspeed, teacher), resume)
            on_first_rank(partial(check_data, args, config.to_dict(), resume))
        elif args.load_discriminator:
            load_discriminator(loss, _loaded_checkpoint(args))
        # Mistakes in the data show before the run's folder is made; the drawn clips need that folder.
        datasets = _datasets(data, args.train_data, args.valid_data, args.seed) if args.train_data else None
        on_first_rank(partial(run.claim, resume))
        if datasets is None:
            train_data, valid_data = on_first_rank(
                partial(_draw_clips, run.path / CLIPS_FOLDER, load_partial_from_config(data).keywords)
            )
            datasets = _datasets(data, train_data, args.valid_data or valid_data, args.seed)

        # DeepSpeed and SAT take many seconds to import, which a mistake above should not wait for.
        from sgm.training.trainer import Trainer

        fit = partial(_fit_latent_scale, vae) if settings.model.scale_factor is None else None
        trainer = Trainer(vae, loss, *datasets, args, deepspeed, run, resume, config.to_dict(), fit, teacher)
        finished = trainer.train()
    if was_finished:
        logger.warning(
            "Nothing was left to train: %s has already reached args.train_iters (%d). Raise that to go on, "
            "or set args.save to a new folder.",
            *(run.path, args.train_iters),
        )
    elif finished:
        logger.info("Done. Try it: %s --load %s --input VIDEO --output out.mp4", _sample_command(), run.path)
    return finished


def _fill_defaults(config: Config) -> None:
    for key, target in _DEFAULT_TARGETS.items():
        block = config.get(key) or {}
        if isinstance(block, dict) and "target" not in block:
            _set_default(config, f"{key}.target", target)
    params = config.get("deepspeed.optimizer.params") or {}
    is_default = config.get("deepspeed.optimizer.target") == DEFAULT_OPTIMIZER
    if is_default and isinstance(params, dict) and "lr" not in params:
        _set_default(config, "deepspeed.optimizer.params.lr", DEFAULT_RATE)


def _set_default(config: Config, key: str, value: Any) -> None:
    for name in reversed(key.split(".")):
        value = {name: value}
    config.merge(value, config.origin(key) or "the defaults")


def _warn_of_sampling_keys(config: Config, args: TrainArgs) -> None:
    used = {option.name for option in fields(TrainArgs)} - (
        set() if args.load or args.teacher else {"variant", "ema"}
    )
    keys = [f"args.{option.name}" for option in fields(SampleArgs) if option.name not in used]
    if given := [key for key in keys if config.get(key) is not None]:
        logger.warning(
            "Training makes no use of these keys of sample_video.py: %s. Its clips are set by data.params, "
            "and its precision by deepspeed.bf16.enabled.",
            ", ".join(given),
        )


def _build_model(
    settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder:
    """The model of `args.load`, or else of the `model` section. On a resume, the source is not read again."""
    args, config = settings.args, settings.model.autoencoder
    if not (args.load or config):
        raise UserError(
            "There is no model to train. Give a config with a `model` section, as in "
            "`--base configs/*.yaml`, or set args.load to a model to fine-tune, or args.teacher to distil."
        )
    if args.decoder_only and not (args.load or resume or settings.model.params.get("ckpt_path")):
        raise UserError("args.decoder_only would freeze a random encoder. Set args.load to a trained model.")

    load = partial(load_vae, device=device, plan=settings.plan, variant=args.variant, ema=args.ema)
    vae = None
    if args.load and (config is None or not is_weight_file(args.load)):
        # The source's own architecture wins, unless it names classes that only a config may name.
        with suppress(ForeignClassError) if config else nullcontext():
            source = resume.folder if resume else args.load
            vae = load(source)
            if config:
                logger.info("The architecture is that of %s, not the one in the `model` section.", source)
    if vae is None and resume:  # The trainer fills in the weights, once they are known to fit.
        params = {key: value for key, value in settings.model.params.items() if key != "ckpt_path"}
        vae = load(
            None, config=as_trained({**(config or {}), "params": params}, resume.record()["architecture"])
        )
    elif vae is None:
        vae = load(args.load or None, config=config)

    if resume:
        record = resume.record()
        vae.latent_scale = LatentScale.from_record(record["latent_scale"])
        vae.source_config = record["source_config"]
    if settings.model.scale_factor is not None:
        vae.set_scaling_factor(settings.model.scale_factor)
    return vae


def _load_teacher(
    settings: Settings[TrainArgs], resume: Checkpoint | None, device: torch.device
) -> VideoAutoencoder | None:
    args = settings.args
    if args.teacher is None:
        return None
    if user_path(args.teacher).resolve() == args.run_folder.resolve():
        raise UserError("args.teacher and args.save are one folder. Give the student a folder of its own.")
    load = partial(load_vae, args.teacher, variant=args.variant, ema=args.ema)
    config = None
    if resume:
        config = with_trained_encoder(load(device="meta").architecture, resume.record()["architecture"])
    teacher = load(device=device, plan=settings.plan, config=config)
    if settings.model.scale_factor is not None:  # a 3d-vae.pt has none of its own
        teacher.set_scaling_factor(settings.model.scale_factor)
    return teacher.requires_grad_(False)


def _build_student(
    teacher: VideoAutoencoder, settings: Settings[TrainArgs], resume: Checkpoint | None
) -> VideoAutoencoder:
    """The teacher's encoder, with the decoder of `args.load`, or else the one that the config describes."""
    args = settings.args
    if not args.load:
        config = {"params": settings.model.params}
        config = as_trained(config, resume.record()["architecture"]) if resume else config
        return build_student(teacher, config["params"].get("decoder_config"), args.student_width)
    start = load_vae(resume.folder if resume else args.load, variant=args.variant, ema=args.ema)
    student = build_student(teacher, start.architecture["params"]["decoder_config"])
    student.decoder.load_state_dict(start.decoder.state_dict())
    return student


def _loaded_checkpoint(args: TrainArgs) -> Checkpoint:
    if not (args.load and is_run(user_path(args.load))):
        raise UserError("args.load_discriminator needs args.load to name a run: only a run keeps one.")
    return find_checkpoint(user_path(args.load), for_training=True)


def _check_same_source(args: TrainArgs, resume: Checkpoint) -> None:
    before = resume.record()["config"].get("args", {}).get("load")
    source = user_path(str(args.load)).resolve()
    # SAT's users resume by pointing args.load at the run itself.
    if source not in (user_path(str(before)).resolve(), args.run_folder.resolve()):
        raise UserError(
            f"Cannot resume from {resume.folder}, since the config changes the model:\n"
            f"  args.load was {before} and is now {args.load}\n"
            "Restore this key, or set args.save to a new folder."
        )


def _fit_latent_scale(vae: VideoAutoencoder, latents: LatentMeter) -> None:
    vae.latent_scale = vae.latent_scale.fitted(latents.mean, latents.std)


def _build_loss(model: ModelSettings) -> AutoencoderLoss:
    config = model.loss_config or model.params.get("loss_config")
    # CogVideoX's published configs, which are for inference, have an Identity in the loss's place.
    if not config or config.get("target") == "torch.nn.Identity":
        return AutoencoderLoss()
    loss = instantiate_from_config(config)
    if not isinstance(loss, AutoencoderLoss):
        raise UserError(
            f"The loss {config['target']} is not an sgm.training.losses.AutoencoderLoss. Use that class or a "
            "subclass as model.loss_config.target; a pixel loss goes in its pixel_config."
        )
    return loss


def _datasets(
    config: dict[str, Any], train_data: list[str], valid_data: list[str], seed: int
) -> tuple[ClipDataset, ClipDataset]:
    train_set = instantiate_from_config(config, sources=train_data, seed=seed)
    if valid_data:
        return train_set, instantiate_from_config(config, sources=valid_data, seed=seed)
    logger.info("There is no args.valid_data, so validation takes clips from the training videos.")
    return train_set, train_set


def _draw_clips(folder: Path, data_params: dict[str, Any]) -> list[list[str]]:
    """Synthetic videos to train on and to validate on, long enough for the clips that the config asks for."""
    logger.info("There is no args.train_data, so training takes synthetic clips, drawn in %s.", folder)
    seconds = data_params.get("num_frames", 17) / float(parse_rate(data_params.get("fps") or synthetic.FPS))
    frames = math.ceil(seconds * synthetic.FPS) + _SPARE_FRAMES
    return [
        [str(path) for path in synthetic.write_clips(folder / name, count, seed, frames)]
        for seed, (name, count) in enumerate(_SYNTHETIC_CLIPS.items())
    ]


def _sample_command() -> str:
    """How this user starts the other command: as a checkout's script, or by its installed name."""
    script = Path(sys.argv[0])
    if script.name == "train_video_vae.py":
        return f"python {script.with_name('sample_video.py')}"
    return "sample-video"
