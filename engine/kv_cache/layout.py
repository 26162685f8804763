"""Where a block's bytes lie in one rank's KV pool."""

from dataclasses import dataclass

from engine.distributed.sharding import HeadRoute
from kv_transfer.interface import Range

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

    def ranges(
        self, layer: int, runs: BlockRuns, target_pool_blocks: int, route: HeadRoute
    ) -> list[Range]:
        """The byte ranges that move one layer of `runs` to another pool, for the route's heads."""
        head, size = self.head_bytes, self.kv_heads * self.head_bytes
        here, there = layer * self.blocks, layer * target_pool_blocks
        if len(route.source_heads) == self.kv_heads == route.target_pool_heads:
            return [((here + a) * size, (there + b) * size, count * size) for a, b, count in runs]
        return [
            (
                (here + a + n) * size + route.source_heads.start * head,
                ((there + b + n) * route.target_pool_heads + route.target_heads.start) * head,
                len(route.source_heads) * head,
            )
            for a, b, count in runs
            for n in range(count)
        ]

    def blocks_at(self, ranges: list[tuple[int, int]]) -> list[int]:
        """The blocks that these (offset, size) ranges touch, in any layer."""
        unit = self.kv_heads * self.head_bytes
        spans = (range(offset // unit, -(-(offset + size) // unit)) for offset, size in ranges)
        return list({index % self.blocks for span in spans for index in span})
