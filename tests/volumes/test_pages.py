"""Large CPU tensors: their pages are reused within a chunk, and returned after it."""

import sys

import psutil
import pytest
import torch

from sgm.volumes.pages import reusing_pages
from sgm.volumes.volume import allocate

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use PyTorch's allocator")

MIB = 2**20


def filled(size, value):
    return allocate([size], torch.uint8, torch.device("cpu")).fill_(value)


def resident():
    return psutil.Process().memory_info().rss


def test_pages_are_reused_only_when_no_view_is_left():
    with reusing_pages():
        kept = filled(20 * MIB, 1)[5:]
        other = filled(20 * MIB, 2)
        address = other.data_ptr()
        del other
        assert filled(20 * MIB - 3, 3).data_ptr() == address
        assert kept.min() == kept.max() == 1


def test_a_storage_holds_nothing_of_the_tensor_before_it():
    with reusing_pages():
        filled(40 * MIB, 1)
        assert filled(17 * MIB + 1, 2).untyped_storage().nbytes() == 17 * MIB + 1


def test_spare_pages_never_add_to_the_peak_and_are_returned():
    before = resident()
    with reusing_pages():
        first = [filled(40 * MIB, 1) for _ in range(3)]
        first.clear()
        large = filled(120 * MIB, 2)
        assert resident() - before < 140 * MIB
        del large
    assert resident() - before < 20 * MIB
