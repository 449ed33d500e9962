"""This machine's rates, a decode's work, and where its time goes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import Run, medians
from benchmarks.setting import Setting
from benchmarks.speed import our_run, peer_run
from sgm.kernels.source import Source
from sgm.volumes.boxes import ceil_div


def _tiled_operations(*arguments: Any, out_shape: None) -> int:
    """Those of the matrix products in `halo::cpu_convolve`. Its tensors come as shapes."""
    weight, tile, first_frame, _, _, out, _ = arguments[len(Source._fields) :]
    taps = (1 if first_frame else weight[2], *weight[3:])
    products = math.prod(length + count - 1 for length, count in zip(tile, taps, strict=True))
    tiles = out[0] * math.prod(map(ceil_div, out[2:], tile))
    return 2 * weight[0] * weight[1] * products * tiles


def _operations(run: Run) -> int:
    with FlopCounterMode(
        display=False, custom_mapping={torch.ops.halo.cpu_convolve: _tiled_operations}
    ) as counter:
        run()
    return counter.get_total_flops()


@torch.no_grad()
def limits(settings: list[Setting]) -> Iterator[str]:
    setting = settings[0]
    side, on_cpu = (64, True) if setting.device == "cpu" else (512, False)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=setting.device, dtype=setting.dtype)

    x, weight = (
        noise(1, 10, side, side, 128).permute(0, 4, 1, 2, 3),
        noise(128, 3, 3, 3, 128).permute(0, 4, 1, 2, 3),
    )
    square, tiles, mixing = (
        noise(2048 if on_cpu else 8192, 2048),
        noise(36, 4 * side, 128),
        noise(36, 128, 128),
    )
    source, target = noise(2**27), noise(2**27)
    kernels: dict[str, Run] = {
        "convolution": lambda: F.conv3d(x, weight),
        "large matrix product": lambda: square @ square.T,
        "Winograd's matrix products": lambda: tiles @ mixing,
    }
    work = {name: _operations(run) for name, run in kernels.items()}
    times = medians({**kernels, "copy": lambda: target.copy_(source)}, 7)
    for name in kernels:
        yield f"{name}: {work[name] / times[name] / 1e9:.0f} GFLOP/s"
    yield f"copy: {2 * source.nbytes / times['copy'] / 1e9:.0f} GB/s"

    empty, decode = replace(setting, device="meta"), our_run(setting, "decode", setting.ours())
    theirs, ours = _operations(peer_run(empty, "decode", empty.peer())), _operations(decode)
    yield f"decode {setting}: ours {ours / 1e12:.2f} TFLOP; diffusers {theirs / 1e12:.2f} TFLOP"
    with profile() as recorded:
        decode()
    events = [event for event in recorded.key_averages() if event.key.startswith(("aten::", "halo::"))]
    spent = {
        event.key: event.self_cpu_time_total if on_cpu else event.self_device_time_total for event in events
    }
    for name in sorted(spent, key=spent.__getitem__, reverse=True)[:10]:
        yield f"  {name:<28}{spent[name] / 1e6:7.3f} s {spent[name] / sum(spent.values()):4.0%}"
