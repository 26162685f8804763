"""The real engine over a model whose KV is a hash of its prefix, so that any misplaced KV shows."""

import asyncio
from collections import Counter
from types import SimpleNamespace

from engine.engine import Engine
from engine.kv_cache.push import PushTable
from engine.speculation.proposer import DraftCost, Guess

BLOCK = 4
VOCABULARY = 40


def true_kv(tokens):
    kv = []
    for token in tokens:
        kv.append(hash((kv[-1] if kv else 0, token)))
    return kv


def draw(kv, seed, choice, position):
    return hash((*kv, seed, choice, position)) % VOCABULARY


class Oracle:
    """A proposer that is right three times in four."""

    needs_every_step = False

    def cost(self, draft):
        return DraftCost()

    def guess(self, drafts, *, max_catch_up_s):
        requests = [draft.chunk.sample_requests[-1] for draft in drafts]
        tokens = [
            draw(true_kv([*it.history, *it.draft]), it.sampling.seed, it.choice, it.position)
            for it in requests
        ]
        return [Guess(token + (token % 4 == 0), confidence=0.75) for token in tokens]

    def observe(self, outcomes):
        pass


class Pool:
    """Its offsets and sizes count blocks."""

    def __init__(self, blocks):
        self.blocks = [[0] * BLOCK for _ in range(blocks)]
        self.layout = SimpleNamespace(
            layers=1,
            draft_offset=0,
            head_bytes=1,
            block_bytes=1,
            ranges=lambda layer, runs, *_: runs,
        )

    def when_written(self):
        return lambda: True

    async def checksum(self, blocks, heads):
        await asyncio.sleep(0.01)
        return hash(tuple(tuple(self.blocks[block]) for block in blocks)) % 2**32


class Machine(Engine):
    """Timers stand in for the thread. Like a GPU, a `lazy` one computes after it has launched."""

    def __init__(self, world, config, *, emit, watchdog):
        self._loop = asyncio.get_running_loop()
        super().__init__(
            config,
            SimpleNamespace(launch=self._launch, parse_adapter=None),
            compile_grammar=None,
            emit=emit,
            watchdog=watchdog,
            new_proposer=lambda index: Oracle(),
            clock=self._loop.time,
        )
        self.pool, self.pushes, self.hung = Pool(config.num_blocks), PushTable(), False
        self._world, self._lazy = world, world.chance.random() < 0.5
        self._due, self._sampled = False, []
        self.step_s = world.chance.choice([0.002, 0.02, 0.08])

    def submit(self, command):
        super().submit(command)
        self._iterate_soon()

    def check_landing(self, block, content):
        """A put may land only in a block that awaits just that KV."""
        owners = [it for it in self._sequences() if block in it.blocks]
        jobs = {it.job for it in owners}
        assert len(jobs) == 1, f"a put landed in a block with {len(jobs)} owners"
        start = owners[0].blocks.index(block) * BLOCK
        held = self._scheduler.kv_cache.holds.get(owners[0].job.id)
        is_loading = (
            held and block in held.empty.values() and block not in self._scheduler.pool._key_of
        )
        in_use = owners[0].job.run or (owners[0].num_computed_tokens > start and not is_loading)
        assert not in_use, "a put landed in a block in use"
        expected = true_kv(owners[0].tokens)[start : start + BLOCK]
        assert content[: len(expected)] == expected, "a put brought another request's KV"

    def _sequences(self):
        return [it for job in self._scheduler.admitted.values() for it in job.sequences.values()]

    def _iterate_soon(self):
        if not self._due:
            self._due = True
            self._loop.call_later(
                self._world.chance.uniform(0, self.step_s), self._iterate_and_check
            )

    def _iterate_and_check(self):
        if self.hung:
            self._watchdog.begin(self._loop.time())
            return
        self._due = False
        if self._iterate():
            self._iterate_soon()
        scheduler = self._scheduler
        self._world.events["speculating steps"] += bool(scheduler.draft_tokens_accepted)
        owners = Counter(b for b, _ in {(b, it.job) for it in self._sequences() for b in it.blocks})
        held = (it for hold in scheduler.kv_cache.holds.values() for it in hold.cached.values())
        assert len({*owners, *held}) == scheduler.pool.used, "a block is held by nobody"
        for block, count in owners.items():
            assert count == 1 or block in scheduler.pool._key_of, "an open block has two owners"

    def _launch(self, chunks):
        tables = [list(chunk.blocks) for chunk in chunks]
        compute = lambda: self._compute(chunks, tables)  # noqa: E731
        return (lambda: compute) if self._lazy else compute

    def _compute(self, chunks, tables):
        earlier, self._sampled, blocks = self._sampled, [], self.pool.blocks
        for source, target in (pair for chunk in chunks for pair in chunk.copies):
            blocks[target] = blocks[source].copy()
        for chunk, table in zip(chunks, tables, strict=True):
            kv = [value for block in table for value in blocks[block]][: chunk.start]
            for at, token in enumerate(chunk.tokens, chunk.start):
                kv.append(hash((kv[-1] if kv else 0, earlier[-1 - token] if token < 0 else token)))
                blocks[table[at // BLOCK]][at % BLOCK] = kv[-1]
            for it in chunk.sample_requests:
                seen = kv[: len(kv) - chunk.draft_tokens + len(it.draft)]
                self._sampled.append(draw(seen, it.sampling.seed, it.choice, it.position))
        push_chunks = [chunk.push_chunk for chunk in chunks if chunk.push_chunk]
        self.pushes.put_layer(self.pool, push_chunks, layer=0)
        return self._sampled
