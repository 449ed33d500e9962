"""A command that fails in the way its argument names."""

import logging
import os
import signal
import sys
import time

import torch.distributed as dist

from sgm.errors import UserError
from sgm.io.files import atomic_output
from vae_modules.commands.process import run_command


def every_rank():
    dist.init_process_group("gloo")
    logger = logging.getLogger("sgm.example")
    logger.info("A notice.")
    logger.warning("Shared.")
    logger.warning("From rank %d.", dist.get_rank())
    dist.barrier()
    raise UserError("A mistake.")


def one_rank():
    dist.init_process_group("gloo")
    # As in training, where SIGTERM only asks for a checkpoint: rank 0 lives to see its peer gone.
    signal.signal(signal.SIGTERM, lambda *_: None)
    dist.barrier()
    if dist.get_rank() == 1:
        raise UserError("A mistake.")
    dist.barrier()


def before_joining():
    if os.environ["RANK"] == "1":
        raise UserError("A mistake.")
    dist.init_process_group("gloo")


def interrupted():
    with atomic_output(sys.argv[2]) as partial:
        partial.write_text("half")
        signal.raise_signal(signal.Signals[sys.argv[3]])
        time.sleep(60)


if __name__ == "__main__":
    run_command(globals()[sys.argv[1]])
