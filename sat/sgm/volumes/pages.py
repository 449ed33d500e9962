"""Memory for large CPU tensors on Linux, mapped apart from glibc's heap, where it would leave holes."""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_HUGE_PAGE = 2**21

_spare: ContextVar[list[mmap.mmap] | None] = ContextVar("spare", default=None)


@contextmanager
def reusing_pages() -> Iterator[None]:
    """Within this, a freed tensor's pages serve the next one, since new ones cost as much as a norm.

    No more is ever mapped than was in use at once, and the spare pages go back to the system at the end.
    """
    if _spare.get() is not None:
        yield
        return
    token = _spare.set([])
    try:
        yield
    finally:
        _spare.reset(token)


def own_pages(size: int) -> torch.UntypedStorage:
    """A storage of `size` bytes. Raises `OSError` if there are no huge pages, or no memory."""
    mapped = size + -size % _HUGE_PAGE
    pages = _reused(mapped) or _new(mapped)
    lease = memoryview(pages)[:size]  # lives as long as the storage
    weakref.finalize(lease, _release, pages)
    return torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()


def _new(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)  # faults of 4 KiB take ten times as long
    return pages


def _reused(size: int) -> mmap.mmap | None:
    spare = _spare.get()
    if not spare:
        return None
    pages = min(spare, key=lambda each: abs(len(each) - size))
    spare.remove(pages)
    growth = size - len(pages)
    while spare and growth > 0:
        growth -= len(spare.pop())
    pages.resize(size)
    return pages


def _release(pages: mmap.mmap) -> None:
    if (spare := _spare.get()) is not None:
        spare.append(pages)
