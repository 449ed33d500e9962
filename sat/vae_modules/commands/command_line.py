"""The command line of both commands: `--base` files, overrides and flags, merged into one config."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from sgm.config import Config, load_config
from sgm.config.merging import COMMAND_LINE
from sgm.errors import UserError, spelling_options
from vae_modules.settings import SECTIONS

_OVERRIDE = re.compile(r"[\w.-]+=")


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
    """Merge the `--base` files, then the overrides, then the flags that were given, into one config."""
    argv = sys.argv[1:] if argv is None else argv
    flags = vars(parser.parse_intermixed_args(argv))
    flags.pop("local_rank", None)
    after_base = flags.pop("base", [])
    elsewhere = flags.pop("overrides", [])
    for word in elsewhere:
        if not _OVERRIDE.match(word):
            parser.error(f"{word} is not a dotted.key=value override. Config files go after --base")
    names = [word for word in after_base if not _OVERRIDE.match(word) or Path(word).is_file()]
    overrides = {*after_base, *elsewhere} - {*names}

    with spelling_options(lambda *_: "--base"):  # merging names no option but its `files`
        config = load_config(names, [word for word in argv if word in overrides])
        config.check_sections(SECTIONS)
        if given := {name: value for name, value in flags.items() if value is not None}:
            config.merge({"args": given}, COMMAND_LINE)
    return config
