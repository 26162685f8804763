"""Where a block's bytes lie in one rank's KV pool."""

import functools
from dataclasses import dataclass

import numpy as np

from engine.distributed.sharding import HeadRoute
from kv_transfer.interface import RangeArray

# Part of the fingerprint. One layer of a run of blocks is contiguous, and so is one head of a
# block. Keys are transposed, so that a CPU can score a vector of keys with no sum across lanes.
LAYOUT = "layer/block/head/(K:dim,token|V:token,dim)"

BlockRuns = list[tuple[int, int, int]]  # of (first source block, first target block, count)


@dataclass(frozen=True, kw_only=True)
class KVLayout:
    layers: int
    blocks: int
    kv_heads: int
    head_bytes: int  # of one head's keys and values, in one layer of one block
    draft: "KVLayout | None" = None  # a second pool, from `draft_offset` bytes on
    draft_offset: int = 0

    @property
    def block_bytes(self) -> int:
        return self.layers * self.kv_heads * self.head_bytes

    def ranges(
        self, layer: int, runs: BlockRuns, target_pool_blocks: int, route: HeadRoute
    ) -> RangeArray:
        """The byte ranges that move one layer of `runs` to another pool, for the route's heads."""
        here = layer * self.blocks * self.kv_heads * self.head_bytes
        there = layer * target_pool_blocks * route.target_pool_heads * self.head_bytes
        first_layer = _first_layer(self, tuple(map(tuple, runs)), route)
        return first_layer + np.array([here, there, 0], np.int64)

    def draft_ranges(
        self, runs: BlockRuns, target_pool_blocks: int, target_offset: int
    ) -> RangeArray:
        """The byte ranges that move all layers of `runs` to a draft pool at `target_offset`."""
        assert self.draft
        heads = range(self.draft.kv_heads)
        route = HeadRoute(
            0, 0, source_heads=heads, target_heads=heads, target_pool_heads=len(heads)
        )
        layers = range(self.draft.layers)
        ranges = [self.draft.ranges(layer, runs, target_pool_blocks, route) for layer in layers]
        return np.concatenate(ranges) + np.array([self.draft_offset, target_offset, 0], np.int64)

    def blocks_at(self, ranges: list[tuple[int, int]]) -> list[int]:
        """The blocks that these (offset, size) ranges touch, in any layer of either pool."""
        unit, in_draft = self.kv_heads * self.head_bytes, []
        if self.draft:
            edge = self.draft_offset
            ends = [(max(0, offset - edge), offset + size - edge) for offset, size in ranges]
            in_draft = self.draft.blocks_at([(at, end - at) for at, end in ends if end > 0])
            ranges = [(at, min(size, edge - at)) for at, size in ranges if at < edge]
        spans = (range(offset // unit, -(-(offset + size) // unit)) for offset, size in ranges)
        return list({index % self.blocks for span in spans for index in span}.union(in_draft))


@functools.lru_cache(maxsize=256)  # A step asks for the same runs once in each layer.
def _first_layer(
    layout: KVLayout, runs: tuple[tuple[int, ...], ...], route: HeadRoute
) -> RangeArray:
    rows = np.array(runs, np.int64).reshape(-1, 3)
    if not len(route.source_heads) == layout.kv_heads == route.target_pool_heads:
        # Other heads lie between this route's, so each block is a range of its own.
        counts = rows[:, 2]
        within_run = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        rows = np.repeat(rows, counts, axis=0)
        rows[:, :2] += within_run[:, None]
        rows[:, 2] = 1
    rows *= [layout.kv_heads, route.target_pool_heads, len(route.source_heads)]  # now in heads
    rows += [route.source_heads.start, route.target_heads.start, 0]
    return rows * layout.head_bytes
