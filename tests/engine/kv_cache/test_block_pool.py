import itertools
import random
from statistics import mean

import pytest

from benchmarks.aging import SplitPair
from engine.kv_cache.block_pool import DEFAULT_PRIORITY, MAX_EMPTY_SHARE, BlockPool
from engine.kv_cache.empty_runs import EmptyRuns


def fill(pool, keys):
    """Holds a prompt whose blocks have these keys, or returns None."""
    cached = pool.match(keys)
    if blocks := pool.take(cached, len(keys) - len(cached)):
        for block, key in zip(blocks, keys, strict=True):
            pool.commit(block, key)
    return blocks


@pytest.mark.parametrize("seed", range(5))
def test_empty_runs_give_each_block_once_and_merge_back_into_one(seed):
    chance, empty, held = random.Random(seed), EmptyRuns(300), []
    for _ in range(1000):
        if empty.blocks and chance.random() < 0.5:
            count = chance.randint(1, min(60, empty.blocks))
            taken = empty.take(count, after=chance.choice([None, *held[-1:]]))
            assert len(taken) == count
            held += taken
        else:
            chance.shuffle(held)
            empty.add([held.pop() for _ in range(min(len(held), chance.randrange(60)))])
        assert len(set(held) & set(range(300))) == len(held) == 300 - empty.blocks
    empty.add(held)
    assert empty.take(300) == list(range(300))


def test_a_sequence_grows_into_its_neighbour_or_else_a_small_hole():
    pool = BlockPool(64)
    pool.take((), 64)
    pool.release([3, *range(10, 50)])
    assert pool.take((), 1, after=9) == [10]
    assert pool.take((), 1, after=60) == [3]


@pytest.mark.parametrize("seed", range(5))
def test_eviction_is_in_lru_order_and_runs_only_a_little_ahead(seed):
    chance, names, evicted = random.Random(seed), itertools.count(), []
    pool = BlockPool(640, lambda change, key: change == "removed" and evicted.append(key))
    prompts, held, unused = [[]], [], {}  # `unused` has the keys in LRU order
    for _ in range(600):
        prefix = chance.choice(prompts[-20:])[: chance.randrange(40)]
        keys = prefix + [next(names).to_bytes(4) for _ in range(chance.randint(1, 50))]
        reused = keys[: len(pool.match(keys))]
        if blocks := fill(pool, keys):
            prompts.append(keys)
            held.append((keys, blocks))
            for key in reused:
                unused.pop(key, None)
        assert evicted == list(unused)[: len(evicted)]
        if evicted:
            assert pool.capacity - len(pool.keys()) <= pool.capacity * MAX_EMPTY_SHARE
        while evicted:
            del unused[evicted.pop()]
        owners = {pair for it in held for pair in zip(*it, strict=True)}
        assert len({block for _, block in owners}) == len(owners) == pool.used
        if len(held) > 6:
            keys, blocks = held.pop(chance.randrange(len(held)))
            pool.release(blocks)
            in_use = {key for other, _ in held for key in other}
            unused |= dict.fromkeys(key for key in reversed(keys) if key not in in_use)
    cached = set(pool.keys())
    assert all(len(pool.match(keys)) == len(cached.intersection(keys)) for keys in prompts)


@pytest.mark.parametrize(("priority", "evicts_more"), [(DEFAULT_PRIORITY, True), (90, False)])
def test_a_retained_block_is_never_evicted_just_to_make_a_run(priority, evicts_more):
    pool = BlockPool(256)
    blocks = fill(pool, [bytes([n]) for n in range(256)])
    pool.retain(blocks, priority, duration_s=5)
    pool.release(blocks[::2])
    pool.release(blocks[1::2])
    pool.take((), 8)
    assert (len(pool.keys()) < 256 - 8) == evicts_more


def test_a_prompt_lies_in_few_runs_after_both_pools_have_aged():
    pair, runs = SplitPair(pool_blocks=4096, block_size=16), []
    pair.serve(400)
    for _ in range(10):
        pair.serve(5)
        runs.append(sum(map(len, pair.push_prompt(2048))))
    assert min(len(it.pool.keys()) for it in (pair.prefill, pair.decode)) > 0.9 * 4096
    assert mean(runs) < 128 / 4
