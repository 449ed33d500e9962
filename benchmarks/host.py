"""The time that goes to Python and not to arithmetic: issuing a GPU's work, and a stream of tiny frames."""

import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import stub_cuda
from benchmarks.measure import in_fresh_processes, medians, seconds
from benchmarks.setting import GPU_SIZES, Setting
from benchmarks.speed import our_run
from vae_modules import load_vae

TARGET = 0.15  # seconds to issue a decode of CogVideoX or Wan 2.1, at `GPU_SIZES`
_TINY_WAN = {
    "base_dim": 4,
    "z_dim": 4,
    "num_res_blocks": 1,
    "latents_mean": [0.0] * 4,
    "latents_std": [1.0] * 4,
}
_LATENTS = 33  # of the tiny stream


def host(settings: list[Setting]) -> Iterator[str]:
    """Without a size, CogVideoX and Wan 2.1 at their own."""
    first = replace(settings[0], device="meta", dtype=torch.bfloat16)
    issued = (
        [first]
        if first.size
        else [replace(first, family=name, size=GPU_SIZES[name]["decode"]) for name in ("cogvideox", "wan")]
    )
    if find_spec("triton") and shutil.which("cc"):
        yield from in_fresh_processes(_issue, issued, "" if first.size else f", target {TARGET} s")[0]
    else:
        yield "issuing a decode: skipped, since it needs Triton and a C compiler"
    yield _tiny_stream(first.repeats)


@torch.no_grad()
def _issue(settings: list[Setting], goal: str) -> list[str]:
    """Triton's real launcher calls a driver that returns at once. PyTorch's operators only find shapes."""
    runs = [our_run(setting, "decode", setting.ours()) for setting in settings]
    others = [our_run(setting, "decode", setting.ours()) for setting in settings]
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        launches = stub_cuda.install(Path(folder))
        for setting, run, other in zip(settings, runs, others, strict=True):
            other()  # compiles the kernels, which a model shares with every other
            counts, times = [], []
            for _ in range(2 + setting.repeats):
                before = launches()
                times.append(seconds(run))
                counts.append(launches() - before)
            assert len(set(counts)) == 1, f"the calls differ in their launches: {counts}"
            lines.append(
                f"issuing a decode {setting}: {statistics.median(times[2:]):.3f} s{goal}; the first call "
                f"{times[0]:.3f} s, the second {times[1]:.3f} s; {counts[0]} Triton launches in each"
            )
    return lines


@torch.no_grad()
def _tiny_stream(repeats: int) -> str:
    """diffusers' `decode` is a loop over latents with a cache. We are given one latent at a time too."""
    import diffusers

    torch.manual_seed(0)
    peer = diffusers.AutoencoderKLWan(**_TINY_WAN).eval()
    vae, z = load_vae(peer, torch.float32, "cpu"), torch.randn(1, 4, _LATENTS, 2, 2)
    runs = {"ours": lambda: list(vae.decode_stream(z.split(1, dim=2))), "diffusers": lambda: peer.decode(z)}
    peer.decode(z[:, :, :3])
    first, _ = (seconds(runs["ours"]) for _ in range(2))
    ours, theirs, first = (1000 * time / _LATENTS for time in (*medians(runs, repeats).values(), first))
    return (
        f"a stream of {_LATENTS} latents through a tiny wan at 16x16, for each latent: ours {ours:.1f} ms "
        f"({first:.1f} in a model's first stream); diffusers {theirs:.1f} ms: {theirs / ours:.2f}x"
    )
