"""What people run when they care about speed. Each peer turns diffusers' model into a run of one task."""

import copy
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import Run
from benchmarks.setting import PUBLISHED, Setting
from benchmarks.speed import call_peer, peer_run, task_input

Peer = Callable[[Setting, str, Any], Run]
"""From a setting, a task, and diffusers' model in the setting's type, which it leaves as it is."""

AGREEMENT = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The most `difference` from diffusers. Rounding stays far below these, and another model far above."""

_TRACED_SIDE = 32  # in pixels


class UnavailableError(Exception):
    """The peer cannot run this case. The message says why, in a few words."""


def difference(result: Tensor, reference: Tensor) -> float:
    """Relative L2, or infinity for another shape."""
    if result.shape != reference.shape:
        return float("inf")
    return float((result.float() - reference).norm() / reference.float().norm())


def verdict(ratio: float, target: float | None) -> str:
    return "-" if target is None else f"{target:.1f}: {'met' if ratio >= target else 'MISSED'}"


def channels_last(setting: Setting, task: str, model: Any) -> Run:
    return peer_run(setting, task, _with_channels_last(model))


def compiled(setting: Setting, task: str, model: Any) -> Run:
    """`torch.compile` of `channels_last`, for fixed shapes. The first run compiles."""
    torch.compiler.reset()  # or earlier cases would use up the limit on recompilations
    options = {}
    if setting.device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
        options["cpp.simdlen"] = 256  # the disk cache's key holds the options, and not the instruction set
    model = _with_channels_last(model)
    for network in (model.encoder, model.decoder):
        network.compile(dynamic=False, options=options)
    return peer_run(setting, task, model)


def openvino(setting: Setting, task: str, model: Any) -> Run:
    """The model converted for this one shape, computing in the setting's type on PyTorch's thread count."""
    if find_spec("openvino") is None:
        raise UnavailableError("not installed")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # a benchmark reports to no one
    import openvino as ov

    exact = replace(setting, dtype=torch.float32)
    x = task_input(exact, task)
    # Tracing runs the model, and leaves height and width open.
    example = task_input(replace(exact, size=(setting.size[0], _TRACED_SIDE, _TRACED_SIDE)), task)
    properties = {
        "INFERENCE_PRECISION_HINT": "f32" if setting.dtype == torch.float32 else "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # a virtual machine's cores may all be siblings
        "PERFORMANCE_HINT": "LATENCY",
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(_Task(task, copy.deepcopy(model).float()), example, check_trace=False)
            converted = ov.convert_model(traced, example_input=example, input=[list(x.shape)])
        runner = ov.Core().compile_model(converted, "CPU", properties)
    except Exception as error:  # its front ends share no narrower base
        raise UnavailableError("does not convert") from error
    if torch.backends.cpu.get_cpu_capability() == "AVX2" and _uses_avx512(runner):
        raise UnavailableError("not held to AVX2")
    request = runner.create_infer_request()
    return lambda: torch.from_numpy(request.infer([x.numpy()], share_inputs=True, share_outputs=True)[0])


def fastvae(setting: Setting, task: str, model: Any) -> Run:
    """The `fastvae` package: Triton kernels for Wan's decoders."""
    if reason := why_no_fastvae(setting, task):
        raise UnavailableError(reason)
    from fastvae import FastVAEDecoder

    decoder = FastVAEDecoder.from_vae(copy.deepcopy(model)).to(setting.device)
    latent = setting.latent()
    return lambda: decoder.decode(latent)


def why_no_fastvae(setting: Setting, task: str) -> str | None:
    if task != "decode" or PUBLISHED[setting.family][0] != "AutoencoderKLWan":
        return "decodes only Wan"
    return None if find_spec("fastvae") else "not installed"


CPU_PEERS: dict[str, Peer] = {
    "diffusers": peer_run,
    "channels-last": channels_last,
    "compiled": compiled,
    "OpenVINO": openvino,
}


class _Task(nn.Module):
    def __init__(self, task: str, model: Any) -> None:
        super().__init__()
        self.task = task
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return call_peer(self.model, self.task, x)


def _with_channels_last(model: Any) -> Any:
    """A copy. `Module.to` takes one memory format, and video VAEs have both 2-D and 3-D convolutions."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if module.weight.ndim == 4 else torch.channels_last_3d
            module.weight.data = module.weight.data.to(memory_format=layout)
    return model


def _uses_avx512(runner: Any) -> bool:
    kernels = (op.get_rt_info()["primitiveType"].astype(str) for op in runner.get_runtime_model().get_ops())
    return any("avx512" in name for name in kernels)
