"""Which chunks are recorded and replayed, and each network's recordings.

A chunk of a new kind runs directly. One that comes again is recorded as it runs, if more are likely to
follow, and those are replayed. Two chunks are of one kind if all that decides the layers' steps is the same:
the network's modules, the geometry, PyTorch's settings and the inputs' layouts. The weights are inputs.
"""

import logging
import math
import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from sgm.config.targets import OWN_PACKAGES
from sgm.kernels import Backend
from sgm.kernels.backend import CompiledBackend
from sgm.layers.attention import CausalAttention
from sgm.layers.conv import Conv, Delay
from sgm.layers.network import Network
from sgm.parallel.region import Region
from sgm.recording.recorder import NotRecordableError, Recorder
from sgm.recording.steps import Recording, signature
from sgm.recording.trees import Handle, Leaf, leaves
from sgm.volumes.history import History

logger = logging.getLogger(__name__)

MAX_KINDS = 24
"""The kinds of chunk that a network remembers. A call has about four."""
MAX_STEPS = 8192
"""Of one recording. Only a large chunk on the CPU has more, and there the layers' Python is a small part."""

_REPLAYS_TO_PAY = 4  # for what recording a chunk costs more than running it
_OWN_MODULES = (*OWN_PACKAGES, "torch.nn.modules.")
_PLAIN_INPUTS = (Tensor, nn.Parameter)

Run = Callable[[Tensor, Region], Tensor]


@dataclass
class _Kind:
    """What is known of one kind of chunk."""

    first_call: "weakref.ref[Backend]"  # each call has a backend of its own
    runs: int = 0
    is_tried: bool = False
    recording: Recording | None = None

    def is_worth_recording(self, backend: Backend, to_come: float) -> bool:
        """Whether enough replays are likely, so that a call which is never repeated loses nothing."""
        if self.is_tried or self.runs == 0:
            return False
        return self.first_call() is not backend or max(to_come, self.runs - 1) >= _REPLAYS_TO_PAY


# Entering a dispatch mode saves and restores flags of the whole process, so one thread records at a time.
_recording = threading.Lock()


def run_chunk(network: Network, run: Run, x: Tensor, region: Region, to_come: float) -> Tensor:
    """`run(x, region)`, which passes a piece through `network`, or a replay of it if that does the same.

    Args:
        to_come: How many chunks follow in this video. Infinite if its end is not known.
    """
    if not _may_replay(region):
        return run(x, region)
    attributes, weights, has_hooks = _survey(network)
    if has_hooks:
        return run(x, region)
    recordings = getattr(network, "recordings", None)
    if recordings is None or not recordings.are_of(attributes):
        recordings = network.recordings = Recordings(network, attributes)
    return recordings.run(run, x, region, weights, to_come) if recordings.is_own else run(x, region)


class Recordings:
    """Those of one network, for as long as none of its modules' attributes changes."""

    def __init__(self, network: Network, attributes: list[object]) -> None:
        self.is_own = all(map(_is_own, network.modules()))
        self._attributes = attributes
        self._window = network.window
        self._settled = network.lag_latents + max(map(_frames_kept, network.modules()))
        self._kinds: dict[Hashable, _Kind] = {}  # the longest unused first
        self._lock = threading.Lock()

    def are_of(self, attributes: list[object]) -> bool:
        """Whether the network's `_survey` is what it was."""
        old = self._attributes
        return len(attributes) == len(old) and all(map(operator.is_, attributes, old))

    def run(self, run: Run, x: Tensor, region: Region, weights: list[Tensor], to_come: float) -> Tensor:
        """Run, record or replay one chunk."""
        execution = region.execution
        history = execution.history
        backend = execution.backend
        conditions = execution.conditions
        assert isinstance(backend, Backend)
        tables = (history.past, backend.layouts, conditions.noise)
        inputs = leaves([x, region.grid, conditions.timestep, weights, *tables])
        if not all(type(leaf) in _PLAIN_INPUTS or isinstance(leaf, Handle) for leaf in inputs):
            return run(x, region)
        key = (
            self._geometry(region),
            region.grid.wire(x.device),
            execution.slice_bytes,
            _backend_settings(backend),
            _torch_settings(x.device),
            tuple(map(tuple, tables)),
            signature(inputs),
        )
        kind = self._kind(key, backend)
        if kind.recording is not None:
            history.past.clear()
            y, future, layouts = kind.recording.replay(inputs)
            if history.future is not None:
                history.future.update(future)
            for name, layout in layouts.items():
                backend.keep(name, layout)
            return y
        if kind.is_worth_recording(backend, to_come) and _recording.acquire(blocking=False):
            try:
                return _record(kind, run, x, region, inputs)
            finally:
                _recording.release()
        kind.runs += 1
        inputs.clear()  # the layers free the history as they go
        return run(x, region)

    def _kind(self, key: Hashable, backend: Backend) -> _Kind:
        """The kind with this key, which becomes the last to be forgotten.

        Those without a recording count too, so a cycle of too many kinds never pays to record any.
        """
        with self._lock:
            kind = self._kinds.pop(key, _Kind(weakref.ref(backend)))
            self._kinds[key] = kind
            if len(self._kinds) > MAX_KINDS:
                del self._kinds[next(iter(self._kinds))]
        return kind

    def _geometry(self, region: Region) -> Hashable:
        """The region, moved back in time as far as it can be without any layer noticing."""
        time, *space = region.cuts
        start, stop = time[0], time[-1]
        return (
            (region.grid.shape, region.grid.rank, region.scale, region.framing),
            (min(start, self._settled), self._window.starts_at(start, region.framing.leading)),
            (tuple(cut - start for cut in time), *space),
            (region.lag, (stop if region.end is None else min(stop, region.end)) - start),
            region.execution.history.future is None,
        )


def _record(kind: _Kind, run: Run, x: Tensor, region: Region, inputs: list[Leaf]) -> Tensor:
    """Run a chunk and record it. The history and the weights' layouts that it leaves are outputs too."""
    history = region.execution.history
    backend = region.execution.backend
    assert isinstance(backend, Backend)
    earlier = set(backend.layouts)
    recorder = Recorder(inputs, MAX_STEPS)
    inputs.clear()
    with recorder.watching():
        y = run(x, region)
    layouts = {name: layout for name, layout in backend.layouts.items() if name not in earlier}
    kind.is_tried = True
    try:
        kind.recording = recorder.finish((y, dict(history.future or {}), layouts))
    except NotRecordableError as error:
        logger.debug("Chunks like this one run directly: %s.", error)
    return y


def _frames_kept(layer: nn.Module) -> float:
    """How far back a layer sees. From so many latents on, frame 0 is behind it at any resolution."""
    if isinstance(layer, CausalAttention):
        return math.inf
    if isinstance(layer, Conv):
        return layer.reaches[0].size - 1
    return layer.lag if isinstance(layer, Delay) else 1


def _may_replay(region: Region) -> bool:
    """Whether only plain tensors are at work, and nobody is watching the layers or their operators."""
    history = region.execution.history
    return not (
        torch.is_grad_enabled()
        # In inference mode a recorder sees composite operators whole, which hides their parts from autocast.
        or (torch.is_inference_mode_enabled() and torch._C._is_any_autocast_enabled())
        or type(history) is not History
        or history.spill is not None
        or isinstance(region.execution.backend, CompiledBackend)
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or torch._C._len_torch_dispatch_stack()
        or any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
    )


def _survey(network: Network) -> tuple[list[object], list[Tensor], bool]:
    """Every module's class and attributes, the parameters and buffers, and whether there are any hooks.

    This runs for each chunk, and takes a fifth as long as `modules()` and `parameters()` would.
    """
    attributes: list[object] = []
    weights: list[Any] = []
    has_hooks = False
    found = [network]
    for module in found:
        state = vars(module)
        attributes.append(type(module))
        attributes += state.values()
        weights += state["_parameters"].values()
        weights += state["_buffers"].values()
        found += [child for child in state["_modules"].values() if child is not None]
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            has_hooks = True
    attributes += [weight is None for weight in weights]
    return attributes, weights, has_hooks


def _is_own(module: nn.Module) -> bool:
    """Whether its Python is known to do nothing but issue operators. A user's stage may count or print."""
    is_patched = any(callable(getattr(type(module), name, None)) for name in vars(module))
    is_compiled = module._compiled_call_impl is not None
    return type(module).__module__.startswith(_OWN_MODULES) and not (is_patched or is_compiled)


def _backend_settings(backend: Backend) -> tuple[object, ...]:
    simple = (int, float, str, torch.dtype)
    return type(backend), *(value for value in vars(backend).values() if isinstance(value, simple))


def _torch_settings(device: torch.device) -> Hashable:
    """What the layers, or PyTorch above the recorder, consult in choosing operators and layouts."""
    backends: Any = torch.backends
    kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
    return (
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        backends.mkldnn.enabled,
        backends.mkldnn.conv.fp32_precision,
        backends.mkldnn.matmul.fp32_precision,
        backends.cudnn.enabled,
        backends.cudnn.conv.fp32_precision,
        backends.cuda.matmul.fp32_precision,
        backends.cuda.matmul.allow_fp16_accumulation,
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.mem_efficient_sdp_enabled(),
        backends.cuda.cudnn_sdp_enabled(),
        backends.cuda.math_sdp_enabled(),
        *torch._C._get_sdp_priority_order(),
    )
