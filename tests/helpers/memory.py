"""Watching live tensors, and finding the least budget."""

import itertools
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from sgm.errors import UserError
from sgm.inference import recovery
from sgm.inference.memory import estimate
from sgm.testing import LiveBytes
from vae_modules import Plan
from vae_modules.autoencoder import VideoAutoencoder


class Watch(LiveBytes):
    """The peak of the storage allocated inside it, and the largest tensor that each operator met."""

    def __init__(self):
        super().__init__()
        self.largest = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(operator, types, args, kwargs)
        if not operator.is_view and not re.search("empty|new_", str(operator)):
            sizes = (leaf.numel() for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf))
            self.largest[operator] = max([self.largest.get(operator, 0), *sizes])
        return result


def least_budget(vae, run, **plan):
    vae.plan = Plan(memory=1, **plan)
    with pytest.raises(UserError, match=r"more ranks .* tiles") as refusal, Watch() as watch:
        run()
    assert watch.peak == 0 or vae.grid.size > 1  # ranks first compare their weights
    return Plan(memory=re.search(r"least that would do is (\S+)\. ", str(refusal.value))[1]).memory_bytes


FULL_SIZE = {
    "cogvideox": ("cp_enc_dec.ContextParallelEncoder3D", "cp_enc_dec.ContextParallelDecoder3D"),
    "wan": ("wan.WanEncoder", "wan.WanDecoder"),
    "image": ("image_vae.ImageEncoder", "image_vae.ImageDecoder"),
}


def full_size(family):
    with torch.device("meta"):
        return VideoAutoencoder(*({"target": f"vae_modules.{name}"} for name in FULL_SIZE[family])).bfloat16()


@contextmanager
def running_out(network, at):
    """The device runs out once, in the last layer's run number `at`. Yields each plan's estimate."""
    peaks = []
    runs = itertools.count(1)
    schedule_of = recovery.schedule_of

    def noting(call, budget):
        schedule = schedule_of(call, budget)
        peaks.append(estimate(call.own_work, schedule, call.plan).device)
        return schedule

    def fail(*_):
        if next(runs) == at:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with network.conv_out.register_forward_pre_hook(fail), mock.patch.object(recovery, "schedule_of", noting):
        yield peaks
