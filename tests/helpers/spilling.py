"""Models that spill, and what their files hold."""

import os
import re

from tests.helpers.models import (
    cogvideox,
)
from vae_modules import Plan


def stated(text, row):
    """The bytes in a row of `describe_plan`."""
    return Plan(memory=re.search(rf"{row}: +(?:about )?(\S+)", text)[1]).memory_bytes


def file_bytes(stores):
    return sum(os.fstat(store._file.fileno()).st_size for store in stores)


def wide():
    """A model whose activations outweigh its weights and its workspace, at a size that a test can afford."""
    return cogvideox(ch=32, ch_mult=[1, 1], temporal_compress_times=2, norm_window=4).float()
