"""Cache groups, on two schedulers whose pools record what each slot was computed from."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.batch import Batch
from engine.config import SchedulerConfig
from engine.kv_cache.groups import RECURRENT, CacheGroups, working_blocks
from engine.kv_cache.states import MAX_WRITES_PER_CHUNK
from engine.messages import (
    Destination,
    JobInput,
    Load,
    PinSession,
    Preempted,
    Receive,
    Release,
    Reserve,
    Reserved,
    Run,
    Token,
)
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler

SIZE = 4


def next_token(tokens, choice):
    return hash((*tokens, choice)) % 3


class Node:
    def __init__(self, windows, blocks, token_budget=16, state_blocks=0, drafts=None):
        self.drafts = drafts  # a source of random draft tokens
        self.groups = CacheGroups(windows, state_blocks=state_blocks)
        self.config = SchedulerConfig(
            num_blocks=blocks,
            block_size=SIZE,
            max_num_seqs=8,
            token_budget=token_budget,
            groups=self.groups,
        )
        self.scheduler, self.slots, self.runs, self.peak = Scheduler(self.config), {}, {}, 0

    def step(self):
        """Computes one step as the kernels would, and returns its events."""
        chunks, sampled = self.scheduler.plan(), []
        sequences = self.scheduler.decoding_sequences(chunks) if self.drafts else ()
        for sequence, chunk in zip(sequences, chunks, strict=False):
            left = sequence.job.run.sampling.max_tokens - sequence.generated - 1
            for _ in range(min(left, self.drafts.randint(0, 9))):
                token = next_token(sequence.tokens + chunk.tokens[1:], sequence.choices[0])
                self.scheduler.add_draft_token(
                    sequence, chunk, token + (self.drafts.random() < 0.2)
                )
        self.peak = max(self.peak, self.scheduler.pool.used)
        batch = Batch(chunks, SIZE, groups=self.groups)
        assert min(batch.slots, default=0) >= 0
        self.copy(self, [(source, target, 1) for source, target in batch.copies])
        written = [
            it for chunk in chunks if chunk.state for _, state in chunk.state.writes for it in state
        ]
        assert len(set(written)) == len(written)
        for number, chunk in enumerate(chunks):
            sequence = chunk.sequence
            end = len(tokens := sequence.tokens[: chunk.start] + chunk.tokens)
            if chunk.state:
                self.update_state(chunk, tokens, written)
            for group, window in enumerate(self.groups.windows):
                for position in range(chunk.start, end):
                    row = group * len(batch.tokens) + batch.row_starts[number] + position
                    kv = (group, *tokens[: position + 1])
                    self.slots[batch.slots[row - chunk.start]] = kv
                table = batch.tables[batch.table_starts[group * (len(chunks) + 1) + number] :]
                for position in range(end):
                    kv = self.slots[table[position // SIZE] * SIZE + position % SIZE]
                    if not window or position > chunk.start - window:
                        assert kv == (group, *tokens[: position + 1])
            sampled += [
                next_token(tokens[: end - chunk.draft_tokens + len(it.draft)], it.choice)
                for it in chunk.sample_requests
            ]
            if chunk.push_chunk:
                self.runs.setdefault(chunk.job_id, []).extend(chunk.push_chunk.runs)
        self.scheduler.complete(chunks, sampled)
        return self.scheduler.take_events()

    def update_state(self, chunk, tokens, written):
        source, writes = chunk.state.source, chunk.state.writes
        assert len(writes) <= MAX_WRITES_PER_CHUNK
        assert source == writes[-1].blocks or not set(source) & set(written)
        for page, block in enumerate(source if chunk.start else ()):
            assert self.slots[block * SIZE] == ("state", page, *tokens[: chunk.start])
        for position, blocks in writes:
            for page, block in enumerate(blocks):
                state = ("state", page, *tokens[:position])
                self.slots |= dict.fromkeys(range(block * SIZE, (block + 1) * SIZE), state)

    def copy(self, to, runs):
        for source, target, count in runs:
            for slot in range(count * SIZE):
                to.slots[target * SIZE + slot] = self.slots.get(source * SIZE + slot)

    def ask(self, command):
        self.scheduler.handle(command)
        return dict(self.scheduler.take_events() or self.step())[command.job_id]

    def run_alone(self, prompt, max_tokens=1, pin_id=None):
        """Returns how many blocks were cached."""
        reserved = self.ask(Reserve(0, JobInput(prompt), pin_id=pin_id))
        self.scheduler.handle(Run(0, SamplingParams(max_tokens)))
        while self.scheduler.admitted:
            self.step()
        return reserved.cached_blocks


@given(st.lists(st.sampled_from([0, 8, 8, 128]), min_size=1, max_size=70))
def test_each_layer_has_a_place_of_its_own_and_each_pool_layer_is_pushed_once(windows):
    groups = CacheGroups.of(windows)
    places = [groups.place(layer) for layer in range(len(windows))]
    assert len({(it.group, it.layer) for it in places}) == len(windows)
    assert [groups.windows[it.group] for it in places] == windows
    depth = groups.depth(len(windows))
    assert sorted(it.layer for it in places if it.is_last) == list(range(depth))
    for at, place in enumerate(places):
        assert place.is_last == all(it.layer != place.layer for it in places[at + 1 :])


@pytest.mark.parametrize(
    ("windows", "groups", "depth"),
    [
        ([0] * 32, (0,), 32),
        ([4096] * 32, (4096,), 32),
        ([128, 0] * 12, (0, 128), 12),  # gpt-oss-20b
        (([512] * 5 + [0]) * 4 + [512] * 2, (0, *[512] * 6), 4),  # Gemma 3 1B
    ],
)
def test_real_models_get_few_groups(windows, groups, depth):
    found = CacheGroups.of(windows)
    assert (found.windows, found.depth(len(windows))) == (groups, depth)


def test_recurrent_layers_are_dealt_to_groups_as_deep_as_the_attention_layers():
    groups = CacheGroups.of([RECURRENT, RECURRENT, RECURRENT, 0] * 12, state_pages=67)  # Qwen3-Next
    assert (groups.windows, groups.depth(48), groups.state_blocks) == ((0,), 12, 3 * 67)
    assert groups.places[4:8] == ((0, 1, False), (1, 1, False), (2, 1, False), (0, 1, True))


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_random_requests_split_resumed_and_preempted_read_the_right_kv_and_leak_nothing(
    seed, speculates
):
    chance, drafts = random.Random(seed), random.Random(seed) if speculates else None
    windows = chance.choice([(1,), (6,), (0, 5), (0, 8, 8), (3, 13)])
    state = chance.choice([1, 7]) if seed >= 30 else 0
    windows = (0,) if seed >= 40 else windows
    blocks = len(windows) * 40 + 6 * state
    prefill = Node(windows, blocks + chance.randint(0, 40), chance.randint(8, 20), state, drafts)
    decode = Node(windows, blocks + chance.randint(0, 20), state_blocks=state, drafts=drafts)
    stem, limit = [chance.randrange(3) for _ in range(70)], SamplingParams(24)
    arrivals = [
        ([*stem[: chance.randint(0, 70)], chance.randrange(3)], chance.choice([1, 1, 2, 3]))
        for _ in range(14)
    ]
    live, first_tokens, awaiting_lease, ids = {}, {}, [], iter(range(10**6))

    def job_input(job_id):
        prompt, outputs = live[job_id]
        return JobInput(prompt, outputs={choice: [*it] for choice, it in outputs.items()})

    def place(prompt, outputs):
        live[job_id := next(ids)] = (prompt, outputs)
        prefill.scheduler.handle(Reserve(job_id, job_input(job_id)))

    def fail_over(job_id):
        for node in (prefill, decode):
            node.scheduler.handle(Release(job_id))
        prompt, outputs = live.pop(job_id)
        lengths = {choice: chance.randint(0, len(it)) for choice, it in outputs.items()}
        place(prompt, {it: outputs[it][: min(lengths[it], 22)] for it in outputs})

    def take(job_id, token):
        prompt, outputs = live[job_id]
        assert token.token_id == next_token(prompt + outputs[token.choice], token.choice)
        outputs[token.choice].append(token.token_id)
        if len(outputs[token.choice]) == limit.max_tokens:
            del outputs[token.choice]
        if not outputs:
            del live[job_id]

    for _ in range(4000):
        if arrivals and chance.random() < 0.2:
            prompt, choices = arrivals.pop()
            place(prompt, {choice: [] for choice in range(choices)})
        if live and chance.random() < 0.04:
            fail_over(chance.choice(list(live)))
        for job_id, event in prefill.step():
            if job_id not in live:
                continue
            if isinstance(event, Reserved) and chance.random() < 0.3:
                prefill.scheduler.handle(Run(job_id, limit))
            elif isinstance(event, Reserved):
                awaiting_lease.append(job_id)
            elif isinstance(event, Preempted):
                fail_over(job_id)
            else:
                take(job_id, event)
                if job_id in first_tokens:
                    first_tokens[job_id] -= 1
        for job_id, event in decode.step():
            if job_id in live:
                take(job_id, event) if isinstance(event, Token) else fail_over(job_id)
        for job_id in [it for it in live if first_tokens.get(it) == 0 and chance.random() < 0.5]:
            prefill.copy(decode, prefill.runs.pop(job_id, []))  # The puts land as late as they can.
            prefill.scheduler.handle(Release(job_id))
            decode.scheduler.handle(Load(job_id))
            decode.scheduler.handle(Run(job_id, limit, job_input(job_id).outputs))
            del first_tokens[job_id]
        if awaiting_lease := [it for it in awaiting_lease if it in live]:
            lease = decode.ask(Receive(job_id := awaiting_lease[0], job_input(job_id)))
            if isinstance(lease, Reserved):
                first_tokens[awaiting_lease.pop(0)] = len(live[job_id][1])
                prefill.scheduler.handle(
                    Run(job_id, limit, destination=Destination(0, lease.tables))
                )
        if not (live or arrivals):
            break
    assert not (live or arrivals)
    assert prefill.scheduler.pool.used == decode.scheduler.pool.used == 0
    assert bool(decode.scheduler.draft_tokens_accepted) == speculates


def test_for_a_prompt_of_eight_windows_a_sliding_group_holds_and_sends_one():
    window, prompt = 8 * SIZE, list(range(64 * SIZE + 1))
    prefill, decode = Node((0, window), 100), Node((0, window), 100)
    prefill.ask(Reserve(0, JobInput(prompt)))
    lease = decode.ask(Receive(0, JobInput(prompt)))
    assert [len(it.blocks) for it in lease.tables] == [65, 9]
    prefill.scheduler.handle(Run(0, SamplingParams(200), destination=Destination(0, lease.tables)))
    while not prefill.step():
        pass
    assert sum(count for *_, count in prefill.runs[0]) == prefill.scheduler.pool.used == 65 + 9
    assert prefill.peak == 65 + working_blocks(window, token_budget=16, block_size=SIZE)

    prefill.copy(decode, prefill.runs[0])
    decode.scheduler.handle(Load(0))
    decode.scheduler.handle(Run(0, SamplingParams(16 * SIZE), {0: [1]}))
    while decode.scheduler.admitted:
        decode.step()
    assert decode.peak <= 80 + 9


def test_a_prefix_that_ends_many_windows_before_a_prompts_end_is_a_cache_hit():
    node, prompt = Node((0, 8), 100), list(range(100))
    assert node.run_alone(prompt) == 0
    assert node.run_alone([*prompt[:40], 0, 0]) == 10
    assert node.run_alone([*prompt, 0]) == 25


def test_a_hit_needs_only_the_last_window_and_a_session_pins_only_that():
    node, prompt = Node((8,), 12), list(range(200))
    node.scheduler.handle(PinSession(7))
    node.run_alone(prompt, pin_id=7)
    assert node.scheduler.pool.used == 2
    node.run_alone([1] * 200)
    assert node.run_alone([*prompt, 0]) == 50
    assert node.run_alone(prompt[:100]) == 0


@pytest.mark.parametrize(
    ("windows", "blocks", "longest"),
    [((0,), 30, 120), ((0, 8), 30, 80), ((0, 8, 8), 14, 16), ((0, 1, 9), 50, 120)],
)
def test_the_longest_request_that_a_pool_takes_fits_it_after_any_cache_hit(
    windows, blocks, longest
):
    assert Node(windows, blocks).config.max_tokens_per_choice() == longest
    assert Node(windows, blocks).scheduler.load().free_tokens == longest
    for first_turn in range(1, longest, 3):
        node = Node(windows, blocks)
        node.run_alone([0] * first_turn, max_tokens=1 if first_turn > 1 else longest - 1)
        node.scheduler.tokens_generated = 0
        node.run_alone([0] * (longest - 1))
        assert node.scheduler.tokens_generated == 1
