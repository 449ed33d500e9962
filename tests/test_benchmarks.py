"""What the benchmarks conclude from their figures. Nothing here is timed."""

import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_check, least_budgets, peers, tables
from benchmarks.setting import GPU_SIZES, Setting
from tests.helpers.reference import tiny_diffusers_model

ZEN_5 = {"avx512_f": True, "avx512_bf16": True}


@pytest.mark.parametrize(
    ("features", "aten", "onednn", "columns"),
    [
        ({}, "AVX2", "", ["AVX2", None]),
        ({"avx512_f": True}, "AVX512", "", ["AVX-512", None]),
        (ZEN_5, "AVX512", "", ["AVX-512", "bfloat16 instructions"]),
        (ZEN_5, "AVX2", "AVX2", ["AVX2", None]),
        (ZEN_5, "AVX2", "", [None, None]),
        (ZEN_5, "AVX512", "AVX2", [None, None]),
        ({}, "SVE256", "", [None, None]),
    ],
)
def test_the_target_follows_the_instructions_in_use(features, aten, onednn, columns, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: aten)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", onednn)
    assert [tables.instruction_set(dtype) for dtype in (torch.float32, torch.bfloat16)] == columns


def test_the_ratio_is_to_the_fastest_peer_that_agrees(monkeypatch):
    def wrong(setting, task, model):
        return lambda: 1.01 * peers.peer_run(setting, task, model)()

    entered = {"diffusers": peers.peer_run, "channels-last": peers.channels_last}
    entered |= {"wrong": wrong, "OpenVINO": peers.openvino}
    times = {"ours": 1.0, "diffusers": 4.0, "channels-last": 2.5, "wrong": 0.1}
    monkeypatch.setattr(tables, "CPU_PEERS", entered)
    monkeypatch.setattr(tables, "medians", lambda runs, _: {name: times[name] for name in runs})
    monkeypatch.setattr(tables, "_STEADY_SECONDS", float("inf"))
    monkeypatch.setattr(tables, "instruction_set", lambda _: "AVX2")
    monkeypatch.setitem(tables.PEER_SIZES, "wan", (5, 16, 16))
    monkeypatch.setattr(peers, "find_spec", lambda _: None)
    monkeypatch.setattr(Setting, "peer", lambda _: tiny_diffusers_model("wan21"))

    (row,) = tables.against_peers([Setting("wan", (), "cpu", torch.float32, 1)], tables.Selection(["encode"]))
    assert row.endswith("| disagrees, by 1.0e-02 | not installed | 2.50 | 2.6: MISSED |")


@pytest.mark.parametrize(("factor", "agrees"), [(1, True), (2, False)])
def test_fastvae_is_timed_only_if_it_agrees(factor, agrees, monkeypatch):
    class Decoder(torch.nn.Module):
        @classmethod
        def from_vae(cls, vae):
            decoder = cls()
            decoder.decode = lambda z: factor * vae.decode(z).sample
            return decoder

    monkeypatch.setitem(sys.modules, "fastvae", SimpleNamespace(FastVAEDecoder=Decoder))
    monkeypatch.setattr(peers, "find_spec", lambda _: True)
    monkeypatch.setattr(Setting, "peer", lambda _: tiny_diffusers_model("wan21"))
    setting = Setting("wan", (1, 16, 16), "cpu", torch.float32, 1)
    figure = gpu_check._measure_rival(setting, "decode", "fastvae")["fastvae"]
    assert isinstance(figure, float) if agrees else figure == "disagrees, by 1.0e+00"
    assert gpu_check._measure_rival(setting, "encode", "fastvae") == {"fastvae": "decodes only Wan"}


def test_the_gpu_report_judges_speed_on_hopper_and_reserved_memory_anywhere():
    def case(family):
        return Setting(family, GPU_SIZES[family]["decode"], "cuda", torch.bfloat16, 1), "decode"

    figures = {"ours": 1.0, "diffusers": 3.5, "compiled": 2.0}
    results = {
        case("wan2_2"): figures | {"fastvae": 0.9},
        case("wan"): figures | {"fastvae": "not installed"},
    }
    report = gpu_check.report(results, "NVIDIA H200")
    assert "| 3.50 (4.0: MISSED) | 0.90 (1.0: MISSED) |" in report
    assert "| not installed | 2.000 | 3.50 (3.0: met) | 2.00 (1.0: met) |" in report
    assert "3.50 (" not in gpu_check.report(results, "NVIDIA GeForce RTX 5090")

    budgets = {least_budgets.HISTORY_ONLY: {"peak": 15.9, "reserved": 16.5, "within": 3.0, "free": 2.0}}
    assert "| 16 | 15.90 | 16.50 OVER |" in gpu_check.report_budgets(budgets)
