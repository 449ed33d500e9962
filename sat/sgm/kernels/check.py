"""The check that a GPU's kernels pass before their first use.

Its tensors are as wide as a lane and its layers are like the models', so that the kernels which it compiles
are mostly ones that a model then uses.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sgm.kernels.algorithms import Algorithm, Stepping
from sgm.kernels.backend import Backend, Method
from sgm.kernels.deferred import Deferred, wide_dtype
from sgm.kernels.norms import Affine
from sgm.kernels.output import Cells, Output
from sgm.kernels.refine import Averages, Refine, Repeats
from sgm.parallel.exchange import HaloVolume, Routes
from sgm.parallel.grid import Grid
from sgm.parallel.windows import Moments
from sgm.volumes.boxes import Box
from sgm.volumes.volume import TensorVolume, Volume, allocate

_SLICE_BYTES = 2**24
_TOLERANCE = 0.03  # far above the rounding of any type, and far below any fault in indexing
_CHANNELS = 64
_GROUPS = 16
_SHAPE = (1, _CHANNELS, 5, 6, 10)  # no tile divides all of these

Results = Iterator[tuple[str, Tensor]]


@torch.inference_mode(False)  # the plain backend differentiates by autograd
@torch.no_grad()
def compare_with_plain(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `ArithmeticError` unless each kernel gives what the plain backend gives on the CPU."""
    methods = _methods(dtype)
    wide = wide_dtype(dtype)
    tested = _Trial(backend, device, dtype, methods)
    plain = _Trial(Backend(), torch.device("cpu"), wide, dict.fromkeys(methods, Method(wide)))
    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(lambda x: x, lambda x: x),  # out of sight of a caller's activation checkpointing
    ):
        for (name, ours), (_, expected) in zip(tested.results(), plain.results(), strict=True):
            error = float((ours.to(expected) - expected).norm() / expected.norm())
            if not error <= _TOLERANCE:
                raise ArithmeticError(f"{name} is off by {error:.2g}")


def _methods(dtype: torch.dtype) -> dict[str, Method]:
    """The longest routes that a model of this type may take."""
    if dtype == torch.bfloat16:
        wide = Method(torch.float16, 4, space=4)
        return {
            "a convolution": Method(torch.float16, 4),
            "a wide convolution": wide,
            "an upsampling": Method(dtype),
        }
    if dtype == torch.float64:
        return dict.fromkeys(["a convolution", "an upsampling"], Method(dtype))
    direct = Method(torch.float16, scaled=dtype != torch.float16)
    return {"a convolution": Method(torch.float16, 2), "an upsampling": direct}


@dataclass
class _Trial:
    """One backend's results, from noise that is the same for all."""

    backend: Backend
    device: torch.device
    dtype: torch.dtype
    methods: dict[str, Method]

    def __post_init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)

    def results(self) -> Results:
        x = self.noise(*_SHAPE)
        yield from self.norms(x)
        yield from self.resampling(x)
        for name in self.methods:
            yield from self.upsampler(name, x) if name == "an upsampling" else self.block(name, x)

    def noise(self, *shape: int, wide: bool = False) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return allocate(shape, wide_dtype(self.dtype) if wide else self.dtype, self.device).copy_(values)

    def with_gradients(self, name: str, result: Deferred, *inputs: Tensor) -> Results:
        yield name, result.whole(_SLICE_BYTES)
        for share in result.op.backward(self.noise(*result.shape), inputs, _SLICE_BYTES):
            yield f"the gradient of {name}", share

    def norms(self, x: Tensor) -> Results:
        # Frames that differ, so that a fault in pooling them shows.
        uneven = x + self.noise(*_SHAPE[:3], 1, 1) + self.noise(1, 1, _SHAPE[2], 1, 1)
        mean, variance = self.backend.frame_moments(uneven, _GROUPS, _SLICE_BYTES)
        yield "a group norm's moments", torch.stack([mean, variance])

        weight, bias = (self.noise(_CHANNELS) for _ in range(2))
        gain, offset = (self.noise(*_SHAPE[:3], 3, 5) for _ in range(2))
        moments = Moments(mean, variance, cuts=(0, 3, 5), own=range(5))
        scale, shift = self.backend.group_affine(moments, Affine(_CHANNELS, 1e-6, weight, bias, gain, offset))
        yield "a group norm's scale and shift", torch.stack([scale, shift])

        modulated = Deferred(self.backend.modulate((2, 2), silu=True), x.shape, x, scale, shift)
        yield from self.with_gradients("a modulation", modulated, x, scale, shift)
        gain = self.noise(1, _CHANNELS, 1, 1, 1, wide=True)
        normed = Deferred(self.backend.unit_length(silu=True), x.shape, x, gain)
        yield from self.with_gradients("an RMS norm", normed, x, gain)

    def resampling(self, x: Tensor) -> Results:
        coarse = self.noise(1, 4 * _CHANNELS, 5, 4, 6)
        corners = self.backend.interleave((1, 2, 2), (0, 1, 1), (1, 2, 2))
        yield from self.with_gradients("an interleaving", Deferred(corners, x.shape, coarse), coarse)
        average = self.backend.average((2, 2, 2), 1, "zeros", Averages(2 * _CHANNELS, "cthw"))
        yield "an average", Deferred(average, (1, 2 * _CHANNELS, 3, 3, 5), x).whole(_SLICE_BYTES)

    def block(self, name: str, x: Tensor) -> Results:
        """A convolution with a norm, history, a residual and moments, of values that need rescaling."""
        size = 400
        scale, shift = (size * self.noise(*_SHAPE[:3], 1, 1, wide=True) for _ in range(2))
        normed = Deferred(self.backend.modulate(_SHAPE[3:], silu=True), x.shape, x, scale, shift)
        padded = _padded(normed, size * self.noise(1, _CHANNELS, 2, *_SHAPE[3:]))
        algorithm = self.lay_out(name, self.noise(_CHANNELS, _CHANNELS, 3, 3, 3) / size)
        out = 40 * self.noise(*_SHAPE)
        output = Output(out, Box.of(_SHAPE), residual=out)
        yield from self.convolve(name, algorithm, padded, 40 * self.noise(_CHANNELS), output)

    def upsampler(self, name: str, x: Tensor) -> Results:
        """A convolution that is spread over cells, with a shortcut."""
        shape = (*_SHAPE[:3], 12, 20)
        repeat = Refine((1, 2, 2), (0, 0, 0), Repeats((1, 2, 2), _CHANNELS, "cthw"))
        shortcut = Deferred(repeat, shape, self.noise(1, 2 * _CHANNELS, *_SHAPE[2:]))
        cells = Cells(self.backend.interleave((1, 2, 2), (0, 1, 1), (1, 2, 2)), shape, shortcut)
        algorithm = self.lay_out(name, self.noise(4 * _CHANNELS, _CHANNELS, 1, 2, 2) / 16)
        output = Output(self.noise(*shape), Box.of(shape), cells=cells)
        padded = _padded(TensorVolume(x), history=x[:, :, :0])
        yield from self.convolve(name, algorithm, padded, self.noise(4 * _CHANNELS), output)

    def lay_out(self, name: str, weight: Tensor) -> Algorithm:
        return self.backend.load(self.backend.lay_out(weight.contiguous(), Stepping(), self.methods[name]))

    def convolve(self, name: str, algorithm: Algorithm, x: Volume, bias: Tensor, output: Output) -> Results:
        with self.backend.measuring(output.values, _GROUPS) as moments:
            self.backend.convolve_to(algorithm, x, Box.of(x.shape), bias, output._replace(moments=moments))
        yield name, output.values
        moments_taken = self.backend.frame_moments(output.values, _GROUPS, _SLICE_BYTES)
        yield f"the moments of {name}", torch.stack(moments_taken)


def _padded(x: Volume, history: Tensor) -> Volume:
    """`x` behind its history, with a pixel of zeros round the picture."""
    earlier = Box.of(history.shape)
    start = history.shape[2]
    own = earlier._replace(time=range(start, start + x.shape[2]))
    bounds = own._replace(time=range(own.time.stop))
    wanted = Box(bounds.time, *(range(-1, length + 1) for length in x.shape[3:]))
    routes = Routes(Grid(), [[own, earlier]], [[wanted]], bounds, _SLICE_BYTES)
    return HaloVolume(routes, 0, [x, TensorVolume(history)], {})
