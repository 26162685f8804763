"""Fits the attention kernels' tiles to a card's shared memory.

No other kernel needs this: their tiles do not grow with the model, and fit every card.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton

from common.errors import StartupError

MIN_TILE = 16  # the smallest side that `tl.dot` takes
SCRATCH_BYTES = 1536  # for reductions, barriers and block numbers


@dataclass(frozen=True)
class Card:
    major: int  # of its compute capability
    shared_bytes: int  # the most that one program may use
    has_fp8: bool  # FP8 tensor cores and conversions, which came with sm_89

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":  # Triton's interpreter gets an L4's tiles.
            return cls(major=8, shared_bytes=101_376, has_fp8=True)
        properties = triton.runtime.driver.active.utils.get_device_properties(device.index or 0)
        major, minor = torch.cuda.get_device_capability(device)
        return cls(major, properties["max_shared_mem"], has_fp8=(major, minor) >= (8, 9))

    @property
    def is_hopper(self) -> bool:
        return self.major == 9

    def code_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which kernels take codes of `dtype`. Without FP8, they decode its bytes."""
        return torch.uint8 if dtype == torch.float8_e4m3fn and not self.has_fp8 else dtype


def fit_attention(
    options: dict[str, Any], *, card: Card, item_bytes: int, group_tile: int
) -> dict[str, Any]:
    """Halves a launch's tiles until they fit. A query tile holds at least one token's heads."""
    fitted = dict(options)
    while (needed := attention_bytes(fitted, card=card, item_bytes=item_bytes)) > card.shared_bytes:
        queries, keys = fitted["QUERY_TILE"], fitted["KEY_TILE"]
        if queries > max(keys, group_tile):
            fitted["QUERY_TILE"] //= 2
        elif keys > MIN_TILE:
            fitted["KEY_TILE"] //= 2
        else:
            raise StartupError(
                f"attention with heads of size {fitted['HEAD_DIM']} needs {needed:,} bytes of "
                f"shared memory, and this GPU has {card.shared_bytes:,}: use --kernels reference"
            )
    return fitted


def attention_bytes(options: dict[str, Any], *, card: Card, item_bytes: int) -> int:
    """An upper bound on what Triton allocates: queries, scores, and buffers of keys and values."""
    queries, keys, dim = options["QUERY_TILE"], options["KEY_TILE"], options["DIM_TILE"]
    # Half of the pipeline's stages go to the block table's loads.
    buffers = max(1, (options["num_stages"] - 1) // 2)
    if card.major in (9, 10, 11) and queries >= 64:  # An asynchronous matmul holds one more.
        buffers += 1
    items: int = queries * dim + queries * keys + buffers * 2 * keys * dim
    return items * item_bytes + SCRATCH_BYTES
