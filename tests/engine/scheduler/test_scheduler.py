"""The scheduler and the block pool, against a pool of plain lists that shows any misplaced KV."""

import copy
import random
from array import array

import pytest

from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import BlockHashes, BlockPool
from engine.messages import (
    BlockTable,
    CacheKeyExtras,
    Destination,
    JobInput,
    Load,
    NoRoom,
    Park,
    PinSession,
    Preempted,
    Receive,
    Rejected,
    Release,
    Reserve,
    Reserved,
    Retention,
    Run,
    Stop,
    UnpinSession,
)
from engine.plan import block_runs
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

SIZE = 4


def next_token(tokens, choice=0):
    return hash((*tokens, choice)) % 3


class Rig:
    """Each slot records the whole prefix that it was computed from."""

    def __init__(self, blocks=64, sequences=8, token_budget=16, max_stall_tokens=None):
        self.scheduler = Scheduler(
            SchedulerConfig(
                num_blocks=blocks,
                block_size=SIZE,
                max_num_seqs=sequences,
                token_budget=token_budget,
                max_stall_tokens=max_stall_tokens,
            )
        )
        self.slots, self.running, self.sampled = {}, [], []

    def step(self):
        self.scheduler.complete(chunks := self.scheduler.plan(), self.compute(chunks))
        return chunks

    def step_overlapped(self):
        """As on a GPU: a step is launched before the one that is running has completed."""
        scheduler, earlier, sampled = self.scheduler, self.running, self.sampled
        self.running = scheduler.plan_overlapped(earlier) if earlier else scheduler.plan()
        self.sampled = self.compute(self.running)
        scheduler.complete(earlier, sampled)
        scheduler.settle(self.running)
        return self.running

    def compute(self, chunks):
        sampled = []
        for source, target in (pair for chunk in chunks for pair in chunk.copies):
            for slot in range(SIZE):
                self.slots[target, slot] = self.slots.get((source, slot))
        for chunk in chunks:
            where = [(chunk.blocks[p // SIZE], p % SIZE) for p in range(len(chunk.blocks) * SIZE)]
            prefix = self.slots[where[chunk.start - 1]] if chunk.start else ()
            for position in range(chunk.start):
                assert self.slots[where[position]] == prefix[: position + 1]
            for position, token in enumerate(chunk.tokens, chunk.start):
                token = self.sampled[-1 - token] if token < 0 else token
                self.slots[where[position]] = prefix = (*prefix, token)
            sampled += [
                next_token(prefix, sample_request.choice)
                for sample_request in chunk.sample_requests
            ]
        return sampled

    def start(self, job_id, tokens, max_tokens=1, salt="", destination=None, pin_id=None, **work):
        work = JobInput(tokens, CacheKeyExtras(salt), arrived_at=job_id, **work)
        self.scheduler.handle(Reserve(job_id, work, pin_id=pin_id))
        self.scheduler.plan()  # A plan changes nothing that a second one would not.
        reserved = dict(self.scheduler.take_events())[job_id]
        self.scheduler.handle(Run(job_id, SamplingParams(max_tokens), destination=destination))
        return reserved.tables[0]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("step", [Rig.step, Rig.step_overlapped])
def test_random_requests_all_end_right_and_leak_nothing(seed, step):
    source = random.Random(seed)
    rig = Rig(source.randint(22, 40), source.randint(3, 8), source.randint(8, 24))
    scheduler, stem = rig.scheduler, [source.randrange(3) for _ in range(20)]
    arrivals = [
        (
            [*stem[: source.randint(0, 20)], source.randrange(3)],
            {choice: [] for choice in range(source.choice([1, 1, 2, 3]))},
            source.randint(1, 18),
        )
        for _ in range(30)
    ]
    live, ids = {}, iter(range(10**6))

    def place(prompt, outputs, limit):
        live[job_id := next(ids)] = (prompt, outputs, limit)
        scheduler.handle(Reserve(job_id, JobInput(prompt, outputs=copy.deepcopy(outputs))))

    def end(job_id, choice):
        del live[job_id][1][choice]
        if not live[job_id][1]:
            del live[job_id]

    for _ in range(3000):
        if arrivals and source.random() < 0.4:
            place(*arrivals.pop())
        if live and source.random() < 0.03:
            scheduler.handle(Release(victim := source.choice(list(live))))
            del live[victim]
        assert sum(len(chunk.tokens) for chunk in step(rig)) <= 24
        for job_id, event in scheduler.take_events():
            if job_id not in live:
                continue
            prompt, outputs, limit = live[job_id]
            if isinstance(event, Reserved):
                scheduler.handle(Run(job_id, SamplingParams(limit)))
            elif isinstance(event, Preempted):
                place(*live.pop(job_id))
            else:
                output = outputs[event.choice]
                assert event.token_id == next_token(prompt + output, event.choice)
                output.append(event.token_id)
                if len(output) == limit or source.random() < 0.02:
                    scheduler.handle(Stop(job_id, event.choice))
                    end(job_id, event.choice)
    assert not (live or arrivals)
    assert scheduler.pool.used == 0


def test_decode_steps_overlap_up_to_the_last_token():
    rig = Rig()
    rig.start(0, [1, 2, 3], max_tokens=4)
    rig.step()
    steps = [
        [(c.start, [*c.tokens], c.sample_requests[0].position) for c in rig.step_overlapped()]
        for _ in range(4)
    ]
    assert steps == [[(3, [next_token([1, 2, 3])], 1)], [(4, [-1], 2)], [(5, [-1], 3)], []]
    assert rig.scheduler.pool.used == 0


def test_a_cached_prompt_computes_only_its_last_block_unless_the_salt_differs():
    rig, prompt = Rig(), list(range(12))
    assert rig.start(0, prompt).cached_blocks == 0
    rig.step()
    assert rig.start(1, prompt).cached_blocks == 2
    assert rig.start(2, [*prompt, 1]).cached_blocks == 3
    assert rig.start(3, prompt, salt="other").cached_blocks == 0


def test_received_blocks_are_cached_only_once_loaded():
    scheduler, prompt = Rig(blocks=5).scheduler, list(range(8))

    def receive(job_id, tokens=prompt):
        scheduler.handle(Receive(job_id, JobInput(tokens)))
        return dict(scheduler.take_events())[job_id]

    assert receive(0).tables[0].cached_blocks == 0
    scheduler.handle(Release(0))
    assert receive(1).tables[0].cached_blocks == 0
    scheduler.handle(Load(1))
    assert receive(2).tables[0].cached_blocks == 2
    assert receive(3, [9] * 8) == NoRoom()
    assert scheduler.pool.used == 4


def test_each_block_that_the_destination_lacks_is_pushed_once_and_kept_until_release():
    rig = Rig(token_budget=6)
    destination = Destination(0, [BlockTable(0, cached_blocks=1, blocks=[50, 51, 52, 70])])
    rig.start(0, list(range(18)), max_tokens=5, destination=destination)
    push_chunks = [chunk.push_chunk for _ in range(4) for chunk in rig.step()]
    assert [s and s.runs for s in push_chunks] == [None, [(1, 50, 2)], [(3, 52, 1), (4, 70, 1)]]
    assert rig.scheduler.pool.used == 5


def test_a_short_prompt_overtakes_a_long_one_but_cannot_starve_it():
    rig, finished = Rig(blocks=200), []
    scheduler = rig.scheduler
    rig.start(0, [1] * 160)
    for job_id in range(1, 30):
        scheduler.handle(Reserve(job_id, JobInput([job_id + 1] * 16)))
        finished += [chunk.job_id for chunk in rig.step() if chunk.sample_requests]
        for admitted, event in scheduler.take_events():
            if isinstance(event, Reserved):
                scheduler.handle(Run(admitted, SamplingParams(1)))
    assert finished[:11] == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 10]


def test_a_prompt_gets_blocks_only_as_its_turn_nears_and_a_resumed_answer_at_once():
    scheduler = Rig(blocks=200).scheduler
    for job_id in range(6):
        scheduler.handle(Reserve(job_id, JobInput([job_id] * 20), front_of_queue=job_id == 5))
    scheduler.plan()
    assert [job_id for job_id, _ in scheduler.take_events()] == [5, 0]
    scheduler.handle(Park(0))
    scheduler.plan()
    assert [job_id for job_id, _ in scheduler.take_events()] == [1]


def test_prompts_take_less_of_a_step_while_a_stream_waits_for_it():
    rig = Rig(max_stall_tokens=5)
    rig.start(0, [1] * 16, max_tokens=3)
    steps = [rig.step()]
    rig.start(1, [2] * 40)
    steps += [rig.step() for _ in range(3)]
    assert [[len(chunk.tokens) for chunk in step] for step in steps] == [[16], [1, 5], [1, 5], [16]]


def test_a_full_pool_preempts_the_request_that_arrived_last():
    rig = Rig(blocks=5)
    for job_id in (1, 0):
        rig.start(job_id, [job_id] * 4, max_tokens=12)
    for _ in range(12):
        rig.step()
    assert [item for item in rig.scheduler.take_events() if item[1] == Preempted()] == [
        (1, Preempted())
    ]


def test_the_pool_prefers_neighbours_and_evicts_a_prompt_from_its_tail():
    pool, keys = BlockPool(4), BlockHashes(CacheKeyExtras(), SIZE).of(list(range(12)))
    blocks = pool.take((), 3)
    assert blocks == [0, 1, 2]
    for block, key in zip(blocks, keys, strict=True):
        pool.commit(block, key)
    pool.release(blocks)
    assert pool.take((), 2) == [2, 3]
    assert pool.match(keys) == [0, 1]
    assert pool.take([0, 1], 1) is None


def test_priority_is_a_head_start_that_starves_nothing():
    rig, finished = Rig(blocks=400), []
    scheduler = rig.scheduler
    scheduler.handle(Reserve(0, JobInput([1] * 16), priority=2))
    scheduler.handle(Reserve(1, JobInput([2] * 16), priority=-1))
    for job_id in range(2, 30):
        scheduler.handle(Reserve(job_id, JobInput([job_id + 1] * 16), priority=-1))
        finished += [chunk.job_id for chunk in rig.step() if chunk.sample_requests]
        for admitted, event in scheduler.take_events():
            if isinstance(event, Reserved):
                scheduler.handle(Run(admitted, SamplingParams(1)))
    assert finished[:10] == [1, 2, 3, 4, 5, 6, 7, 8, 0, 9]


def test_choices_compute_their_prompt_once_and_share_its_whole_blocks():
    rig = Rig()
    rig.start(0, list(range(10)), max_tokens=2, outputs={choice: [] for choice in range(8)})
    rig.step()
    assert len(rig.scheduler.plan()) == 8
    assert (rig.scheduler.prompt_tokens_computed, rig.scheduler.pool.used) == (10, 2 + 8)


@pytest.mark.parametrize(
    ("wish", "left"),
    [
        (Retention(4, 8, 90, 5), [2, 1]),
        (Retention(0, 12, 90, 5), [3, 0]),
        (Retention(0, 12, 10, 5), [0, 3]),
    ],
)
def test_retention_decides_which_cached_blocks_go_first(wish, left):
    rig, prompts = Rig(blocks=6), [[1] * 12, [2] * 12]
    order = [1, 0] if wish.priority < 50 else [0, 1]  # The order alone would drop the other.
    for job_id in order:
        rig.start(job_id, prompts[job_id], retention=[] if job_id else [wish])
        rig.step()
    rig.start(2, [3] * 12)
    keys = [BlockHashes(CacheKeyExtras(), SIZE).of(prompt) for prompt in prompts]
    assert [len(rig.scheduler.pool.match(each)) for each in keys] == left


def test_a_retention_that_has_run_out_no_longer_protects():
    pool, keys = BlockPool(2), [b"kept", b"later"]
    pool.commit(*pool.take((), 1), keys[0])
    pool.retain([0], 90, duration_s=5)
    pool.release([0])
    pool.set_time(6)
    pool.commit(*pool.take((), 1), keys[1])
    pool.release([1])
    assert (pool.take((), 1), pool.keys()) == ([0], [b"later"])


def test_a_session_holds_its_blocks_until_it_closes_or_a_request_has_no_other_room():
    rig = Rig(blocks=6)
    scheduler = rig.scheduler
    for pin_id in (100, 101):
        scheduler.handle(PinSession(pin_id))
        rig.start(pin_id - 100, [pin_id] * 8, pin_id=pin_id)
        rig.step()
    assert scheduler.pool.used == 4
    rig.start(2, [5] * 16)
    rig.step()
    assert scheduler.pool.used == 2
    assert rig.start(3, [101] * 9).cached_blocks == 2
    rig.step()
    scheduler.handle(UnpinSession(101))
    assert scheduler.pool.used == 0


@pytest.mark.parametrize("stale", [Load(1), Park(1), Run(1, SamplingParams(1))])
def test_a_command_for_a_job_that_is_gone_fails_that_job_alone(stale):
    rig = Rig()
    rig.start(0, [1, 2, 3])
    rig.scheduler.handle(stale)
    rig.step()
    events = dict(rig.scheduler.take_events())
    assert isinstance(events[1], Rejected)
    assert events[0].token_id == next_token([1, 2, 3])


def test_a_run_that_names_a_discarded_grammar_is_rejected():
    scheduler = Rig().scheduler
    scheduler.handle(Reserve(0, JobInput([1])))
    scheduler.plan()
    scheduler.handle(Run(0, SamplingParams(1), grammar_id=7))
    assert not scheduler.plan()
    assert dict(scheduler.take_events())[0] == Rejected("its grammar has been discarded")
    scheduler.handle(Release(0))
    assert scheduler.pool.used == 0


def test_a_run_breaks_where_either_side_jumps():
    runs = block_runs(array("i", [1, 2, 3, 7, 8]), [4, 5, 9, 10, 11])
    assert runs == [(1, 4, 2), (3, 9, 1), (7, 10, 2)]
