import numpy as np
import pytest

from engine.distributed.sharding import Shard, head_routes
from engine.kv_cache.layout import KVLayout

HEADS, HEAD_BYTES = 6, 5
RUNS = [(1, 7, 3), (6, 0, 1), (4, 2, 2)]


@pytest.mark.parametrize(("sources", "targets"), [(1, 1), (2, 1), (1, 2), (2, 3), (4, 4), (12, 2)])
def test_ranges_move_each_head_of_each_block_to_its_place(sources, targets):
    whole = np.random.default_rng(0).integers(1, 255, (2, 8, HEADS, HEAD_BYTES))
    expected = np.zeros((2, 10, HEADS, HEAD_BYTES), int)
    for source, target, count in RUNS:
        expected[1, target : target + count] = whole[1, source : source + count]
    wanted = [expected[:, :, Shard(rank, targets).kv_heads(HEADS)] for rank in range(targets)]
    got = [np.zeros(it.size, int) for it in wanted]
    for route in head_routes(sources, targets, HEADS):
        heads = Shard(route.source, sources).kv_heads(HEADS)
        layout = KVLayout(layers=2, blocks=8, kv_heads=len(heads), head_bytes=HEAD_BYTES)
        held = whole[:, :, heads].ravel()
        for source, target, size in layout.ranges(1, RUNS, 10, route):
            got[route.target][target : target + size] = held[source : source + size]
    assert all((it == want.ravel()).all() for it, want in zip(got, wanted, strict=True))
