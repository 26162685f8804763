"""Gathers what the placement decisions need: a few nodes to compare, and the recent demand."""

import math
from collections.abc import Callable, Iterator, Sequence

from common.latency.costs import Work
from common.latency.load import EngineLoad
from common.latency.targets import Targets
from load_balancer.elastic import decision
from load_balancer.elastic.decision import Candidate, Demand, PromptChoice
from load_balancer.node import Node

CANDIDATES = 8  # A decision looks at this many nodes, so its cost does not grow with the fleet.
DEMAND_HORIZON_ITLS = 100  # about the life of a stream
# The fleet is overloaded while this share of recent prompts would miss their TTFT on any server.
OVERLOAD_SHARE, OVERLOAD_PROMPTS = 0.5, 8
MAX_REFUSALS = 2  # After this many full nodes, a stream stays on the prefill server.
MOVE_CHECK_TOKENS = 16  # A kept stream asks whether to move once in this many tokens.

Accept = Callable[[Node], bool]


class Placer:
    """Elastic placement for one prefill server. `here` is always that server's load."""

    def __init__(
        self,
        nodes: Sequence[Node],
        targets: Targets,
        *,
        block_size: int,
        clock: Callable[[], float],
    ) -> None:
        self.targets, self._block_size = targets, block_size
        self._nodes, self._clock, self._cursor = nodes, clock, 0
        self._horizon_s = DEMAND_HORIZON_ITLS * targets.itl_s
        # A moving average of the share of this server's time that its prompts need
        self._demand, self._demand_at = 0.0, clock()
        self._late_share = 0.0

    def place_prompt(
        self, demand: Demand, *, here: EngineLoad, accept: Accept, holder: tuple[Node, int] | None
    ) -> PromptChoice:
        """`holder` is an accepted node that has a prefix of the prompt, and its blocks."""
        first, blocks = holder or (None, 0)
        candidates = self._sample(accept, first=first, cached_tokens=blocks * self._block_size)
        choice = decision.node_for_prompt(
            demand,
            here=here,
            candidates=candidates,
            targets=self.targets,
            is_overloaded=self._late_share > OVERLOAD_SHARE,
        )
        self._late_share += (choice.is_late - self._late_share) / OVERLOAD_PROMPTS
        return choice

    def place_stream(
        self, demand: Demand, *, here: EngineLoad | None, accept: Accept, preferred: Node
    ) -> Node | None:
        """`preferred` is the balancer's pick. Without `here`, the stream may not stay here."""
        if not here:
            return decision.best_decoder(
                demand, self._sample(accept, first=preferred), self.targets
            )[0]
        return decision.node_for_stream(
            demand,
            here=here,
            prompt_demand=self._prompt_demand(),
            candidates=self._sample(accept, first=preferred),
            targets=self.targets,
        )

    def should_leave(self, demand: Demand, *, here: EngineLoad, accept: Accept) -> bool:
        candidates = self._sample(accept, first=None)
        return decision.should_leave(demand, here=here, candidates=candidates, targets=self.targets)

    def note_prompt(self, prompt: Work, here: EngineLoad) -> None:
        """Counts a prompt that this server computes."""
        seconds = here._replace(work=prompt).prefill_s(self.targets.itl_s) - here.costs.base_s
        self._demand = self._prompt_demand() + seconds / self._horizon_s
        self._demand_at = self._clock()

    def _prompt_demand(self) -> float:
        return self._demand * math.exp((self._demand_at - self._clock()) / self._horizon_s)

    def _sample(
        self, accept: Accept, *, first: Node | None, cached_tokens: int = 0
    ) -> Iterator[Candidate]:
        """Each call goes on round the fleet from where the last one stopped."""
        if first:
            yield Candidate(first, first.engine_load, cached_tokens)
        for _ in range(min(CANDIDATES, len(self._nodes))):
            self._cursor = (self._cursor + 1) % len(self._nodes)
            if (node := self._nodes[self._cursor]) is not first and accept(node):
                yield Candidate(node, node.engine_load)
