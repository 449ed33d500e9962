"""Each route of each layer on a GPU, timed beside what the cost rule expects of it.

One such table from any GPU is enough to correct the rates in `sgm/kernels/cost.py`.
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.measure import kernel_seconds, markdown_header, markdown_row
from benchmarks.setting import GPU_SIZES, Setting, parse_size
from benchmarks.speed import our_run
from sgm.kernels import cost
from sgm.kernels.algorithms import Stepping
from sgm.kernels.backend import Method
from sgm.kernels.convolve import Convolution
from sgm.kernels.cost import Route
from sgm.kernels.deferred import Deferred
from sgm.kernels.triton import routes
from sgm.kernels.triton.backend import TritonBackend
from sgm.volumes.boxes import Shape
from sgm.volumes.volume import allocate, default_slice_bytes

_SLICE_BYTES = default_slice_bytes(torch.device("cuda"))
_REPEATS = 3


class Layer(NamedTuple):
    """A convolution of stride 1, as the cost rule sees it."""

    weight: Shape
    outputs: Shape

    def __str__(self) -> str:
        out_channels, in_channels, *taps = self.weight
        return f"{in_channels} to {out_channels}, {_by(taps)}, on {_by(self.outputs)}"

    def routes(self) -> tuple[Route, ...]:
        """Those that a bfloat16 model may take, other than the direct one."""
        return routes.allowed_routes(torch.empty(self.weight, device="meta"), torch.bfloat16, _SLICE_BYTES)

    def chosen(self) -> Route:
        return cost.cheapest_route(self.routes(), self.weight, 1, self.outputs, cost.GPU)

    def expected(self, route: Route) -> float:
        return cost.seconds(route, self.weight, 1, self.outputs, cost.GPU)


class Timing(NamedTuple):
    layer: Layer
    calls: int
    seconds: dict[Route, float]


class _OneRoute(TritonBackend):
    def __init__(self, route: Route) -> None:
        super().__init__(cache_bytes=2**40)
        self.route = route

    def method(self, weight: Tensor, dtype: torch.dtype, *_: Any, **__: Any) -> Method:
        return routes.method_of(self.route, weight, dtype)


@torch.no_grad()
def layers_of(cases: Iterable[tuple[Setting, str]]) -> Counter[Layer]:
    """How often these calls run each layer that has a choice of routes. It is found on meta tensors."""
    with mock.patch.object(routes, "cheapest_method", wraps=routes.cheapest_method) as rule:
        for setting, task in cases:
            on_meta = replace(setting, device="meta", dtype=torch.bfloat16)
            vae = on_meta.ours()
            for network in (vae.encoder, vae.decoder):
                network.register_forward_hook(lambda *_: None)  # a replay would not ask the rule
            our_run(on_meta, task, vae)()
    layers = (Layer(tuple(call.args[0].shape), call.args[3]) for call in rule.call_args_list)
    return Counter(layer for layer in layers if layer.routes())


@torch.no_grad()
def time_route(layer: Layer, route: Route, device: str) -> float:
    """The kernels' seconds for a norm, the convolution and a residual, with the weight's layout kept."""
    backend = _OneRoute(route)
    out_channels, in_channels, *taps = layer.weight
    size = (length + count - 1 for length, count in zip(layer.outputs, taps, strict=True))
    x = allocate((1, in_channels, *size), torch.bfloat16, torch.device(device)).normal_()
    out = allocate((1, out_channels, *layer.outputs), x.dtype, x.device).zero_()
    weight = torch.randn(layer.weight, dtype=x.dtype, device=device) / math.prod(layer.weight[1:]) ** 0.5
    bias = x.new_zeros(out_channels)
    gain = torch.full((1, in_channels, 1, 1, 1), in_channels**0.5, device=device)
    normed = Deferred(backend.unit_length(silu=True), x.shape, x, gain)
    convolution = Convolution(layer.outputs, x.dtype, Stepping(), backend, _SLICE_BYTES, key=layer)

    def run() -> None:
        convolution.forward(normed, weight, bias, residual=out, out=out)

    run()
    return min(sum(kernel_seconds(run, device).values()) for _ in range(_REPEATS))


def time_layers(cases: Iterable[tuple[Setting, str]], device: str, seconds: float) -> list[Timing]:
    """The costliest layers first. No other is begun after so many `seconds`."""
    deadline = time.monotonic() + seconds
    calls = layers_of(cases)
    timings: list[Timing] = []
    for layer in sorted(calls, key=lambda layer: -calls[layer] * layer.expected(layer.chosen())):
        if timings and time.monotonic() > deadline:
            break
        times = {route: time_route(layer, route, device) for route in (Route(), *layer.routes())}
        timings.append(Timing(layer, calls[layer], times))
    return timings


def report(timings: list[Timing]) -> str:
    """A Markdown table with a row for each layer, and what the rule's choices cost in all."""
    if not timings:
        return "No layer's routes were timed."
    taken = sum(each.calls * each.seconds[each.layer.chosen()] for each in timings)
    least = sum(each.calls * min(each.seconds.values()) for each in timings)
    header = markdown_header(("Layer", "Calls", "Chosen", "Fastest", "Each route, ms (the rule's estimate)"))
    return "\n".join(
        [
            header,
            *(markdown_row(_cells(timing)) for timing in timings),
            "",
            "`t4 s2`: tiles of 4 frames and 2x2 pixels. Estimates leave out what all routes have in common.",
            f"These layers take {taken:.3f} s by the chosen routes, and {least:.3f} s by the fastest.",
        ]
    )


def _cells(timing: Timing) -> Iterator[str]:
    layer, calls, seconds = timing
    yield from (str(layer), str(calls), _name(layer.chosen()), _name(min(seconds, key=seconds.__getitem__)))
    yield ", ".join(
        f"{_name(route)} {1e3 * taken:.2f} ({1e3 * layer.expected(route):.2f})"
        for route, taken in seconds.items()
    )


def _name(route: Route) -> str:
    return " ".join(f"{axis}{tile}" for axis, tile in zip("ts", route, strict=True) if tile) or "direct"


def _by(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routes", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=GPU_SIZES, default=["wan2_2"])
    parser.add_argument("--size", type=parse_size, help="frames x height x width; default: each model's own")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"PyTorch {torch.__version__} sees no GPU.")
    cases = [
        (Setting(family, args.size or GPU_SIZES[family][task], "cuda", torch.bfloat16, 1), task)
        for family in args.model
        for task in ("decode", "encode")
    ]
    print(torch.cuda.get_device_name(), report(time_layers(cases, "cuda", math.inf)), sep="\n\n")


if __name__ == "__main__":
    main()
