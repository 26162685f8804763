"""Gives tensors' memory back to the system, while the tensors themselves stay in their model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from engine.kernels.host_memory import ALIGNMENT_BYTES, release_pages


class ReleasedMemory:
    """Nothing may read the tensors until `restore`, after which their contents are undefined.

    Host memory keeps its addresses. A GPU's gets new ones, which outdates CUDA graphs.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        reserved_bytes = torch.cuda.memory_reserved()
        by_storage = defaultdict[torch.UntypedStorage, list[Tensor]](list)
        for tensor in tensors:
            by_storage[tensor.untyped_storage()].append(tensor)
        self._sizes = {it: it.nbytes() for it in by_storage if not keeps_addresses(it)}
        for storage in by_storage.keys() - self._sizes.keys():
            for start, end in _spans(by_storage[storage]):
                release_pages(start, end)
        self.free_device_memory()
        # This includes the memory of dropped graphs and of activations, which steps need again.
        self._freed_bytes = reserved_bytes - torch.cuda.memory_reserved()

    def restore(self) -> bool:
        """False if the GPU has no room, and then nothing is held."""
        if self._freed_bytes > 0 and torch.cuda.mem_get_info()[0] < self._freed_bytes:
            return False
        try:
            for storage, size_bytes in self._sizes.items():
                storage.resize_(size_bytes)
        except torch.OutOfMemoryError:
            self.free_device_memory()
            return False
        return True

    def free_device_memory(self) -> None:
        for storage in self._sizes:
            storage.resize_(0)
        torch.cuda.empty_cache()


def keeps_addresses(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu"


def _spans(tensors: list[Tensor]) -> Iterator[tuple[int, int]]:
    """Their address ranges. Neighbours in an arena are joined, so that whole huge pages go."""
    dense = (it for it in tensors if it.is_contiguous())
    start = end = 0
    for address, size_bytes in sorted((it.data_ptr(), it.nbytes) for it in dense):
        if address >= end + ALIGNMENT_BYTES:
            yield start, end
            start = address
        end = max(end, address + size_bytes)
    yield start, end
