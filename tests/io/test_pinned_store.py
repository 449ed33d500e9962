"""The store in pinned memory, on a stand-in for CUDA that finds copies which no stream's order protects."""

import gc
import platform
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sgm.errors import UserError
from sgm.io import pinned, stores
from sgm.io.stores import PinnedStore
from sgm.volumes.boxes import Box
from sgm.volumes.spill import Spilled
from sgm.volumes.volume import TensorVolume
from tests.helpers.models import SPILL_ALL, assert_same, model, noise, scheduled
from vae_modules import Plan

CPU = torch.device("cpu")
GIB = 2**30


class Stream:
    """`seen` holds how many copies of each stream are sure to be complete before this one's next."""

    def __init__(self):
        self.seen = {self: 0}

    def record_event(self):
        return SimpleNamespace(seen=dict(self.seen), synchronize=lambda: None)

    def wait_event(self, event):
        for stream, count in event.seen.items():
            self.seen[stream] = max(count, self.seen.get(stream, 0))

    wait_stream = wait_event


class Cuda(TorchDispatchMode):
    """Keeps CUDA's accounts for CPU tensors. As a mode, it fails on a copy that races with another."""

    def __init__(self):
        super().__init__()
        self.streams = {name: Stream() for name in ("computing", "up", "down")}
        self.current = self.streams["computing"]
        self.allocating = set()  # the streams that have allocated device memory
        self.blocks = []  # all that is pinned, in use or cached
        self.limit = float("inf")
        self._accesses = []

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    def empty(self, *shape, pin_memory=False, _empty=torch.empty, **options):
        x = _empty(*shape, **options)
        if not pin_memory:
            self.allocating.add(self.current)
        elif self.pinned() + x.nbytes > self.limit:
            raise RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be reported later")
        else:
            self.blocks.append((weakref.ref(x), x.nbytes))
        return x

    def pinned(self):
        return sum(size for _, size in self.blocks)

    def release(self):
        self.blocks = [(block, size) for block, size in self.blocks if block() is not None]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[0].dtype == torch.uint8:
            self.current.seen[self.current] += 1
            self._access(args[0], writes=True)
            self._access(args[1], writes=False)
        return function(*args, **kwargs or {})

    def _access(self, x, writes):
        start = x.data_ptr()
        for other, wrote, stream, count in self._accesses:
            overlaps = other.data_ptr() < start + len(x) and start < other.data_ptr() + len(other)
            if overlaps and (writes or wrote):
                assert self.current.seen.get(stream, 0) >= count, "two streams race"
        self._accesses.append((x, writes, self.current, self.current.seen[self.current]))


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    fake = Cuda()

    def statistics():  # as before torch 2.13, whose `active_bytes` only rises
        return {"allocated_bytes.current": fake.pinned(), "active_bytes.current": 100 * GIB}

    monkeypatch.setattr(torch, "empty", fake.empty)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(torch._C, "_host_emptyCache", fake.release, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: fake.current)
    monkeypatch.setattr(torch.cuda, "stream", fake.stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch.cuda, "host_memory_stats", statistics)
    monkeypatch.setattr(stores, "copy_stream", lambda _, direction: fake.streams[direction])
    monkeypatch.setattr(pinned, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    yield fake
    if fake.pinned():
        gc.collect()  # a traceback may hold a store, whose last act needs the stand-in


def machine(monkeypatch, available, system="Linux", release="6.8.0-generic"):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=40 * GIB, available=available)
    )
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "release", lambda: release)


@pytest.mark.parametrize("ahead_bytes", [16 * 25, 2**16])
def test_boxes_come_back_in_order_and_only_the_computing_stream_allocates(ahead_bytes, cuda):
    x = noise(2, 3, 2, 3, 5).bfloat16()
    boxes = [Box.of(x.shape), Box(range(1, 2), range(1, 3), range(2, 5))] * 2
    with cuda:
        spilled = Spilled.of(TensorVolume(x), PinnedStore(CPU, 64, ahead_bytes), 2**9)
        for box in boxes:
            assert torch.equal(spilled.read(box), box.crop(x))
    assert cuda.allocating == {cuda.streams["computing"]}


def test_the_stand_in_finds_a_missing_wait(cuda, monkeypatch):
    monkeypatch.setattr(cuda.streams["up"], "wait_event", lambda _: None)
    x = noise(1, 1, 1, 2, 2)
    with cuda, pytest.raises(AssertionError, match="race"):
        Spilled.of(TensorVolume(x), PinnedStore(CPU, 64, 256), 2**9).read(Box.of(x.shape))


@pytest.mark.parametrize(
    ("available", "system", "release", "expected"),
    [
        (10, "Linux", "6.8.0-generic", 10),
        (39, "Linux", "6.8.0-generic", 36),
        (39, "Windows", "11", 18),
        (39, "Linux", "6.6.87.2-microsoft-standard-WSL2", 18),
    ],
)
def test_what_is_free_is_capped_and_does_not_fall_from_call_to_call(
    available, system, release, expected, cuda, monkeypatch
):
    machine(monkeypatch, available * GIB, system, release)
    store = PinnedStore(CPU, 64, 256)
    store.allocate(640)  # dropped at once, so PyTorch only caches it
    assert store.free_bytes() == expected * GIB


def test_blocks_in_use_count_against_the_cap(cuda, monkeypatch):
    machine(monkeypatch, 39 * GIB)
    store = PinnedStore(CPU, 64, 256)
    held = store.allocate(640)
    assert store.free_bytes() == 36 * GIB - 64 * len(held.blocks)


def test_a_training_loop_keeps_its_blocks_and_counts_them_as_free(cuda, monkeypatch):
    machine(monkeypatch, 10 * GIB)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pinned.keeping_pinned():
        PinnedStore(CPU, 64, 256).allocate(640)
        assert PinnedStore(CPU, 64, 256).free_bytes() == 10 * GIB + 640
        assert cuda.pinned() == 640
    assert cuda.pinned() == 0


def test_a_refusal_to_pin_says_what_to_do(cuda):
    cuda.limit = 100
    with pytest.raises(UserError, match=r"Cannot pin .*\(CUDA error: out of memory\).*plan\.offload"):
        PinnedStore(CPU, 64, 256).allocate(128)


def test_a_tensor_keeps_its_store_pinned_and_no_longer(cuda):
    spilled = Spilled.of(TensorVolume(noise(1, 2, 2, 4, 4)), PinnedStore(CPU, 64, 256), 2**9)
    cuda.release()
    assert cuda.pinned() == spilled.nbytes
    del spilled
    assert cuda.pinned() == 0


@torch.no_grad()
def test_a_call_leaves_nothing_pinned(cuda, monkeypatch, tmp_path):
    vae = model("frame_norms", Plan(chunk_frames=4, offload=tmp_path))
    z = noise(1, 2, 3, 2, 2)
    expected = vae.decode(z)
    peaks = []

    def open_pinned(device, folder, block_bytes, ahead_bytes):
        store = PinnedStore(device, block_bytes, ahead_bytes)
        weakref.finalize(store, lambda: peaks.append(cuda.pinned()))  # runs before the store's own
        return store

    monkeypatch.setattr("sgm.inference.budgets.open_store", open_pinned)
    gc.disable()  # the release must not wait for a collection
    try:
        with scheduled(**SPILL_ALL):
            for _ in range(2):
                assert_same(vae.decode(z), expected)
                assert peaks.pop() > 0 and cuda.pinned() == 0
    finally:
        gc.enable()
