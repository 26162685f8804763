"""Which part of a model each rank holds, and so which ranks need each other's KV."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """One TP rank, out of `ranks`."""

    rank: int = 0
    ranks: int = 1

    def part(self, size: int) -> range:
        """This rank's slice of `size` items. The ranks' slices differ in length by at most one."""
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, each KV head is replicated on several ranks."""
        if self.ranks <= total:
            return self.part(total)
        return range(head := self.rank * total // self.ranks, head + 1)

    def query_heads(self, total: int, kv_total: int) -> range:
        group, held = total // kv_total, self.kv_heads(kv_total)
        within = self.among_replicas(kv_total).part(group * len(held))
        return range(held.start * group + within.start, held.start * group + within.stop)

    def among_replicas(self, kv_total: int) -> "Shard":
        """This rank, among those that hold the same KV heads."""
        held = self.kv_heads(kv_total)
        replicas = [r for r in range(self.ranks) if Shard(r, self.ranks).kv_heads(kv_total) == held]
        return Shard(replicas.index(self.rank), len(replicas))


@dataclass(frozen=True)
class RankInfo:
    """One process's place among a server's TP ranks."""

    shard: Shard = Shard()
    local: Shard = Shard()  # its rank among the processes on its machine
    rendezvous: str = ""  # a URL for torch.distributed
    leader_host: str = ""  # rank 0's. Empty if the ranks reach it on loopback.
    may_see_only_its_gpu: bool = False  # as a launcher can arrange


SINGLE_RANK = RankInfo()


@dataclass(frozen=True)
class HeadRoute:
    """Consecutive KV heads that one prefill rank (`source`) sends to one decode rank (`target`)."""

    source: int
    target: int
    source_heads: range  # counted within each rank's own KV cache
    target_heads: range
    target_pool_heads: int  # how many KV heads the target rank holds

    def reversed(self, source_pool_heads: int) -> "HeadRoute":
        return HeadRoute(
            self.target,
            self.source,
            source_heads=self.target_heads,
            target_heads=self.source_heads,
            target_pool_heads=source_pool_heads,
        )


def head_routes(sources: int, targets: int, kv_heads: int) -> list[HeadRoute]:
    """Routes between two TP sizes, which give every target rank each of its KV heads exactly once.

    The first route goes from rank 0 to rank 0.
    """
    held = [Shard(rank, sources).kv_heads(kv_heads) for rank in range(sources)]
    routes = []
    for target in range(targets):
        wanted = Shard(target, targets).kv_heads(kv_heads)
        head = wanted.start
        while head < wanted.stop:
            replicas = [rank for rank, heads in enumerate(held) if head in heads]
            source = replicas[target % len(replicas)]  # spreads the sends over the replicas
            stop = min(wanted.stop, held[source].stop)
            here, there = (range(head - it.start, stop - it.start) for it in (held[source], wanted))
            routes.append(
                HeadRoute(
                    source,
                    target,
                    source_heads=here,
                    target_heads=there,
                    target_pool_heads=len(wanted),
                )
            )
            head = stop
    return routes


def return_routes(sources: int, targets: int, kv_heads: int) -> list[HeadRoute]:
    """Routes that, taken backwards, give every source rank each of its KV heads exactly once.

    They are among `head_routes`, except for a replica of a KV head that sends it to no target.
    """
    forward, routes = head_routes(sources, targets, kv_heads), []
    for back in head_routes(targets, sources, kv_heads):
        same_heads = (
            it for it in forward if (it.source, it.source_heads) == (back.target, back.target_heads)
        )
        heads = len(Shard(back.source, targets).kv_heads(kv_heads))
        routes.append(next(same_heads, back.reversed(heads)))
    return routes
