"""`train_video_vae.py`: turn a config into a training job, and run it."""

import logging
import math
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from sgm.config import Config, instantiate_from_config, load_partial_from_config
from sgm.data import synthetic
from sgm.data.video.frames import parse_rate
from sgm.errors import UserError
from sgm.io.files import user_path
from sgm.parallel import start_distributed
from sgm.parallel.distributed import ensure_process_group, on_first_rank
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import CLIPS_FOLDER, find_checkpoint, is_run
from sgm.training.checkpoint_manager import CheckpointManager
from sgm.training.experiment import Change, Origin, check_change
from sgm.training.fault_tolerance import check_unchanged, fixed_settings, load_discriminator
from sgm.training.losses import AutoencoderLoss
from sgm.training.model import deterministic_cudnn
from sgm.training.optimizer import check_optimizer
from sgm.training.parts import check_groups_apply, check_parts
from sgm.training.run_data import CLIP_DATASET, DataRecord, RunData, open_data
from sgm.training.settings import DEFAULT_OPTIMIZER, DEFAULT_RATE, DeepSpeedSettings
from vae_modules.commands import VERSION
from vae_modules.commands.command_line import CommandParser, parse_command_line
from vae_modules.commands.environment import keep_freed_memory
from vae_modules.commands.process import run_command
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.train_keys import NO_LOSS, idle_keys, refuse_idle_keys
from vae_modules.commands.train_model import build_model, build_student_of, load_teacher, stated_parts
from vae_modules.settings import ModelSettings, Settings, read_settings
from vae_modules.weights.export import export_obstacle
from vae_modules.weights.family import AUTOENCODER

logger = logging.getLogger(__name__)

_DESCRIPTION = """\
Train or fine-tune a video VAE, under python or torchrun. Start from `--base configs/*.yaml`, or a file of
configs/recipes/, and set args.train_data=[folder] and args.save=folder. args.load names a model to
fine-tune, and args.teacher one to distil. The same command run again resumes. docs/training.md lists
every key."""

# The target of a block that gives only params, or is absent.
_DEFAULT_TARGETS = {"data": CLIP_DATASET, "deepspeed.optimizer": DEFAULT_OPTIMIZER}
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
    parser.add_argument("--path-column", metavar="NAME", help="the manifests' column that holds the paths")
    parser.add_argument("--caption-column", metavar="NAME", help="their captions' column, if two could be")
    return parse_command_line(parser, argv)


def train(config: Config) -> bool:
    """Run the job that `config` describes. Return whether it finished, rather than stopped on SIGTERM."""
    for key, fix in _ELSEWHERE.items():
        if config.get(key) is not None:
            raise UserError(f"In {config.origin(key)}: Unknown key {key}. {fix}")
    _fill_defaults(config)
    idle = idle_keys(config)
    settings = read_settings(config, TrainArgs, SampleArgs)
    args, deepspeed = settings.args, config.section("deepspeed", DeepSpeedSettings)
    for key in ("data", "deepspeed.optimizer", "deepspeed.scheduler"):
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
        return _run(config, settings, deepspeed, idle, run, resume, device)


def _run(
    config: Config,
    settings: Settings[TrainArgs],
    deepspeed: DeepSpeedSettings,
    idle: dict[str, str],
    run: CheckpointManager,
    resume: Checkpoint | None,
    device: torch.device,
) -> bool:
    """Build the job and check it against the run so far, and only then write to the run's folder."""
    args = settings.args
    values = config.to_dict()
    record = resume.record() if resume else None
    step = record["progress"]["step"] if record else 0
    refuse_idle_keys(idle, values, record["config"] if record else None)
    parts = stated_parts(config)
    origin = Origin.resumed(values, args, parts, resume) if resume else Origin.of(values, args, parts)
    is_trained = origin.weights is not None or args.teacher is not None
    # A stored fine-tune that began on synthetic clips goes on with them.
    if is_trained and (resume is None or step == 0 or DataRecord.read(resume).train):
        _check_has_data(args)

    torch.manual_seed(args.seed)
    teacher = load_teacher(settings, resume, device)
    if teacher:
        vae = build_student_of(teacher, settings, parts, resume)
    else:
        vae = build_model(settings, parts, resume, device)
    loss = _build_loss(settings.model)
    check_parts(vae, loss, args, deepspeed)
    if obstacle := export_obstacle(vae):
        logger.warning("This model will not export to any format. %s", obstacle)

    change = Change()
    if resume:
        check_unchanged(fixed_settings(vae, loss, args, deepspeed, teacher), resume)
        change = on_first_rank(partial(check_change, values, args, resume))
    else:
        check_groups_apply(args)
        if args.load_discriminator:
            load_discriminator(loss, _loaded_checkpoint(args))
    data = _claim_with_data(run, resume, values["data"], args, is_trained)

    # DeepSpeed and SAT take many seconds to import, which a mistake above should not wait for.
    from sgm.training.trainer import Trainer

    finished = Trainer(vae, loss, data, args, deepspeed, run, resume, values, origin, change, teacher).train()
    if resume and step == args.train_iters:
        logger.info("Nothing was left to train: %s has finished. Raise args.train_iters to go on.", run.path)
    elif finished:
        logger.info("Done. Try it: %s --load %s --input VIDEO --output out.mp4", _sample_command(), run.path)
    return finished


def _claim_with_data(
    run: CheckpointManager,
    resume: Checkpoint | None,
    section: dict[str, Any],
    args: TrainArgs,
    is_trained: bool,
) -> RunData | None:
    """Mistakes in the data show before the run's folder is made. Drawn clips need that folder first."""
    data: RunData | None
    if args.train_data:
        data = open_data(section, args, DataRecord.continued(resume) if resume else None)
    elif is_trained and args.train_iters == 0:
        data = _validation_data(section, args)
    else:
        on_first_rank(partial(run.claim, resume))
        return _synthetic_data(section, args)
    on_first_rank(partial(run.claim, resume))
    return data


def _fill_defaults(config: Config) -> None:
    if config.get("model.params") and not (
        config.get("model.target") or config.get("model.first_stage_config")
    ):
        _set_default(config, "model.target", AUTOENCODER)
    for key, target in _DEFAULT_TARGETS.items():
        block = config.get(key) or {}
        if isinstance(block, dict) and "target" not in block:
            _set_default(config, f"{key}.target", target)
    for name in ("path_column", "caption_column"):  # flags of both commands
        if config.get("data.target") == _DEFAULT_TARGETS["data"] and (column := config.get(f"args.{name}")):
            _set_default(config, f"data.params.{name}", column)
            config.remove(f"args.{name}")
    params = config.get("deepspeed.optimizer.params") or {}
    is_default = config.get("deepspeed.optimizer.target") == DEFAULT_OPTIMIZER
    if is_default and isinstance(params, dict) and "lr" not in params:
        _set_default(config, "deepspeed.optimizer.params.lr", DEFAULT_RATE)


def _set_default(config: Config, key: str, value: Any) -> None:
    for name in reversed(key.split(".")):
        value = {name: value}
    config.merge(value, config.origin(key) or "the defaults")


def _check_has_data(args: TrainArgs) -> None:
    """Refuse to train or to measure a trained model without the videos for it."""
    if args.train_iters > 0 and not args.train_data:
        raise UserError(
            "There is no args.train_data, and synthetic clips would spoil a trained model. Set "
            "args.train_data to your videos."
        )
    if args.refit_scale and not (args.train_data or args.valid_data):
        raise UserError("args.refit_scale needs videos to measure on. Set args.valid_data.")


def _loaded_checkpoint(args: TrainArgs) -> Checkpoint:
    if not (args.load and is_run(user_path(args.load))):
        raise UserError("args.load_discriminator needs args.load to name a run: only a run keeps one.")
    return find_checkpoint(user_path(args.load), for_training=True)


def _build_loss(model: ModelSettings) -> AutoencoderLoss:
    config = model.loss_config or model.params.get("loss_config")
    if not config or config.get("target") == NO_LOSS:
        return AutoencoderLoss()
    loss = instantiate_from_config(config)
    if not isinstance(loss, AutoencoderLoss):
        raise UserError(
            f"The loss {config['target']} is not an sgm.training.losses.AutoencoderLoss. Use that class or a "
            "subclass as model.loss_config.target; a pixel loss goes in its pixel_config."
        )
    return loss


def _synthetic_data(section: dict[str, Any], args: TrainArgs) -> RunData:
    """The quick run's clips, drawn in its folder."""
    params = load_partial_from_config(section).keywords
    train, valid = on_first_rank(partial(_draw_clips, args.run_folder / CLIPS_FOLDER, params))
    build = partial(instantiate_from_config, section, seed=args.seed)
    return RunData(build(sources=train), build(sources=args.valid_data or valid), True, DataRecord.of(args))


def _validation_data(section: dict[str, Any], args: TrainArgs) -> RunData | None:
    """The data of a loaded model that takes no step."""
    if not args.valid_data:
        return None
    valid = instantiate_from_config(section, sources=args.valid_data, seed=args.seed)
    return RunData(valid, valid, True, DataRecord.of(args))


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
