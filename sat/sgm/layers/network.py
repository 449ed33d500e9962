"""A network as a list of stages, which is all that a runner needs to know of it."""

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from sgm.config.schema import plain
from sgm.config.targets import OWN_PACKAGES
from sgm.io.stores import Store
from sgm.kernels.deferred import Deferred, LocalOp, evaluate, working_dtype
from sgm.parallel.own_tiles import OwnTiles
from sgm.parallel.region import Region, Scale
from sgm.parallel.timeline import Timeline
from sgm.parallel.windows import FRAME, NormWindow
from sgm.volumes.boxes import Box, ceil_div
from sgm.volumes.spill import Activation, Spilled, on_device
from sgm.volumes.volume import TensorVolume

_PASSIVE = (nn.ModuleList, nn.ModuleDict, nn.Linear)  # the stage that holds one decides what it is given


class Stage(nn.Module):
    """One step of a network, and the unit of activation checkpointing.

    `forward(x, region)` takes this rank's [B, C, T, H, W] piece and returns its piece of the output, with
    `out_channels` channels. Without gradients a stage may overwrite its input, so a network's first stage
    must be one that does not, such as a convolution.
    """

    out_channels: int
    zoom: tuple[float, float] = (1, 1)
    """The output's resolution over the input's, in time and in space."""
    lag: int = 0
    """How many of the output's frames it looks ahead. A stream's output is late by as many."""
    scratch: float = 1
    """The memory that it needs beside its input, as a multiple of its output's. Budgets rely on it."""
    saves: float = 0
    """What its graph keeps beyond a residual block's, as a multiple of its output."""
    conditioned: bool = False
    """Whether `forward` takes the network's input as a third argument."""
    keeps_input: bool = False
    """Whether it neither overwrites its input nor returns it. A shortcut round it then needs no copy."""
    adds_shortcut: bool = False
    """Whether `forward` takes `shortcut`, the `addend` of its chain's, to add to its result."""
    spills: bool = False
    """Whether `forward` takes `Spilled` input, as it does if it only hands it to layers that do.

    Subclasses do not inherit this, since they may treat their input otherwise.
    """

    def output_region(self, region: Region) -> Region:
        """The region of the output, for an input in `region`."""
        return region.zoomed(self.zoom).delayed(self.lag)

    def addend(self, x: Activation, region: Region) -> Activation | Deferred:
        """As a shortcut: its result, for another stage to add. A `Deferred` one still needs `x`."""
        return _run(self, _expendable(x, self), region, x)


class Chain(Stage):
    """Stages run in order. A stage named `shortcut` bypasses them all and is added to their result."""

    def stages(self) -> list[Stage]:
        """The stages, in the order in which they run."""
        raise NotImplementedError

    @property
    def zoom(self) -> tuple[float, float]:  # type: ignore[override]
        return total_zoom(self.stages())

    @property
    def lag(self) -> int:  # type: ignore[override]
        return functools.reduce(lambda lag, stage: round(lag * stage.zoom[0]) + stage.lag, self.stages(), 0)

    @property
    def bypass(self) -> Stage | None:
        """The `shortcut` stage, if there is one."""
        return getattr(self, "shortcut", None)

    def forward(self, x: Activation, region: Region) -> Activation:
        if not self.is_plain:
            x = on_device(x)
            region = _without_spilled_stages(region)
        if self.bypass is None:
            return self._run_stages(x, region)
        if torch.is_grad_enabled():
            return self._run_stages(x, region) + self.bypass(x, region)
        *body, last = stages = self.stages()
        if last.adds_shortcut and region.execution.history.spill is None:
            addend = self.bypass.addend(x, region)
            start = _expendable(x, stages[0]) if isinstance(addend, Deferred) else x
            return last(_run_all(body, start, region, x), _after(body, region), shortcut=addend)
        y = self._run_stages(_expendable(x, stages[0]), region)
        skip = _run(self.bypass, x, region, x)
        if isinstance(y, Tensor) and isinstance(skip, Tensor):
            return y.add_(skip)
        spill = region.execution.history.spill
        assert spill is not None
        return evaluate(Deferred(_AddPair(), y.shape, y, skip), replace(region.execution, store=spill.store))

    @property
    def is_plain(self) -> bool:
        """Whether it has no `forward` of its own, which would expect tensors."""
        return type(self).forward is Chain.forward

    def _run_stages(self, x: Activation, region: Region) -> Any:
        return _run_all(self.stages(), x, region, x)


def _expendable(x: Activation, stage: Stage) -> Activation:
    """`x`, or a copy if `stage` might overwrite it."""
    return x.clone() if isinstance(x, Tensor) and not stage.keeps_input else x


def _after(stages: Sequence[Stage], region: Region) -> Region:
    return functools.reduce(lambda at, stage: stage.output_region(at), stages, region)


def total_zoom(stages: Sequence[Stage]) -> tuple[float, float]:
    """The `zoom` of stages that run in turn."""
    time, space = 1.0, 1.0
    for stage in stages:
        time, space = time * stage.zoom[0], space * stage.zoom[1]
    return time, space


def spill_size(stage: Stage, channels: int, scale: Scale) -> int:
    """The values to a latent in the stage's input or output, whichever has more. 0 if it cannot spill.

    It is the same on every rank and in every chunk. `channels` and `scale` are the input's.
    """
    layers = (module for module in stage.modules() if not isinstance(module, _PASSIVE))
    if not all(vars(type(layer)).get("spills") for layer in layers):
        return 0
    return max(channels * scale.voxels, stage.out_channels * scale.zoomed(stage.zoom).voxels)


def is_foreign(layer: nn.Module) -> bool:
    """Whether its class is a user's."""
    return not type(layer).__module__.startswith((*OWN_PACKAGES, "torch."))


def runs_users_code(layer: nn.Module) -> bool:
    """Whether its class is a user's, or its `forward` has been replaced."""
    return is_foreign(layer) or "forward" in vars(layer)


def may_draw(stage: Stage) -> bool:
    """Whether it may draw random numbers, as a user's layer with dropout does. Ours are given their noise.

    Running such a stage again rewinds the global generator, which other threads would notice.
    """
    layers = (module for module in stage.modules() if type(module) not in _PASSIVE)
    return not all(type(layer).__module__.startswith(OWN_PACKAGES) for layer in layers)


def _run_all(stages: Sequence[Stage], x: Activation, region: Region, origin: Activation) -> Activation:
    for stage in stages:
        x = _run(stage, x, region, origin)
        region = stage.output_region(region)
    return x


def _run(stage: Stage, x: Activation, region: Region, origin: Activation) -> Activation:
    if isinstance(stage, Chain):
        return stage(x if stage.is_plain else on_device(x), region)
    condition = [on_device(origin)] if stage.conditioned else []
    spill = region.execution.history.spill
    store = None
    if spill is not None and spill_size(stage, x.shape[1], region.scale) >= spill.min_stage_size:
        store = spill.store
    if torch.is_grad_enabled() and region.execution.checkpoint:
        with nullcontext() if store is None else _saving_in(store, x, region.execution.slice_bytes):
            return _checkpointed(stage, on_device(x), region, *condition)
    if torch.is_grad_enabled() or store is None:
        return stage(on_device(x), region, *condition)
    return stage(x, region.with_execution(store=store), *condition)


def _checkpointed(stage: Stage, x: Tensor, region: Region, *condition: Tensor) -> Tensor:
    # The graph keeps `run` alive. The new history refers to the graph, so `run` must not refer to that.
    future = region.execution.history.future
    is_last = future is None
    bare = region.with_execution(history=replace(region.execution.history, future=None))

    def run(x: Tensor, *condition: Tensor) -> tuple[Tensor, dict[Hashable, Activation] | None]:
        history = replace(bare.execution.history, future=None if is_last else {})
        return stage(x, bare.with_execution(history=history), *condition), history.future

    # Stopping early could skip an exchange that another rank waits in.
    y, tails = checkpoint(
        run, x, *condition, use_reentrant=False, early_stop=False, preserve_rng_state=may_draw(stage)
    )
    if future is not None:
        future.update(tails)
    return y


def _saving_in(store: Store, x: Activation, slice_bytes: int) -> saved_tensors_hooks:
    """Within this, a graph that saves `x` keeps it in `store`."""
    shape = x.shape  # the graph keeps the hooks alive, so they must not hold `x`

    def pack(saved: Tensor) -> Activation:
        return Spilled.of(TensorVolume(saved), store, slice_bytes) if saved.shape == shape else saved.detach()

    return saved_tensors_hooks(pack, on_device)


def _without_spilled_stages(region: Region) -> Region:
    history = region.execution.history
    spill = history.spill and replace(history.spill, min_stage_size=math.inf)
    return region.with_execution(history=replace(history, spill=spill))


class _AddPair(LocalOp):
    def locate(self, box: Box) -> Sequence[Box]:
        return box, box

    def compute(self, box: Box, *parts: Tensor) -> Tensor:
        return torch.add(*parts)


class Series(Chain):
    """A chain of the given stages, like `nn.Sequential`.

    Args:
        shortcut: A stage that takes the same input, and whose result is added to theirs.

    Example:
        >>> from sgm.layers import Conv, Head, RMSNorm
        >>> Series(Conv(3, 64, 3), Head(RMSNorm(64), Conv(64, 32, 3))).out_channels
        32
    """

    def __init__(self, *stages: Stage, shortcut: Stage | None = None) -> None:
        super().__init__()
        for index, stage in enumerate(stages):
            self.register_module(str(index), stage)
        self.out_channels = stages[-1].out_channels
        if shortcut is not None:
            self.shortcut = shortcut

    def stages(self) -> list[Stage]:
        return stages_in(*(child for child in self.children() if child is not self.bypass))


def stages_in(*modules: nn.Module | None) -> list[Stage]:
    """The stages in `modules`, in order, looking inside containers and skipping None.

    A chain without a shortcut is flattened too: calling it would keep its input alive until it returns.
    """
    found = []
    for module in modules:
        if isinstance(module, Chain) and module.bypass is None:
            found += module.stages()
        elif module is not None:
            found += [module] if isinstance(module, Stage) else stages_in(*module.children())
    return found


def _params_of(
    constructor: Callable[..., None], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, defaults included. Lists and dicts are copies, since it may change them."""
    signature = inspect.signature(constructor)
    parameters = list(signature.parameters.values())[1:]
    named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    call = signature.bind_partial(None, *args, **kwargs)
    call.apply_defaults()
    params = {name: value for name, value in call.arguments.items() if name in named} | kwargs
    return {name: plain(value) if isinstance(value, list | dict) else value for name, value in params.items()}


def _recording_params(constructor: Callable[..., None]) -> Callable[..., None]:
    """One of our constructors. It builds from `params`, so it needs its own there, not a subclass's."""

    @functools.wraps(constructor)
    def recording(network: "Network", /, *args: Any, **kwargs: Any) -> None:
        network.params = _params_of(constructor, args, kwargs)
        constructor(network, *args, **kwargs)

    return recording


def _with_ending(stages: Callable[[Any], list[Stage]]) -> Callable[[Any], list[Stage]]:
    """A subclass's `stages`, followed by any that `end_with` gave. A call through `super()` omits that."""

    @functools.wraps(stages)
    def ended(network: "Network") -> list[Stage]:
        ending = network.appended_stage
        own = stages(network)
        if ending is None:
            return own
        own = [stage for stage in own if stage is not ending]  # they may be listed from its children
        return [*own, ending] if type(network).stages is ended else own

    return ended


class Network(Chain):
    """An encoder, decoder or discriminator: a chain that a `Runner` can run under any plan.

    A subclass sets `in_channels` and `out_channels`, and defines `stages`. Its end with the lower resolution
    is the latent, in whose units regions are cut. docs/families.md has the whole contract.
    """

    # A slot is freed with the network, even in a cycle through a hook, and copies and pickles leave it out.
    __slots__ = ("recordings", "stripes_survey")
    recordings: Any
    """What `sgm.inference.recordings` keeps of its chunks. Unset until then."""
    stripes_survey: Any
    """What `sgm.inference.stripes` has found of its stages. Unset until then."""

    in_channels: int
    clamps: bool = False
    """Whether a decoder's result is clamped to [-1, 1] outside training."""
    timestep: float = 0.0
    """If it takes a timestep: that of a call which gives none."""
    params: dict[str, Any]
    """The constructor's arguments, defaults included. It may read them, and change them."""
    overflows_float16: bool = False
    """Whether its activations may pass float16's range. Asked for that type, it computes in float32."""
    tiles: OwnTiles | None = None
    """The tiles and clips that define its result, if any. Its stages then see one whole tile at a time."""
    _is_upcast: bool = False

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        network = super().__new__(cls)
        # Here, since a decorator such as `dataclass` adds its `__init__` after `__init_subclass__`.
        if not hasattr(cls, "params"):
            network.params = _params_of(cls.__init__, args, kwargs)
        return network

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(OWN_PACKAGES) and cls.__init__ is not Network.__init__:
            cls.__init__ = _recording_params(cls.__init__)  # type: ignore[method-assign]
        owner = next(base for base in cls.__mro__ if "stages" in vars(base))
        # Not an inherited one, which would then hide that of a subclass's other base.
        if owner is cls or not issubclass(owner, Chain):
            cls.stages = _with_ending(cls.stages)  # type: ignore[method-assign,assignment]

    @property
    def appended_stage(self) -> Stage | None:
        """The stage that `end_with` gave, if any."""
        return cast(Stage | None, self._modules.get("_ending"))

    def end_with(self, ending: Stage | None) -> None:
        """Run `ending` last, in place of any earlier one. It may only move values, as a pixel shuffle does.

        A shortcut round the network ends with it too, which is the same as applying it to their sum.
        """
        if self.bypass is not None:
            own = [stage for stage in stages_in(self.bypass) if stage is not self.appended_stage]
            self.shortcut = Series(*own, *stages_in(ending))
        self.register_module("_ending", ending)
        self.out_channels = self.stages()[-1].out_channels

    @property
    def result_dtype(self) -> torch.dtype:
        """The type that it was cast to. That is its weights' too, unless it `overflows_float16`."""
        return torch.float16 if self._is_upcast else next(self.parameters()).dtype

    def safe_autocast(self) -> AbstractContextManager[Any]:
        """The context to run it in, which turns off an autocast to a type that it overflows."""
        if not self.overflows_float16 or working_dtype(like := next(self.parameters())) != torch.float16:
            return nullcontext()
        return torch.autocast(like.device.type, enabled=False)

    def clamped(self, y: Tensor) -> Tensor:
        """Its result within [-1, 1], if it `clamps`. In place where possible, to hold no second one."""
        if not self.clamps:
            return y
        return y.clamp(-1, 1) if y.requires_grad else y.clamp_(-1, 1)

    def rounded(self, y: Tensor) -> Tensor:
        """Its output `y`, in float16 if that was asked for and it computed in float32."""
        return y.half() if self._is_upcast else y

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast comes through here, a parent module's too. An empty tensor shows what `fn` does."""
        if not (self.overflows_float16 or self._is_upcast):
            return super()._apply(fn, recurse)
        empty = next(self.parameters()).new_empty(0)
        self._is_upcast = fn(empty.to(self.result_dtype)).dtype == torch.float16
        if (target := fn(empty)).dtype != torch.float16:
            return super()._apply(fn, recurse)
        return super()._apply(
            lambda x: x.to(target.device, torch.float32) if x.is_floating_point() else fn(x), recurse
        )

    @functools.cached_property
    def window(self) -> NormWindow:
        """Chunks end only where this does. Unless it is set, it covers the `window` of every layer."""
        return self.layers_window()

    def layers_window(self) -> NormWindow:
        """The shortest window that covers those of its layers."""
        windows = (vars(layer).get("window") for layer in self.modules() if layer is not self)
        return NormWindow.covering(window for window in windows if isinstance(window, NormWindow))

    @property
    def last_layer(self) -> Tensor:
        """The weight of `conv_out`, or without one, the last weight of the last stage that has any."""
        if isinstance(conv := getattr(self, "conv_out", None), nn.Module):
            return next(conv.parameters())
        return max(reversed([*self.body_and_head()[1][0].parameters()]), key=Tensor.dim)

    @functools.cached_property
    def is_for_images(self) -> bool:
        """Whether four axes mean a batch of pictures. By default they do if it treats every frame apart."""
        mixes_frames = any(getattr(layer, "history_channels", 0) for layer in self.modules())
        return not mixes_frames and self.zoom[0] == 1 and self.window == FRAME

    @property
    def lag_latents(self) -> int:
        """How many latents a stream must be given beyond those whose output it has yielded."""
        return ceil_div(self.lag, self.out_scale.time)

    @property
    def in_scale(self) -> Scale:
        """The input's frames and pixels to a latent."""
        return Scale(*(max(1, round(1 / factor)) for factor in self.zoom))

    @property
    def out_scale(self) -> Scale:
        """The output's frames and pixels to a latent."""
        return self.in_scale.zoomed(self.zoom)

    @property
    def timeline(self) -> Timeline:
        """How many frames a whole video's latents stand for."""
        factor = max(self.in_scale.time, self.out_scale.time)
        return Timeline(factor) if self.tiles is None else Timeline(factor, self.tiles.clip, self.tiles.tail)

    def body_and_head(self) -> tuple[list[Stage], list[Stage]]:
        """The stages, divided before the last one that has weights."""
        stages = self.stages()
        weighted = (index for index in reversed(range(len(stages))) if list(stages[index].parameters()))
        start = next(weighted, 0)
        return stages[:start], stages[start:]

    def _run_stages(self, x: Activation, region: Region) -> Any:
        body, head = self.body_and_head()
        hidden = region.execution.history.head_input(lambda: _run_all(body, x, region, x))
        return _run_all(head, hidden, _after(body, region), x)
