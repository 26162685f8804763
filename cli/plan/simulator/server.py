"""A simulated prefill server, and the life of each of its requests."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from cli.plan.hardware import Hardware
from cli.plan.simulator.clock import Clock
from cli.plan.simulator.engine import MESSAGE_S, SimulatedEngine
from common.addresses import Address
from common.latency.costs import Work
from common.latency.targets import Targets
from engine import messages
from engine.messages import Event, Preempted, Reserved, Token
from engine.sampling.params import SamplingParams
from load_balancer.elastic.decision import Demand, first_token_hold_s, is_as_cached
from load_balancer.elastic.placer import MAX_REFUSALS, MOVE_CHECK_TOKENS, Placer
from load_balancer.fleet import REFRESH_INTERVAL_S
from load_balancer.node import Node, Occupancy
from load_balancer.policy import Balancer, Hints

FULL_RETRY_S = 0.02  # stands in for the wait queues of full nodes


@dataclass(eq=False, kw_only=True)
class SimulatedRequest:
    prompt: list[int]
    keys: Sequence[bytes]  # of its blocks
    output_tokens: int
    arrived_at: float
    on_progress: Callable[["SimulatedRequest"], None]  # at its first token, and at its last
    token_times: list[float] = field(default_factory=list)
    reason: str = "local"  # why it finished where it did

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_times)

    @property
    def finished(self) -> bool:
        return len(self.token_times) >= self.output_tokens


class SimulatedServer:
    """With no `decoders`, it is a local server."""

    def __init__(
        self,
        engine: SimulatedEngine,
        decoders: Sequence[SimulatedEngine],
        *,
        hardware: Hardware,
        clock: Clock,
        target_itl_s: float | None,
        elastic_targets: Targets | None,
    ) -> None:
        self.engine, self.clock, self.hardware = engine, clock, hardware
        self.target_itl_s, self.requests = target_itl_s, 0
        self.engines = {Node(Address("node", n), ""): it for n, it in enumerate(decoders)}
        nodes = list(self.engines)
        self.balancer = Balancer(nodes, weighted=True)
        self.placer = elastic_targets and Placer(
            nodes, elastic_targets, block_size=hardware.scheduler.block_size, clock=clock.time
        )
        self._polled_at = dict.fromkeys(nodes, -REFRESH_INTERVAL_S)
        for node in nodes:
            self.engines[node].on_report.append(partial(self._hear, node))
            self._hear(node)

    def serve(self, request: SimulatedRequest) -> None:
        self.requests += 1
        _Placement(self, request).start()

    def _hear(self, node: Node) -> None:
        """A node's load comes with each of its steps that has our tokens, and with each poll."""
        scheduler = self.engines[node].scheduler
        is_due = self.clock.now - self._polled_at[node] >= REFRESH_INTERVAL_S
        if is_due := is_due or not scheduler.admitted:  # An idle engine would never report.
            self._polled_at[node] = self.clock.now
            node.load = Occupancy(
                other_requests=max(0, len(scheduler.admitted) - node.own_requests),
                free_blocks=scheduler.pool.free,
                total_blocks=scheduler.pool.capacity,
            )
        if self.placer and (is_due or node.own_requests):
            node.reported_load = self.engines[node].reported_load


class _Placement:
    """The router's and the stages' order of events, without their faults and timeouts."""

    def __init__(self, server: SimulatedServer, request: SimulatedRequest) -> None:
        self._server, self._request, self._here = server, request, server.engine
        self._clock, self._hints = server.clock, Hints("", request.keys)
        self._sampling = SamplingParams(request.output_tokens)
        self._input = messages.JobInput(
            request.prompt,
            outputs={0: [0] * len(request.token_times)},
            arrived_at=request.arrived_at,
            target_itl_s=server.target_itl_s,
        )
        self._job: int | None = None
        self._node: Node | None = None
        self._node_job, self._unreported = 0, Work()
        self._adopted = self._moves = False
        self._expected_cached = self._refusals = 0
        self._held_until = 0.0  # the latest that the client gets a first token that is held
        self._prefill_began_at, self._blocks_to_send = 0.0, 0

    def start(self, *, moves: bool = False) -> None:
        server, request, demand = self._server, self._request, self._demand()
        self._moves = moves
        if server.placer and not request.token_times:
            holder = server.balancer.holder(_any_node, self._hints)
            found = server.placer.place_prompt(
                demand, here=self._here.load, accept=_any_node, holder=holder
            )
            if found.candidate:
                (node, _, self._expected_cached), request.reason = found.candidate, found.reason
                self._adopted = True
                return self._ask(node, demand.prompt(self._expected_cached).plus(demand.streams))
        self._reserve(is_new=True)

    def _demand(self) -> Demand:
        scheduler, request = self._here.scheduler, self._request
        return Demand(
            tokens=request.length,
            cached_here=len(scheduler.pool.match(request.keys)) * scheduler.block_size,
            waited_s=self._clock.now - request.arrived_at,
        )

    def _reserve(self, *, is_new: bool) -> None:
        demand, self._adopted = self._demand(), False
        prompt = demand.prompt(demand.cached_here)
        if is_new and (placer := self._server.placer):
            placer.note_prompt(prompt, self._here.load)
        self._job, has_output = self._here.open_job(self._on_event), bool(self._request.token_times)
        self._here.send(messages.Reserve(self._job, self._input, has_output), prompt)

    def _place_stream(self) -> None:
        server, request = self._server, self._request
        demand, splits = Demand(tokens=request.length), request.output_tokens > 1
        splits &= not (server.placer and self._refusals >= MAX_REFUSALS)
        picked = server.balancer.pick(_any_node, self._hints) if splits else None
        node = picked[0] if picked else None
        if node and server.placer:
            here = None if self._moves else self._here.load
            node = server.placer.place_stream(demand, here=here, accept=_any_node, preferred=node)
            request.reason = "decode_busy"
        if node:
            request.reason = "split"
            return self._ask(node, demand.streams)
        self._run_here()

    def _run_here(self) -> None:
        assert self._job is not None
        streams = Work.of_streams(1, self._request.length)
        self._here.send(messages.Run(self._job, self._sampling), streams)

    def _ask(self, node: Node, work: Work) -> None:
        engine = self._server.engines[node]
        self._server.balancer.remember(node, self._hints)
        self._node, self._node_job = node, engine.open_job(self._on_node_event)
        self._unreported, node.unreported = work, node.unreported.plus(work)
        node.own_requests += 1
        command = messages.Adopt if self._adopted else messages.Receive
        engine.send(command(self._node_job, self._input))

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Token):
            if self._take_token():
                self._hand_off() if self._node else self._consider_move()
        elif isinstance(event, Reserved):
            self._place_stream()
        elif isinstance(event, Preempted):
            self._place_again()

    def _on_node_event(self, event: Event) -> None:
        if isinstance(event, Token):
            self._take_token()
        elif isinstance(event, Preempted):
            self._place_again()
        else:
            assert self._node
            self._node.unreported = self._node.unreported.minus(self._unreported)
            self._on_lease(event) if isinstance(event, Reserved) else self._on_refusal()

    def _on_lease(self, lease: Reserved) -> None:
        assert self._node
        if self._adopted:
            found_tokens = lease.cached_blocks * self._here.scheduler.block_size
            if self._request.reason == "node_cached" and not is_as_cached(
                expected_tokens=self._expected_cached, found_tokens=found_tokens
            ):
                self._leave_node()
                return self._reserve(is_new=True)
            run = messages.Run(self._node_job, self._sampling)
            return self._server.engines[self._node].send(run)
        assert self._job is not None
        self._prefill_began_at = self._clock.now
        self._blocks_to_send = sum(len(table.blocks) for table in lease.tables)
        destination = messages.Destination(0, lease.tables)
        self._here.send(messages.Run(self._job, self._sampling, destination=destination))

    def _on_refusal(self) -> None:
        assert self._node
        self._node.note_full()
        self._leave_node()
        if self._adopted:
            self._reserve(is_new=True)
        elif self._server.placer:
            assert self._job is not None
            self._refusals, self._request.reason = self._refusals + 1, "decode_busy"
            self._here.release(self._job)
            self._reserve(is_new=False)
        else:
            self._clock.after(FULL_RETRY_S, self._place_stream)

    def _hand_off(self) -> None:
        """The transfer overlaps the prefill. LOAD_CACHE and its reply follow it."""
        assert self._node
        hardware, placer = self._server.hardware, self._server.placer
        if placer and len(self._request.token_times) == 1:
            self._held_until = self._clock.now + first_token_hold_s(
                waited_s=self._clock.now - self._request.arrived_at,
                node=self._node.engine_load,
                targets=placer.targets,
            )
        transfer_s = hardware.scheduler.tokens_in(self._blocks_to_send) * hardware.transfer_token_s
        left_s = max(0.0, transfer_s - (self._clock.now - self._prefill_began_at))
        self._clock.after(left_s + 3 * MESSAGE_S, self._generate)

    def _generate(self) -> None:
        assert self._node and self._job is not None
        self._here.release(self._job)
        engine, outputs = self._server.engines[self._node], [0] * len(self._request.token_times)
        engine.send(messages.Load(self._node_job))
        engine.send(messages.Run(self._node_job, self._sampling, outputs={0: outputs}))

    def _consider_move(self) -> None:
        placer, request = self._server.placer, self._request
        if placer and len(request.token_times) % MOVE_CHECK_TOKENS == 0:
            demand = Demand(tokens=request.length)
            if placer.should_leave(demand, here=self._here.load, accept=_any_node):
                self._place_again(moves=True)

    def _take_token(self) -> bool:
        """False if it was the last."""
        request = self._request
        request.token_times.append(self._clock.now)
        if self._held_until:
            self._held_until, request.token_times[0] = 0.0, min(self._held_until, self._clock.now)
        if (finished := request.finished) or len(request.token_times) == 1:
            request.on_progress(request)
        if finished:
            self._server.requests -= 1
            self._close()
        return not finished

    def _place_again(self, *, moves: bool = False) -> None:
        self._close()
        _Placement(self._server, self._request).start(moves=moves)

    def _close(self) -> None:
        if self._job is not None:
            self._here.release(self._job)
        self._leave_node()

    def _leave_node(self) -> None:
        if node := self._node:
            self._server.engines[node].release(self._node_job)
            self._node, node.own_requests = None, node.own_requests - 1


def _any_node(node: Node) -> bool:
    return True
