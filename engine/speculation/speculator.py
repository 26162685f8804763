"""Adds draft tokens to a planned step, one round at a time, for as long as they pay."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from common.latency.costs import StepCosts, Work
from engine.config import SpeculationConfig
from engine.plan import Chunk, step_work
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence
from engine.speculation.acceptance import Acceptance
from engine.speculation.budget import DraftBudget
from engine.speculation.proposer import Draft, DraftCost, Guess, Outcome, Proposer

SPEEDUP_MEMORY = 16  # steps
PAYBACK_TOKENS = 128  # A proposer's catching up must pay for itself within so many.
# A probe is a guess that is predicted not to pay. Without probes, a low rate could never recover.
# A sequence gets one after so many tokens without a guess, if verifying at this chance would pay.
PROBE_TOKENS, PROBE_CHANCE = 32, 0.5
PROBE_STEPS = 8  # from one round of probes to the next, at least
FADE_AFTER_STEPS = 64  # without even a probe. The engine's rates then return to their priors.
# Overlap scheduling and speculation exclude each other. Below this speed-up, overlap runs for some
# steps before speculation is tried again.
OVERLAP_SPEEDUP, OVERLAPPED_STEPS = 1.15, 16


@dataclass(slots=True)
class _History:
    acceptance: Acceptance
    guessed_at: float = -math.inf  # the sequence's length at its last guess


class Speculator:
    def __init__(
        self,
        config: SpeculationConfig,
        proposer: Proposer,
        *,
        scheduler: Scheduler,
        step_costs: Callable[[], StepCosts],
    ) -> None:
        self._config, self._proposer = config, proposer
        self._scheduler, self._step_costs = scheduler, step_costs
        self._acceptance, self._histories = Acceptance(), WeakKeyDictionary[Sequence, _History]()
        self._drafts: dict[int, Draft] = {}  # of the running step, by their chunk's id
        self._last_cost = DraftCost()
        self._is_busy = self._has_drafts = False  # of the last step that was not overlapped
        self._is_overlapping = False  # whether plain steps would overlap, as on a GPU
        self._overlaps_left, self._steps_since_guess, self._steps_since_probe = 0, 0, PROBE_STEPS
        # Running means for one stream in a step: its tokens, and its time over a plain step's.
        self._mean_tokens = self._mean_time = 1.0

    def may_overlap(self) -> bool:
        """Whether the next step may be planned before the running one's tokens are known."""
        # A prefill step gets no drafts, but cannot overlap if the draft must prefill it too.
        if self._scheduler.runs_prompts:
            return not (self._has_drafts or self._config.draft_digest)
        if self._proposer.needs_every_step:
            return self._is_busy and not self._has_drafts and self._take_overlap()
        self._is_overlapping = True
        return not self._has_drafts and self._take_overlap()

    def wants_draft_kv(self, decodes: Work) -> bool:
        """Whether a new stream would speculate, so that its prefill should run the draft too."""
        if self._proposer.needs_every_step or not self._config.is_adaptive:
            return True
        budget = self._budget(decodes.plus(Work(streams=1)), speedup=1)
        guess_s = self._last_cost.token_s + self._last_cost.round_s / (decodes.streams + 1)
        return budget.gain_s(self._acceptance.rate(), 0) > guess_s

    def propose(self, chunks: list[Chunk]) -> None:
        """A step with a prompt in it gets no drafts: it has no idle arithmetic to verify them."""
        self._is_busy = self._has_drafts = False
        if not (sequences := self._scheduler.decoding_sequences(chunks)):
            return
        if self._is_overlapping and self._overlaps_left > 0:
            self._overlaps_left -= 1
            return
        speedup = max(1.0, self._mean_tokens / self._mean_time)
        budget = self._budget(step_work(chunks), speedup=speedup)
        self._is_busy, drafts = not self._is_faster_to_load(budget, chance=1, position=0), []
        for sequence, chunk in zip(sequences, chunks, strict=True):
            if sequence.matcher:
                self._add_forced(self._open(sequence, chunk), budget)
            elif not self._is_busy and (draft := self._open(sequence, chunk)).max_tokens:
                drafts.append(draft)
        self._drafts = {id(draft.chunk): draft for draft in drafts}
        self._count_step()
        while costs := self._worth_a_guess(drafts, budget):
            drafts, catch_up_s = list(costs), min(budget.plain_s, budget.spare_s / 2)
            budget.spend_catching_up(min(sum(it.catch_up_s for it in costs.values()), catch_up_s))
            guesses = self._proposer.guess(drafts, max_catch_up_s=catch_up_s)
            drafts = self._add_guesses(drafts, guesses, budget)
        self._has_drafts = any(chunk.draft_tokens for chunk in chunks)
        tokens, time = budget.expected_tokens / len(chunks), budget.step_s / budget.plain_s
        self._mean_tokens += (tokens - self._mean_tokens) / SPEEDUP_MEMORY
        self._mean_time += (time - self._mean_time) / SPEEDUP_MEMORY
        gains_little = max(tokens / time, speedup) < OVERLAP_SPEEDUP and self._config.is_adaptive
        self._overlaps_left = OVERLAPPED_STEPS if gains_little else 0

    def observe(self, chunks: list[Chunk], sampled: list[int]) -> None:
        """Call it when a step has run, before the scheduler completes it."""
        tokens, outcomes, row = iter(sampled), [], 0
        for chunk in () if self._is_busy else chunks:
            own = list(islice(tokens, len(chunk.sample_requests)))
            if sequence := self._scheduler.sequence_of(chunk):
                outcomes.append(Outcome(sequence, chunk, first_row=row, sampled=own))
            row += len(chunk.tokens)
            if draft := self._drafts.pop(id(chunk), None):
                # A last guess that was not worth verifying is checked too, which costs nothing.
                checked = draft.guesses[: chunk.accepted(own) + 1]
                for guess, token in zip(checked, own, strict=False):
                    acceptance = self._history(draft).acceptance
                    acceptance.record(guess.confidence, is_right=guess.token == token)
        self._proposer.observe(outcomes)

    def _take_overlap(self) -> bool:
        self._overlaps_left -= 1
        return self._overlaps_left >= 0

    def _count_step(self) -> None:
        self._steps_since_probe += 1
        self._steps_since_guess += 1
        if self._steps_since_guess > FADE_AFTER_STEPS:
            self._acceptance.fade()

    def _budget(self, decodes: Work, *, speedup: float) -> DraftBudget:
        costs = self._step_costs()
        return DraftBudget(
            costs if costs.step_s(decodes) else StepCosts(stream_s=1),
            decodes,
            speedup=speedup,
            max_rows=self._config.max_rows,
            max_step_s=self._scheduler.target_itl_s(),
        )

    def _open(self, sequence: Sequence, chunk: Chunk) -> Draft:
        max_tokens = min(self._config.max_tokens, sequence.output_tokens_left - 1)
        # A copy-on-write in the step would overwrite what a draft model wrote before it.
        is_barred = sequence.job.input.beam_width or chunk.copies
        return Draft(sequence, chunk, max_tokens=0 if is_barred else max_tokens)

    def _history(self, draft: Draft) -> _History:
        if not (history := self._histories.get(draft.sequence)):
            history = self._histories[draft.sequence] = _History(Acceptance(self._acceptance))
        return history

    def _is_faster_to_load(self, budget: DraftBudget, *, chance: float, position: int) -> bool:
        gain_s = budget.gain_s(chance, position)
        return gain_s > 0 if self._config.is_adaptive else math.isfinite(gain_s)

    def _add_forced(self, draft: Draft, budget: DraftBudget) -> None:
        """Only the tokens that its grammar forces have masks, so it gets no other guesses."""
        assert draft.sequence.matcher
        for token, _ in draft.sequence.matcher.forced[: draft.max_tokens]:
            if math.isinf(budget.row_s(draft.chunk.start)) or not self._add(draft, token, budget):
                break

    def _worth_a_guess(self, drafts: list[Draft], budget: DraftBudget) -> dict[Draft, DraftCost]:
        chosen, total_gain_s = {}, 0.0
        may_probe = self._steps_since_probe >= PROBE_STEPS
        for draft in drafts:
            if not self._is_faster_to_load(budget, chance=draft.chance, position=draft.chunk.start):
                continue
            cost = self._last_cost = self._proposer.cost(draft)
            if not (any(cost) and self._config.is_adaptive):
                gain_s = math.inf
            elif may_probe and self._needs_probe(draft, cost, budget):
                gain_s, self._steps_since_probe = math.inf, 0
            else:
                gain_s = self._gain_s(draft, cost, budget)
            if gain_s > 0:
                chosen[draft] = cost
                total_gain_s += gain_s
        round_s, tokens_s = self._last_cost.round_s, sum(it.token_s for it in chosen.values())
        if total_gain_s <= round_s or round_s + tokens_s > budget.spare_s:
            return {}
        budget.spend_proposing(round_s + tokens_s)
        return chosen

    def _gain_s(self, draft: Draft, cost: DraftCost, budget: DraftBudget) -> float:
        chance = draft.chance * self._history(draft).acceptance.rate()
        steps_left = min(draft.sequence.output_tokens_left, PAYBACK_TOKENS) / self._mean_tokens
        return (
            budget.gain_s(chance, draft.chunk.start) - cost.token_s - cost.catch_up_s / steps_left
        )

    def _needs_probe(self, draft: Draft, cost: DraftCost, budget: DraftBudget) -> bool:
        is_due = draft.chunk.start - self._history(draft).guessed_at >= PROBE_TOKENS
        is_cheap = cost.catch_up_s <= budget.plain_s
        return is_due and is_cheap and budget.gain_s(PROBE_CHANCE, draft.chunk.start) > 0

    def _add_guesses(
        self, drafts: list[Draft], guesses: list[Guess | None], budget: DraftBudget
    ) -> list[Draft]:
        """Adds those that are worth verifying, likeliest first. Returns the drafts to extend."""
        guessed, growing = [], []
        for draft, guess in zip(drafts, guesses, strict=True):
            if guess:
                history = self._history(draft)
                history.guessed_at, self._steps_since_guess = draft.chunk.start, 0
                draft.chance *= history.acceptance.rate(guess.confidence)
                draft.guesses.append(guess)
                guessed.append(draft)
        for draft in sorted(guessed, key=lambda draft: -draft.chance):
            pays = self._is_faster_to_load(budget, chance=draft.chance, position=draft.chunk.start)
            if pays and self._add(draft, draft.guesses[-1].token, budget):
                growing += [draft] if len(draft.guesses) < draft.max_tokens else []
        return growing

    def _add(self, draft: Draft, token: int, budget: DraftBudget) -> bool:
        if is_added := self._scheduler.add_draft_token(draft.sequence, draft.chunk, token):
            budget.spend_row(draft.chunk.start, chance=draft.chance)
        return is_added
