"""Tiny models in float64, and their outputs and gradients."""

import functools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from sgm.config import instantiate_from_config
from sgm.inference import schedule
from sgm.kernels.backend import Method
from tests.helpers.reference import relative_error, tiny_diffusers_model
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder

EXACT = 1e-10


def cogvideox(**params):
    """For the options that diffusers lacks."""
    params = {"ch": 4, "ch_mult": [1, 2, 2], "num_res_blocks": 1, "z_channels": 2, "norm_groups": 2, **params}
    return random_model("vae_modules.cp_enc_dec.ContextParallel{}3D", params)


def seedvr(**params):
    """diffusers lacks the family."""
    sizes = {
        "block_out_channels": [4, 8, 8, 8],
        "layers_per_block": 1,
        "latent_channels": 4,
        "norm_groups": 2,
    }
    return random_model("vae_modules.seedvr.SeedVR{}", sizes | params)


def random_model(target, params, **decoder_params):
    torch.manual_seed(0)
    halves = [{"target": target.format(half), "params": params} for half in ("Encoder", "Decoder")]
    halves[1]["params"] = params | decoder_params
    vae = VideoAutoencoder(*halves).double().eval()
    for parameter in vae.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # some start at zero, which would hide faults
    return vae


OWN_OPTIONS = {
    "frame_norms": {"norm_window": "frame"},
    "clip_norms": {"norm_window": "clip"},
    "patched": {"ch_mult": [1, 2], "patch_size": [2, 2], "linear_shortcut": True, "norm_window": 4},
}


@functools.cache
def saved(name):
    """A picklable model, so that ranks need not import diffusers."""
    if name in OWN_OPTIONS:
        vae = cogvideox(**OWN_OPTIONS[name])
    elif name == "seedvr2":
        vae = seedvr()
    else:
        vae = load_vae(tiny_diffusers_model(name), torch.float64)
    return vae.architecture, vae.state_dict()


def restore(architecture, state, plan=None):
    vae = instantiate_from_config(architecture, plan=plan).double().eval()
    vae.load_state_dict(state)
    return vae


def model(name, plan=None):
    return restore(*saved(name), plan)


SPILL_HISTORY = {"resident_history": 0}
SPILL_ALL = {"resident_history": 0, "min_stage_size": 1, "slice_bytes": 2**17}
BY_CHUNKS = {"backward_by_chunks": True}


@contextmanager
def scheduled(**choices):
    """Impose choices that a budget would make only for a large model."""
    quickest = schedule._quickest

    def choose(work, *args):
        chosen = replace(quickest(work, *args), **choices)
        return replace(chosen, backward_by_chunks=chosen.backward_by_chunks and work.gradients)

    with mock.patch.object(schedule, "_quickest", choose):
        yield


def always_in_time(backend, weight, dtype, batch, outputs, slice_bytes):
    """A `Backend.method` that takes Winograd along time wherever it can, in tiles of every length."""
    return Method(dtype, min(4, max(2, outputs[0])) if weight.shape[2] == 3 else None)


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def weighted_sum(*tensors):
    """A loss whose gradient differs at every position."""
    return sum((tensor * noise(*tensor.shape, seed=7).to(tensor)).sum() for tensor in tensors)


def gradients(module):
    return {name: parameter.grad.clone() for name, parameter in module.named_parameters()}


def assert_same_gradients(ours, reference, tolerance=EXACT):
    assert ours.keys() == reference.keys()
    # A bias that a norm or a softmax cancels has a gradient of rounding errors alone.
    floor = 1e-4 * max(gradient.norm() for gradient in reference.values())
    for name, gradient in reference.items():
        assert (ours[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name


def assert_same(ours, reference, tolerance=EXACT):
    assert relative_error(ours, reference) <= tolerance
