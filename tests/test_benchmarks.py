"""What the benchmarks conclude from their figures. Nothing here is timed."""

import pytest
import torch

from benchmarks import peers, tables
from benchmarks.setting import Setting
from tests.reference import tiny_diffusers_model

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

    (row,) = tables.against_peers([Setting("wan", (), "cpu", torch.float32, 1)], ["encode"])
    assert row.endswith("| disagrees, by 1.0e-02 | not installed | 2.50 | 2.6: MISSED |")
