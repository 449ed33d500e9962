"""The command line that both commands share, and how they start and end.

A command is written as::

    def main() -> None:
        run_command(lambda: train(parse_command_line(CommandParser(description="..."))))
"""

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from sgm.config import Config, load_config
from sgm.config.merging import COMMAND_LINE
from sgm.errors import UserError
from sgm.parallel import distributed
from vae_modules.commands.console import Console
from vae_modules.commands.launchers import adopt_launcher
from vae_modules.commands.threads import thread_count

SECTIONS = ("args", "model", "data", "deepspeed", "plan")

_OVERRIDE = re.compile(r"[\w.-]+=")
_INTERRUPTED = 128 + signal.SIGINT


class CommandParser(argparse.ArgumentParser):
    """Takes `--base` and overrides. Any flag added to it sets the key of `args` with the flag's name."""

    def __init__(self, **options: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **options)
        self.add_argument(
            "--base",
            nargs="+",
            action="extend",
            metavar="YAML",
            help="config files, merged left to right; configs/... also finds the shipped ones",
        )
        self.add_argument(
            "overrides", nargs="*", metavar="dotted.key=value", help="settings that win over the files"
        )
        # deepspeed and torch.distributed.launch pass this, and set LOCAL_RANK too.
        self.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[:1].upper()}{message[1:]}. See --help.")


def parse_command_line(parser: CommandParser, argv: Sequence[str] | None = None) -> Config:
    """The files, then the overrides, then the flags that were given, as one config."""
    argv = sys.argv[1:] if argv is None else argv
    flags = vars(parser.parse_intermixed_args(argv))
    flags.pop("local_rank", None)
    after_base, elsewhere = flags.pop("base", []), flags.pop("overrides", [])
    for word in elsewhere:
        if not _OVERRIDE.match(word):
            parser.error(f"{word} is not a dotted.key=value override. Config files go after --base")
    names = [word for word in after_base if not _OVERRIDE.match(word) or Path(word).is_file()]
    overrides = {*after_base, *elsewhere} - {*names}

    config = load_config(names, [word for word in argv if word in overrides])
    config.check_sections(SECTIONS)
    if given := {name: value for name, value in flags.items() if value is not None}:
        config.merge({"args": given}, COMMAND_LINE)
    return config


def run_command(command: Callable[[], object]) -> None:
    """Run `command` as this process's program. A user's mistake or Ctrl-C ends it in a few lines."""
    console = Console()
    console.start_logging()
    adopt_launcher()
    if threads := thread_count():
        torch.set_num_threads(threads)
    if not distributed.is_under_torchrun() and os.environ.get("WORLD_SIZE", "1") == "1":
        # Unwind, so that half-written outputs are removed. A rank keeps the default action, since a
        # Python handler cannot run while it waits for a peer.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    try:
        command()
    except KeyboardInterrupt:
        _stop(console, "Interrupted.", _INTERRUPTED)
    except UserError as error:
        _stop(console, f"Error: {error}", 1)
    except torch.OutOfMemoryError:
        fix = "Set plan.memory when sampling; use smaller clips or more ranks when training."
        _stop(console, f"Error: The device ran out of memory. {fix}", 1)
    except Exception:
        # A rank that stops breaks its peers' collectives. They report its cause, not that symptom.
        if cause := console.failure_elsewhere():
            _stop(console, cause, 1)
        raise
    distributed.stop_distributed()


def _stop(console: Console, message: str, status: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    console.report_failure(message)
    if distributed.is_initialized():
        # An orderly exit tears the process group down, which can wait for peers that will never come.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
