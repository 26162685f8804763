import itertools

from engine.distributed.sharding import Shard, head_routes


def test_each_query_head_is_on_one_rank_with_its_kv_head():
    for kv_heads, group in itertools.product(range(1, 9), range(1, 6)):
        for ranks in range(1, kv_heads * group + 1):
            shards = [Shard(rank, ranks) for rank in range(ranks)]
            held = [shard.query_heads(kv_heads * group, kv_heads) for shard in shards]
            assert [head for heads in held for head in heads] == list(range(kv_heads * group))
            for shard, heads in zip(shards, held, strict=True):
                assert {head // group for head in heads} == set(shard.kv_heads(kv_heads))


def test_each_rank_of_a_node_gets_each_of_its_heads_once_and_every_source_rank_0_leads():
    for kv_heads, sources, targets in itertools.product(range(1, 9), repeat=3):
        routes, got = head_routes(sources, targets, kv_heads), {}
        for route in routes:
            sent = Shard(route.source, sources).kv_heads(kv_heads)
            for here, there in zip(route.source_heads, route.target_heads, strict=True):
                got.setdefault(route.target, []).append((there, sent[here]))
        wanted = {n: list(enumerate(Shard(n, targets).kv_heads(kv_heads))) for n in range(targets)}
        assert got == wanted
        assert (routes[0].source, routes[0].target) == (0, 0)
