"""The placement decisions. They are pure, and the router and the fleet simulator both make them.

A **pressure** is a predicted latency over its target, so 1 is where requests begin to be late.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from common.latency.costs import Work
from common.latency.load import EngineLoad
from common.latency.targets import Targets
from load_balancer.node import Node

# Work is shared out well before a target is missed: by then it would be too late to catch up.
PROMPT_SLACK = 0.3  # of the TTFT target: the queue of prompts that a prefill server keeps to itself
DECODE_SLACK = 0.3  # the pressure up to which the balancer's pick gets the stream
# What queued prompts, and prompts still to come, count for beside an engine's streams. Both are
# under 1 because prompts can wait or go elsewhere.
QUEUE_WEIGHT, DEMAND_WEIGHT = 0.5, 0.7
SAFE_PRESSURE = 0.7  # a pressure that leaves room for the prediction's error
FULL_PENALTY = 1e6  # added to the pressure of an engine that lacks the blocks or the sequences
CACHED_RATIO = 8  # A node holds nearly all of a prompt if it has this many times less to compute.
HAND_OFF_STEPS = 2.5  # two of the node's steps, and the end of the transfer

PromptReason = Literal["prefill_busy", "node_cached"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """What a request needs."""

    tokens: int  # the prompt, and any output so far
    cached_here: int = 0
    sequences: int = 1
    waited_s: float = 0.0

    def prompt(self, cached_tokens: int) -> Work:
        return Work.of_prompt(min(cached_tokens, self.tokens - 1), self.tokens)

    @property
    def streams(self) -> Work:
        return Work.of_streams(self.sequences, self.tokens)


class Candidate(NamedTuple):
    node: Node
    load: EngineLoad | None  # None from an older release, which is never given a prompt
    cached_tokens: int = 0


class PromptChoice(NamedTuple):
    candidate: Candidate | None  # None leaves the prompt to this server.
    reason: PromptReason = "prefill_busy"
    is_late: bool = False  # wherever it runs


def node_for_prompt(
    demand: Demand,
    *,
    here: EngineLoad,
    candidates: Iterable[Candidate],
    targets: Targets,
    is_overloaded: bool,
) -> PromptChoice:
    """The node that should run a new request whole, if any.

    A prompt that is late anywhere waits on this server, so that the nodes stay in time for others.
    But when most are late, only throughput is left to gain, and it joins the shortest queue.
    """
    itl_s, own_prompt = targets.itl_s, demand.prompt(demand.cached_here)
    left_s = max(targets.ttft_s - demand.waited_s, PROMPT_SLACK * targets.ttft_s)
    with_it = here.plus(own_prompt)
    own = with_it.prefill_s(itl_s) / left_s + FULL_PENALTY * (not with_it.fits)
    is_busy = own > SAFE_PRESSURE or here.prefill_s(itl_s) > PROMPT_SLACK * targets.ttft_s
    best, least = None, max(own, SAFE_PRESSURE)
    emptiest, least_queued_s = None, with_it.queued_s + FULL_PENALTY * (not with_it.fits)
    for candidate in candidates:
        prompt = demand.prompt(candidate.cached_tokens)
        is_cached = CACHED_RATIO * prompt.prompt_tokens <= own_prompt.prompt_tokens
        if not (candidate.load and (is_busy or is_cached)):
            continue
        load = candidate.load.plus(prompt.plus(demand.streams))
        if not load.fits:
            continue
        pressure = load.prefill_s(itl_s) / left_s
        if is_cached and max(pressure, load.decode_share(itl_s)) <= SAFE_PRESSURE:
            return PromptChoice(candidate, "node_cached")
        if is_busy and pressure < least:
            best, least = candidate, pressure
        if load.queued_s < least_queued_s:
            emptiest, least_queued_s = candidate, load.queued_s
    if least <= 1:
        return PromptChoice(best)
    return PromptChoice(emptiest if is_overloaded or not with_it.fits else None, is_late=True)


def node_for_stream(
    demand: Demand,
    *,
    here: EngineLoad,
    prompt_demand: float,
    candidates: Iterable[Candidate],
    targets: Targets,
) -> Node | None:
    """The node that should decode a prompt that this server computes. None keeps it here.

    `prompt_demand` is the share of its time that this server has lately needed for prompts.
    """
    node, pressure = best_decoder(demand, candidates, targets)
    # While a node's step is mostly the reading of weights, sharing its streams gains nothing.
    slack = min(SAFE_PRESSURE, max(DECODE_SLACK, here.base_share(targets.itl_s)))
    if pressure <= slack:
        return node
    own = _stream_pressure(here.plus(demand.streams), targets, DEMAND_WEIGHT * prompt_demand)
    if not here.work.streams:  # The first stream makes all the prompts here take short steps.
        own += min(1, prompt_demand) * here.base_share(targets.itl_s)
    return None if own < pressure else node


def should_leave(
    demand: Demand, *, here: EngineLoad, candidates: Iterable[Candidate], targets: Targets
) -> bool:
    """Whether this server's prompts need a kept stream's time or blocks, and a node has room."""
    lacks_room = here.work.prompt_tokens > 0 and not here.fits
    if not (lacks_room or here.prefill_s(targets.itl_s) > SAFE_PRESSURE * targets.ttft_s):
        return False
    return best_decoder(demand, candidates, targets)[1] <= SAFE_PRESSURE


def first_token_hold_s(*, waited_s: float, node: EngineLoad | None, targets: Targets) -> float:
    """The longest that a split request's first token should wait for its second.

    The hand-off takes the rest of the node's running step, and one more. If that could miss the ITL
    target while the TTFT target has room for it, the wait goes before the first token instead.
    """
    if not node or waited_s + (hold_s := HAND_OFF_STEPS * targets.itl_s) > targets.ttft_s:
        return 0.0
    hand_off_s = HAND_OFF_STEPS * node.costs.step_s(node.work.decode_only)
    return hold_s if node.work.prompt_tokens > 0 or hand_off_s > targets.itl_s else 0.0


def is_as_cached(*, expected_tokens: int, found_tokens: int) -> bool:
    """Whether a lease bears out a `node_cached` placement. The prefix may be evicted, or queued."""
    return CACHED_RATIO * found_tokens >= (CACHED_RATIO - 1) * expected_tokens


def best_decoder(
    demand: Demand, candidates: Iterable[Candidate], targets: Targets
) -> tuple[Node | None, float]:
    """The first candidate while it has slack, and otherwise the one under the least pressure."""
    best, least = None, 2 * FULL_PENALTY
    for index, (node, load, _) in enumerate(candidates):
        pressure = DECODE_SLACK
        if load:
            load = load.plus(demand.streams)
            pressure = _stream_pressure(load, targets) + FULL_PENALTY * (not load.fits)
        if index == 0 and pressure <= DECODE_SLACK:
            return node, pressure
        if pressure < least:
            best, least = node, pressure
    return best, least


def _stream_pressure(load: EngineLoad, targets: Targets, prompt_demand: float = 0.0) -> float:
    queue = load.prefill_s(targets.itl_s) / targets.ttft_s
    return load.decode_share(targets.itl_s, prompt_demand=prompt_demand) + QUEUE_WEIGHT * queue
