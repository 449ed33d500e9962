"""`sample_video.py`: its flags, its help and its entry point.

PyTorch and the codecs are imported inside the functions, so that `--help` does not wait for them.
"""

import argparse
import io
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from sgm.errors import spelling_options
from vae_modules.commands import VERSION
from vae_modules.commands.sample_args import SampleArgs, as_flag

logger = logging.getLogger(__name__)

_USAGE = "%(prog)s --load MODEL --input PATH --output PATH [--task TASK] [options] [dotted.key=value ...]"
_DESCRIPTION = """\
Run a video VAE on files. Videos stream from file to file, so memory does not grow with their length
(unless the model's norm_window is `clip`).

tasks:
  reconstruct  video -> video through the model; prints PSNR (the default)
  encode       video -> .safetensors latent; run again, it encodes only what is missing or stale
  decode       latent (ours, musubi-tuner's, ComfyUI's, or a bare .pt or .safetensors tensor) -> video
  generate     seeded noise -> video; takes no input
  evaluate     videos -> a table that compares models and codecs; at --output, .md, .csv or .json
  export       model -> a diffusers folder, or a single file for ComfyUI and others; takes no input"""
_EPILOG = """\
config:
  --base YAML ...       config files, merged left to right; configs/... also finds the shipped ones
  dotted.key=value      settings that win over the files

plan (how to run; only tiles change the result):
  plan.time=N plan.height=N plan.width=N
                        ranks that share each video, under torchrun; the rest take other files
  plan.memory=6GiB      a rank's peak above the weights; chunks and slices are chosen to fit
  plan.offload=FOLDER   where to spill what does not fit (default: host memory on CUDA); false forbids it
  plan.chunk_frames=N   frames at a time
  plan.micro_batch=N    clips of one shape that encode runs together (default: 4)
  plan.tiles=N          overlapping tiles of N pixels: approximate, a last resort

examples:
  python sample_video.py --load runs/demo --input clip.mp4 --output out.mp4 --side-by-side
  python sample_video.py --load runs/demo --task decode --dry-run --size 1080x1920 --frames 241
  torchrun --nproc_per_node 4 sample_video.py --load runs/demo --task encode --input clips --output latents
  torchrun --nproc_per_node 2 sample_video.py --load runs/demo --input long.mp4 --output out.mp4 plan.time=2

Installed, the command is sample-video: torchrun --no-python --nproc_per_node 2 sample-video ...
Every flag is also a key of a config's `args` section: --side-by-side is args.side_by_side=true."""


def main(argv: Sequence[str] | None = None) -> None:
    """Run as this process's program. `argv` defaults to the process's own."""
    words = set(sys.argv[1:] if argv is None else argv)
    if words & {"-h", "--help"}:
        print(_help_text())
    elif "--version" in words:
        print(VERSION)
    else:
        from vae_modules.commands.process import run_command

        run_command(lambda: sample(argv))


@spelling_options(as_flag)
def sample(argv: Sequence[str] | None = None) -> None:
    """Do what a command line asks. A mistake in it raises `UserError`."""
    from sgm.config.merging import COMMAND_LINE
    from vae_modules.commands.command_line import CommandParser, parse_command_line
    from vae_modules.commands.sample_tasks import SampleCommand
    from vae_modules.settings import read_settings

    parser = CommandParser(add_help=False)
    _add_flags(parser)
    config = parse_command_line(parser, argv)
    settings = read_settings(config, SampleArgs)
    task = settings.args.task
    typed = {each.name for each in fields(SampleArgs) if config.origin(f"args.{each.name}") == COMMAND_LINE}
    settings.args.refuse_misleading(typed)
    if unused := settings.args.unused_flags() + (["plan"] if task == "export" and config.get("plan") else []):
        logger.warning("--task %s makes no use of %s.", task, ", ".join(unused))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    config_files = getattr(CommandParser(add_help=False).parse_known_args(argv)[0], "base", [])
    SampleCommand(settings, config_files, typed).run()


def _help_text() -> str:
    parser = argparse.ArgumentParser(
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=VERSION)
    _add_flags(parser)
    return parser.format_help().rstrip()


class _StoreOne(argparse.Action):
    """Keeps a flag's value, and refuses a second that differs."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        flag: str | None = None,
    ) -> None:
        if (earlier := getattr(namespace, self.dest, value)) != value:
            parser.error(f"{flag} takes one value, not {earlier} and {value}. Keep one")
        setattr(namespace, self.dest, value)


class _StoreAll(argparse.Action):
    """Keeps a flag's one value as it is, and several as a list."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        flag: str | None = None,
    ) -> None:
        if (earlier := getattr(namespace, self.dest, None)) is not None:
            value = [earlier, value] if isinstance(earlier, str) else [*earlier, value]
        setattr(namespace, self.dest, value)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    groups: dict[str | None, argparse._ActionsContainer] = {None: parser}
    for option in fields(SampleArgs):
        details = dict(option.metadata)
        title = details.pop("group")
        details.pop("tasks")
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if option.type in (bool, bool | None):
            details["action"] = "store_true" if option.default is False else argparse.BooleanOptionalAction
        else:
            details["action"] = _StoreAll if details.pop("repeats", False) else _StoreOne
            if option.default is not None:
                details["help"] += f" (default: {option.default})"
        groups[title].add_argument(as_flag(option.name), **details)
