"""Adapts requests to the elastic placer, and says whose prefill must run on this server."""

import asyncio
from collections.abc import Sequence

from common.latency.costs import Work
from common.latency.targets import Targets
from engine.client import EngineClient
from load_balancer.elastic.decision import Demand, first_token_hold_s
from load_balancer.elastic.placer import MOVE_CHECK_TOKENS, Accept, Placer
from load_balancer.node import Node
from prefill_server.request import Request


def prompt_may_leave(request: Request) -> bool:
    """Whether a node may compute the prompt. Only a request's first placement is given away."""
    needs_this_engine = (
        request.input_embeddings  # images and prompt tuning: a node is sent only token ids
        or request.output.readout  # prompt logprobs and embeddings
        or request.pin_id is not None  # A session keeps its KV here.
        or request.awaits_decode_call
        or not request.sampling.max_tokens
    )
    is_new = request.cached_tokens is None and not request.faults.count
    return is_new and not (needs_this_engine or request.output.has_output)


class ElasticRouting:
    def __init__(self, engine: EngineClient, nodes: Sequence[Node], targets: Targets) -> None:
        self._engine, clock = engine, asyncio.get_running_loop().time
        self._placer = Placer(nodes, targets, block_size=engine.config.block_size, clock=clock)

    def node_for_prompt(
        self, request: Request, accept: Accept, *, holder: tuple[Node, int] | None
    ) -> tuple[Node, Work] | None:
        """The node that should run the request whole, and the prefill that it would take on."""
        # KV that would be fetched from a node does not count, or no node could be the better place.
        demand = self._demand(request, loadable_tokens=request.offer.tokens_without_nodes)
        found = self._placer.place_prompt(
            demand, here=self._engine.load, accept=accept, holder=holder
        )
        if not found.candidate:
            return None
        (node, _, cached_tokens), request.route.reason = found.candidate, found.reason
        return node, demand.prompt(cached_tokens)

    def prefill_here(self, request: Request) -> Work:
        demand = self._demand(request, loadable_tokens=request.offer.tokens)
        return demand.prompt(demand.cached_here)

    def note_prompt(self, request: Request) -> None:
        """Counts a prefill that this server will compute."""
        self._placer.note_prompt(self.prefill_here(request), self._engine.load)

    def node_for_stream(self, request: Request, accept: Accept, *, preferred: Node) -> Node | None:
        """None keeps the stream on this server."""
        must_split = request.awaits_decode_call or request.leaves_this_server
        here = None if must_split else self._engine.load
        return self._placer.place_stream(
            self._demand(request), here=here, accept=accept, preferred=preferred
        )

    def first_token_hold_s(self, request: Request, node: Node) -> float:
        if request.output.length > 1 or request.awaits_decode_call:
            return 0.0
        return first_token_hold_s(
            waited_s=request.timeline.elapsed_s, node=node.engine_load, targets=self._placer.targets
        )

    def should_leave(self, request: Request, accept: Accept) -> bool:
        """For a stream that was kept here. One that is about to end stays."""
        generated, end = request.output.length, request.sampling.max_tokens
        if not request.move_checked_at + MOVE_CHECK_TOKENS <= generated < end - MOVE_CHECK_TOKENS:
            return False
        request.move_checked_at = generated
        demand = self._demand(request)
        return self._placer.should_leave(demand, here=self._engine.load, accept=accept)

    def _demand(self, request: Request, *, loadable_tokens: int = 0) -> Demand:
        keys = request.block_keys(self._engine.config.block_size)
        return Demand(
            tokens=request.length,
            cached_here=request.length
            if request.leaves_this_server
            else max(loadable_tokens, self._engine.cached_tokens(keys)),
            sequences=request.num_sequences,
            waited_s=request.timeline.elapsed_s,
        )
