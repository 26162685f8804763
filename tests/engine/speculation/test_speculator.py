"""What is proposed, with a made-up model and made-up costs."""

import random

import pytest

from common.latency.costs import StepCosts, Work
from engine.config import SchedulerConfig, SpeculationConfig
from engine.messages import JobInput, Preempted, Reserve, Run
from engine.plan import step_work
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from engine.speculation.ngram import MAX_INDEXED_PER_STEP, NgramProposer
from engine.speculation.proposer import DraftCost, Guess
from engine.speculation.speculator import Speculator

# As on a CPU: reading the weights hides a few rows' arithmetic, and then each row costs in full.
COSTS = StepCosts(base_s=0.1, token_s=(0.005, 0.02, 0))
ORACLE_COST = DraftCost(round_s=0.007, token_s=0.001)


def true_token(position):
    return hash((position, 1)) % 1000


class Oracle:
    """A draft model that is right with a chance that depends on the job and the position."""

    needs_every_step = False

    def __init__(self, chance, catch_up_s=0.0):
        self.chance, self.rng, self.spent_s = chance, random.Random(0), 0.0
        self._cost = ORACLE_COST._replace(catch_up_s=catch_up_s)

    def cost(self, draft):
        return self._cost

    def guess(self, drafts, *, max_catch_up_s):
        self.spent_s += self._cost.round_s + self._cost.token_s * len(drafts)
        return [
            self._guess(it.chunk.job_id, it.chunk.sample_requests[-1].position) for it in drafts
        ]

    def _guess(self, job_id, position):
        return Guess(
            true_token(position) + (self.rng.random() >= self.chance(job_id, position)), 0.5
        )

    def observe(self, outcomes):
        pass


class Speculation:
    def __init__(self, proposer, prompts, blocks=4096, **options):
        speculation = SpeculationConfig(max_tokens=12, max_rows=64)
        config = SchedulerConfig(
            num_blocks=blocks, block_size=16, max_num_seqs=32, token_budget=1 << 16
        )
        self.proposer, self.scheduler = proposer, Scheduler(config)
        self.speculator = Speculator(
            speculation, proposer, scheduler=self.scheduler, step_costs=lambda: COSTS
        )
        self.generate(prompts, **options)

    def generate(self, prompts, length=300, model=true_token, on_gpu=False, **job):
        proposer, scheduler, speculator = self.proposer, self.scheduler, self.speculator
        for job_id, prompt in enumerate(prompts):
            scheduler.handle(Reserve(job_id, JobInput(prompt, **job)))
        scheduler.plan()
        for job_id in range(len(prompts)):
            scheduler.handle(Run(job_id, SamplingParams(length)))
        self.steps, self.steps_s, self.overlapped, overlaps = [], [], 0, False
        while chunks := scheduler.plan():
            spent_s = getattr(proposer, "spent_s", 0)
            if not overlaps:
                speculator.propose(chunks)
            self.overlapped += (overlaps := on_gpu and speculator.may_overlap())
            sampled = [model(it.position) for chunk in chunks for it in chunk.sample_requests]
            speculator.observe(chunks, sampled)
            scheduler.complete(chunks, sampled)
            self.steps.append({chunk.job_id: chunk.draft_tokens for chunk in chunks})
            self.steps_s.append(
                COSTS.step_s(step_work(chunks)) + getattr(proposer, "spent_s", 0) - spent_s
            )
        plain_s = (length - 1) * COSTS.step_s(Work(streams=len(prompts)))
        self.speedup = plain_s / sum(self.steps_s[1:])


def speedup_of_fixed(tokens, *, streams, chance):
    proposer_s = tokens * (ORACLE_COST.round_s + streams * ORACLE_COST.token_s)
    plain_s, verify_s = (COSTS.step_s(Work(streams=streams * n)) for n in (1, 1 + tokens))
    return sum(chance**n for n in range(1 + tokens)) * plain_s / (verify_s + proposer_s)


@pytest.mark.parametrize("chance", [0, 0.4, 0.7, 0.95])
@pytest.mark.parametrize("streams", [1, 3, 16])
def test_it_comes_near_the_best_fixed_length_and_never_costs_much(streams, chance):
    best = max(speedup_of_fixed(it, streams=streams, chance=chance) for it in range(13))
    run = Speculation(Oracle(lambda *_: chance), [[1]] * streams, length=1000)
    assert run.speedup > max(0.97, 0.9 * best)


def test_each_request_gets_as_many_draft_tokens_as_its_own_acceptance_earns():
    run = Speculation(Oracle(lambda job_id, _: (0.05, 0.95)[job_id]), [[1], [2]])
    shared = [step for step in run.steps[20:] if len(step) == 2]
    assert sum(it[1] for it in shared) > 4 * sum(it[0] for it in shared)


def test_it_starts_again_when_a_text_becomes_predictable():
    run = Speculation(Oracle(lambda _, position: position > 300), [[1]], length=1200)
    assert sum(step[0] for step in run.steps[100:250]) < 10 and run.steps[-2][0] >= 7


def test_an_engine_that_gave_up_tries_again_after_a_while_without_a_guess():
    run = Speculation(oracle := Oracle(lambda *_: 0), [[1]], length=3000)
    assert not run.speculator.wants_draft_kv(Work())
    oracle.guess = lambda drafts, **_: [None] * len(drafts)
    run.generate([[1]], length=400)
    assert run.speculator.wants_draft_kv(Work())


@pytest.mark.parametrize(("chance", "overlaps"), [(0.0, 1), (0.9, 0)])
def test_overlap_scheduling_gives_way_only_to_speculation_that_gains_more(chance, overlaps):
    run = Speculation(Oracle(lambda *_: chance), [[1]], on_gpu=True)
    assert run.overlapped / len(run.steps) == pytest.approx(overlaps, abs=0.2)


def test_a_long_catch_up_is_not_begun_for_a_short_answer():
    short, long = (Speculation(Oracle(lambda *_: 0.9, 1), [[1]], length=n) for n in (8, 300))
    assert not short.scheduler.draft_tokens_proposed and long.scheduler.draft_tokens_proposed


def test_drafts_keep_an_itl_target():
    run = Speculation(Oracle(lambda *_: 1), [[1]], target_itl_s=0.14)
    assert max(run.steps_s) <= 0.14 and run.speedup > 2


def test_drafts_preempt_nobody_in_a_pool_that_just_fits():
    run = Speculation(Oracle(lambda *_: 0.9), [[1], [2]], length=64, blocks=8)
    assert Preempted() not in dict(run.scheduler.take_events()).values()
    assert run.scheduler.draft_tokens_accepted and not run.scheduler.pool.used


def test_a_node_asks_for_draft_kv_only_while_a_new_stream_would_use_it():
    speculator = Speculation(Oracle(lambda *_: 0.7), [[1]]).speculator
    assert [speculator.wants_draft_kv(Work(streams=n)) for n in (0, 16)] == [True, False]
    (slow := Oracle(lambda *_: 1))._cost = DraftCost(round_s=COSTS.base_s)
    assert not Speculation(slow, [[1]]).speculator.wants_draft_kv(Work())


def test_lookup_follows_a_quote_past_its_edits_and_its_repeated_phrases():
    text = [true_token(n) if n % 20 > 4 else n % 20 for n in range(300)]
    edited = [2000 + n if n % 50 == 49 else token for n, token in enumerate(text)]
    assert len(Speculation(NgramProposer(), [text], model=edited.__getitem__).steps) < 60


def test_lookup_continues_a_loop_that_is_shorter_than_its_draft():
    run = Speculation(NgramProposer(), [[9]], model=lambda position: position % 3)
    assert run.scheduler.draft_tokens_proposed == run.scheduler.draft_tokens_accepted > 250


def test_lookup_indexes_a_long_prompt_over_several_steps():
    prompt = list(range(3 * MAX_INDEXED_PER_STEP))
    run = Speculation(NgramProposer(), [prompt], length=50, model=prompt[-100:].__getitem__)
    assert [bool(step[0]) for step in run.steps[1:4]] == [False, False, True]
