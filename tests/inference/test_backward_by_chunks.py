"""The backward pass by chunks: its memory, its cost, and the callers that it serves."""

import re
import runpy
import sys
from collections import Counter

import pytest
import torch

from sgm.data import read_video, write_video
from tests.helpers.marks import full
from tests.helpers.memory import Watch, least_budget
from tests.helpers.models import (
    BY_CHUNKS,
    SPILL_ALL,
    SPILL_HISTORY,
    assert_same,
    assert_same_gradients,
    gradients,
    model,
    noise,
    scheduled,
    weighted_sum,
)
from tests.helpers.paths import ROOT
from tests.helpers.reference import diffusers_in_float64, tiny_diffusers_model
from tests.helpers.spilling import file_bytes, stated, wide
from vae_modules import Plan, accelerate


@pytest.mark.full
def test_only_the_result_grows_with_the_clip_and_the_budget_holds(tmp_path, files):
    vae, peaks = wide(), []
    for latents in (5, 11):
        z = noise(1, 2, latents, 24, 24).float().requires_grad_()

        def step(z=z):
            vae.zero_grad()
            vae.decode(z).mean().backward()

        vae.plan = Plan(memory=least_budget(vae, step, offload=tmp_path), offload=tmp_path)
        files.clear()
        with Watch() as watch:
            step()
        text = vae.describe_plan("decode", 2 * latents - 1, 48, 48, gradients=True)
        assert watch.peak <= stated(text, "Estimated peak") <= 1.01 * vae.plan.memory
        assert 0.4 * stated(text, "Disk") <= file_bytes(files) <= stated(text, "Disk")
        peaks.append(watch.peak)
    more_frames = 12 * 3 * 48 * 48 * 4
    assert peaks[1] - peaks[0] <= 4 * more_frames


def adaptive_step(vae, z):
    """As a GAN's step: two gradients of the last layer alone, and then all. Also counts each stage's runs."""
    runs = Counter()
    with vae.decoder.conv_in.register_forward_hook(lambda *_: runs.update(["body"])):
        y = vae.train().decode(z)
        losses = weighted_sum(y), y.square().sum()
        first, second = (torch.autograd.grad(loss, vae.last_layer, retain_graph=True)[0] for loss in losses)
        (losses[0] + first.norm() / second.norm() * losses[1]).backward()
    return gradients(vae.decoder), runs["body"]


@pytest.mark.parametrize("spilled", [{}, SPILL_ALL], ids=["on the device", "spilled"])
@pytest.mark.parametrize("name", ["patched", *full("cogvideox", "wan22")])
def test_it_costs_one_more_forward_pass_than_checkpointing_even_with_an_adaptive_weight(
    name, spilled, tmp_path
):
    def step():
        vae = model(name, Plan(chunk_frames=8, offload=tmp_path))
        vae.checkpoint_activations = True
        return adaptive_step(vae, noise(1, vae.latent_channels, 5, 2, 2))

    chunks, (expected, checkpointed_runs) = 2, step()
    with scheduled(**BY_CHUNKS, **spilled):
        ours, runs = step()
    assert_same_gradients(ours, expected)
    assert (checkpointed_runs, runs) == (2 * chunks, 3 * chunks)


def test_a_frozen_model_under_autocast_gives_the_latents_gradient():
    def gradient():
        vae = model("wan21", Plan(chunk_frames=4)).float().requires_grad_(False)
        z = noise(1, 4, 3, 2, 2).float().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            y = vae.decode(z)
        return torch.autograd.grad(weighted_sum(y), z)[0]

    expected = gradient()
    with scheduled(**BY_CHUNKS):
        assert_same(gradient(), expected, 1e-2)


@pytest.mark.parametrize("family", ["wan21", *full("cogvideox")])
def test_an_accelerated_vae_gives_the_gradients_of_diffusers(family, tmp_path):
    def backward(vae):
        z = noise(1, 4, 5, 2, 2).requires_grad_()
        vae.zero_grad()
        weighted_sum(vae.decode(z).sample).backward()
        return z.grad, gradients(vae.decoder)

    theirs, expected = tiny_diffusers_model(family).double(), backward(diffusers_in_float64(family))
    with scheduled(**BY_CHUNKS, **SPILL_HISTORY):
        ours = backward(accelerate(theirs, Plan(chunk_frames=8, offload=tmp_path)))
    assert_same(ours[0], expected[0])
    assert_same_gradients(ours[1], expected[1])


def test_the_example_brings_a_latent_closer_to_a_clip(tmp_path, monkeypatch, capsys):
    vae = model("wan21").float()
    vae.save_pretrained(tmp_path / "model")
    write_video(tmp_path / "in.mp4", noise(3, 14, 32, 32).float().tanh(), 24)
    z = noise(1, 4, 5, 4, 4).float().requires_grad_()
    vae.requires_grad_(False)
    budget = least_budget(vae, lambda: vae.decode(z), offload=tmp_path)
    paths = [str(tmp_path / name) for name in ("model", "in.mp4", "out.mp4")]
    monkeypatch.setattr(sys, "argv", ["", *paths, f"--memory={budget}", f"--offload={tmp_path}", "--steps=2"])
    runpy.run_path(ROOT / "examples" / "optimise_latent.py")
    printed = capsys.readouterr().out
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first
    assert "each chunk" in printed
    assert read_video(paths[2])[0].shape == (3, 14, 32, 32)
