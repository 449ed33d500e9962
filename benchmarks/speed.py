"""One process against diffusers: encoding, decoding and a training step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import Run, errors, medians, seconds_within
from benchmarks.setting import Setting
from sgm.kernels.cost import cpu_rates
from sgm.training.repeatability import deterministic_cudnn
from vae_modules.autoencoder import VideoAutoencoder

EMULATED_SIZE = (1, 16, 16)
PATIENCE = 5  # how many of our runs an emulated peer gets to finish one


def peer_is_emulated(setting: Setting) -> bool:
    """Without bfloat16 instructions, PyTorch's convolution is hundreds of times slower than in float32."""
    if setting.device != "cpu" or setting.dtype == torch.float32:
        return False
    return not (
        cpu_rates(setting.dtype) and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )  # it may be held back


def peer_run(setting: Setting, task: str, peer: Any) -> Run:
    if task == "train":
        return partial(_peer_step, peer.train(), setting.video())
    return partial(call_peer, peer, task, task_input(setting, task))


def task_input(setting: Setting, task: str) -> Tensor:
    return setting.latent() if task == "decode" else setting.video()


def call_peer(peer: Any, task: str, x: Tensor) -> Tensor:
    """diffusers' frames or moments for `x`, both `[1, C, T, H, W]`."""
    # Qwen-Image 2.1 has 2-D weights too, but keeps Wan's axis of time.
    is_image = next(peer.encoder.parameters()).ndim == 4 and "temperal_downsample" not in peer.config
    given = x[0].transpose(0, 1) if is_image else x  # an image VAE takes the frames as its batch
    if task == "encode":
        y = peer.encode(given).latent_dist.parameters
    elif peer.config.get("timestep_conditioning"):
        y = peer.decode(given, x.new_zeros(1)).sample
    else:
        y = peer.decode(given).sample
    return y.transpose(0, 1)[None] if is_image else y


def our_run(setting: Setting, task: str, vae: VideoAutoencoder) -> Run:
    if task == "train":
        return partial(_our_step, vae.train(), setting.video())
    x = task_input(setting, task)
    return lambda: vae.decode(x) if task == "decode" else vae.encode(x, unregularized=True)[0]


@contextmanager
def true_float32() -> Iterator[None]:
    """CUDA convolves float32 in TF32 unless told otherwise."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@torch.no_grad()
def sampling(settings: list[Setting]) -> Iterator[str]:
    """Errors are relative L2, and the largest absolute, against diffusers in float32."""
    for task in ("decode", "encode"):
        emulated = [setting for setting in settings if peer_is_emulated(setting)]
        yield from _compare(task, settings, without_peer=emulated)
        if emulated:
            yield f"(This CPU emulates bfloat16, so diffusers' own error comes from a tiny {task}.)"
            yield from _compare(task, [replace(each, size=EMULATED_SIZE, repeats=1) for each in emulated], [])


def _compare(task: str, settings: list[Setting], without_peer: list[Setting]) -> Iterator[str]:
    exact = replace(settings[0], dtype=torch.float32)
    exact_peer = exact.peer()
    with true_float32():
        reference = peer_run(exact, task, exact_peer)()
    runs, notes = {}, {}
    for setting in settings:
        peer = exact_peer if setting == exact else setting.peer()
        named = {f"{setting} ours": our_run(setting, task, setting.ours(peer))}
        if setting not in without_peer:
            named[f"{setting} diffusers"] = peer_run(setting, task, peer)
        for name, run in named.items():  # also the warm-up
            is_reference = name == f"{exact} diffusers" and exact.device == "cpu"
            notes[name] = errors(reference if is_reference else run(), reference)
        runs.update(named)
    times = medians(runs, exact.repeats)
    for setting in settings:
        ours, theirs = f"{setting} ours", f"{setting} diffusers"
        line = f"{task} {setting}: ours {times[ours]:.3f} s, error {notes[ours]}"
        if theirs in times:
            line += f"; diffusers {times[theirs]:.3f} s, error {notes[theirs]}"
            line += f": {times[theirs] / times[ours]:.2f}x"
        else:
            line += _race_emulated_peer(setting, task, times[ours])
        yield line


def _race_emulated_peer(setting: Setting, task: str, ours: float) -> str:
    theirs = seconds_within(PATIENCE * ours, partial(_new_peer_run, setting, task))
    if theirs is None:
        return f"; diffusers stopped unfinished after {PATIENCE * ours:.0f} s: over {PATIENCE}x"
    return f"; diffusers {theirs:.3f} s, in one run: {theirs / ours:.2f}x"


def _new_peer_run(setting: Setting, task: str) -> Run:
    return peer_run(setting, task, setting.peer())


@deterministic_cudnn()  # as the training command runs it
def _our_step(vae: VideoAutoencoder, x: Tensor) -> None:
    vae.zero_grad()
    _, reconstruction, terms = vae(x)
    ((reconstruction - x).abs().mean() + 1e-6 * terms["kl_loss"]).backward()


def _peer_step(peer: Any, x: Tensor) -> None:
    peer.zero_grad()
    posterior = peer.encode(x).latent_dist
    ((peer.decode(posterior.sample()).sample - x).abs().mean() + 1e-6 * posterior.kl().sum()).backward()


def training(settings: list[Setting]) -> Iterator[str]:
    """Forward and backward with L1 and KL, no checkpointing."""
    for setting in settings:
        if peer_is_emulated(setting):
            continue
        peer = setting.peer()
        runs = {
            "ours": our_run(setting, "train", setting.ours(peer)),
            "diffusers": peer_run(setting, "train", peer),
        }
        for run in runs.values():
            run()
        ours, theirs = medians(runs, setting.repeats).values()
        yield f"training step {setting}: ours {ours:.3f} s; diffusers {theirs:.3f} s: {theirs / ours:.2f}x"
