"""Which part of a model each rank holds, and so which ranks need each other's KV."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1

    def part(self, size: int) -> range:
        """Its share of `size` things. Shares differ by at most one."""
        return range(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def kv_heads(self, total: int) -> range:
        """With more ranks than KV heads, several hold a copy of the same one."""
        if self.ranks <= total:
            return self.part(total)
        return range(head := self.rank * total // self.ranks, head + 1)

    def query_heads(self, total: int, kv_total: int) -> range:
        group, held = total // kv_total, self.kv_heads(kv_total)
        within = self._among_copies(kv_total).part(group * len(held))
        return range(held.start * group + within.start, held.start * group + within.stop)

    def _among_copies(self, kv_total: int) -> "Shard":
        held = self.kv_heads(kv_total)
        copies = [r for r in range(self.ranks) if Shard(r, self.ranks).kv_heads(kv_total) == held]
        return Shard(copies.index(self.rank), len(copies))


@dataclass(frozen=True)
class RankInfo:
    """One process's place among a server's ranks."""

    shard: Shard = Shard()
    local: Shard = Shard()  # among those on its machine
    rendezvous: str = ""  # a URL for torch.distributed
    leader_host: str = "127.0.0.1"


SINGLE_RANK = RankInfo()


@dataclass(frozen=True)
class HeadRoute:
    """Neighbouring KV heads that one rank of a prefill server writes to one rank of a node."""

    source: int
    target: int
    source_heads: range  # counted within each rank's own pool
    target_heads: range
    target_pool_heads: int


def head_routes(sources: int, targets: int, kv_heads: int) -> list[HeadRoute]:
    """Every head of every target is in just one. The first joins the two ranks 0."""
    held = [Shard(rank, sources).kv_heads(kv_heads) for rank in range(sources)]
    found = []
    for target in range(targets):
        wanted = Shard(target, targets).kv_heads(kv_heads)
        head = wanted.start
        while head < wanted.stop:
            copies = [rank for rank, heads in enumerate(held) if head in heads]
            source = copies[target % len(copies)]  # so that they share the work
            stop = min(wanted.stop, held[source].stop)
            here, there = (range(head - it.start, stop - it.start) for it in (held[source], wanted))
            found.append(HeadRoute(source, target, here, there, len(wanted)))
            head = stop
    return found
