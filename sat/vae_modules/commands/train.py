"""`train_video_vae.py`: its flags and its entry point. `vae_modules.train` does the work."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sgm.config import Config
from sgm.parallel.distributed import stop_distributed
from vae_modules.commands import VERSION
from vae_modules.commands.command_line import CommandParser, parse_command_line
from vae_modules.commands.environment import keep_freed_memory
from vae_modules.commands.process import run_command
from vae_modules.training.job import train

logger = logging.getLogger(__name__)

_DESCRIPTION = """\
Train or fine-tune a video VAE, under python or torchrun. Start from `--base configs/*.yaml`, or a file of
configs/recipes/, and set args.train_data=[folder] and args.save=folder. args.load names a model to
fine-tune, and args.teacher one to distil. The same command run again resumes. docs/training.md lists
every key."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run as this process's program. `argv` defaults to the process's own."""
    run_command(lambda: _train(read_command_line(argv)))


def read_command_line(argv: Sequence[str] | None = None) -> Config:
    """The config that a command line describes."""
    parser = CommandParser(description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=VERSION)
    parser.add_argument("--seed", type=int, metavar="N", help="fixes the initial weights, data and noise")
    parser.add_argument("--path-column", metavar="NAME", help="the manifests' column that holds the paths")
    parser.add_argument("--caption-column", metavar="NAME", help="their captions' column, if two could be")
    return parse_command_line(parser, argv)


def _train(config: Config) -> None:
    if not torch.cuda.is_available():
        keep_freed_memory()
    try:
        result = train(config)
    except SystemExit:  # all ranks have stopped together, on SIGTERM
        stop_distributed()
        raise
    if result.step != result.resumed_from:
        logger.info(
            "Done. Try it: %s --load %s --input VIDEO --output out/", _sample_command(), result.folder
        )


def _sample_command() -> str:
    """How this user starts the other command: as a checkout's script, or by its installed name."""
    script = Path(sys.argv[0])
    if script.name == "train_video_vae.py":
        return f"python {script.with_name('sample_video.py')}"
    return "sample-video"
