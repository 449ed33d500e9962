"""Live decoding: the time to the first frame and for each later latent, beside diffusers' cached loop."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure import seconds
from benchmarks.roofline import Counter
from benchmarks.setting import Setting
from benchmarks.speed import peer_is_emulated

COUNTED_TARGET = 0.04  # seconds for 8 frames of Wan 2.2 at 480x832

Push = Callable[[Tensor], Tensor]


def _cached_loop(peer: Any) -> Push:
    """Wan's decoder with its cache carried from call to call, as live pipelines drive it."""
    peer.clear_cache()
    is_first = True

    def push(z: Tensor) -> Tensor:
        nonlocal is_first
        x = peer.decoder(
            peer.post_quant_conv(z), feat_cache=peer._feat_map, feat_idx=[0], first_chunk=is_first
        )
        is_first = False
        return x.clamp(-1, 1)

    return push


@torch.no_grad()
def _timed(setting: Setting) -> str:
    peer = setting.peer()
    vae = setting.ours(peer)
    latents = setting.latent().split(1, dim=2)
    starts: dict[str, Callable[[], Push]] = {
        "ours": lambda: vae.decode_session().push,
        "diffusers": partial(_cached_loop, peer),
    }
    rounds: dict[str, list[list[float]]] = {name: [] for name in starts}
    for _ in range(setting.repeats):
        for name, start in starts.items():
            push = start()
            rounds[name].append([seconds(partial(push, z)) for z in latents])
    first = [statistics.median(times[0] for times in rounds[name]) for name in starts]
    later = [statistics.median(time for times in rounds[name] for time in times[1:]) for name in starts]
    figures = (
        f"{label}: ours {ours:.3f} s, diffusers {theirs:.3f} s ({theirs / ours:.2f}x)"
        for label, (ours, theirs) in {"the first frame": first, "each latent": later}.items()
    )
    return f"a session of {setting}; {'; '.join(figures)}"


@torch.no_grad()
def _counted() -> str:
    setting = Setting("wan2_2", (25, 480, 832), "meta", torch.bfloat16, repeats=1)
    first, *later = setting.latent().split([1, 2, 2, 2], dim=2)
    session = setting.ours().decode_session()
    costs = []
    for z in (first, *later):
        with Counter() as counter:
            session.push(z)
        costs.append(counter.total)
    return (
        f"a session of wan2_2 at 480x832, counted: the first frame {costs[0]}; "
        f"8 frames {costs[-1]}, target {1e3 * COUNTED_TARGET:.0f} ms"
    )


def sessions(settings: list[Setting]) -> Iterator[str]:
    """Always of Wan, whose decoder has no lag."""
    for setting in settings:
        if not peer_is_emulated(setting):
            yield _timed(replace(setting, family="wan"))
    yield _counted()
