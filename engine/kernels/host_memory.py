"""Host memory in huge pages, which spares the TLB when a step streams through the weights."""

import contextlib
import ctypes
import mmap

import torch

HUGE_PAGE_BYTES = 2 << 20
ARENA_BYTES = 256 << 20
ALIGNMENT_BYTES = 64  # of the tensors in an arena


def allocate(size_bytes: int) -> torch.Tensor:
    """Zeroed bytes, aligned to a huge page. A page takes up memory only once it is written."""
    region = mmap.mmap(-1, size_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or huge pages are off
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE_BYTES
    return whole[start : start + size_bytes]


def release_freed() -> None:
    """Returns freed memory to the system. glibc would keep what loading's temporaries took."""
    with contextlib.suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def release_pages(start: int, end: int) -> None:
    """Frees the whole pages between two addresses, which stay valid but lose their contents."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        address, size_bytes = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        ctypes.CDLL(None).madvise(address, size_bytes, mmap.MADV_DONTNEED)


class Arena:
    """Packs tensors that are smaller than a huge page next to each other."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, size_bytes: int) -> torch.Tensor:
        if size_bytes > len(self._rest):
            self._rest = allocate(max(size_bytes, ARENA_BYTES))
        padded_bytes = size_bytes + -size_bytes % ALIGNMENT_BYTES
        place, self._rest = self._rest[:size_bytes], self._rest[padded_bytes:]
        return place
