"""Which decode nodes may be asked to take a request, and why the others were passed over."""

from collections.abc import Callable, Sequence
from functools import partial

from common.errors import RequestFailure
from common.settings import PrefillSettings
from engine.config import SchedulerConfig
from kvrelay.v1 import errors_pb2 as errors
from load_balancer.node import Node
from prefill_server.request import Request
from prefill_server.routing.eligibility import why_ineligible


class Candidates:
    def __init__(
        self, settings: PrefillSettings, nodes: Sequence[Node], config: SchedulerConfig
    ) -> None:
        self._settings, self._nodes, self._config = settings, nodes, config

    def is_eligible(self, request: Request, node: Node) -> bool:
        return not why_ineligible(node, request, self._config)

    def is_usable(self, request: Request, node: Node) -> bool:
        return not node.why_unusable and self.is_eligible(request, node)

    def is_healthy(self, request: Request, node: Node) -> bool:
        """Whether the node is usable, and nothing suggests that it would keep a request waiting."""
        doubtful = node.why_suspect or node.paused or node.overdue
        return not doubtful and self.is_usable(request, node)

    def acceptable(self, request: Request, passed: set[Node]) -> Callable[[Node], bool] | None:
        """Returns a filter for the nodes that may be asked, or None if there are none.

        A suspect or paused node is asked only if the request would otherwise fail. Of the rest,
        those with overdue leases come next to last, and those that failed this request last.
        """
        nodes, usable = self._nodes, partial(self.is_usable, request)

        def standing(node: Node) -> tuple[bool, bool]:
            return bool(node.why_suspect), node.paused

        best = (False, False)
        # The first node is usually sound, which spares a scan of the fleet.
        if not self._settings.falls_back and best not in map(standing, filter(usable, nodes)):
            best = min(map(standing, filter(usable, nodes)), default=best)

        def able(node: Node) -> bool:
            return usable(node) and node not in passed and standing(node) == best

        def untried(node: Node) -> bool:
            return able(node) and node.address not in request.faults.by_node

        def responsive(node: Node) -> bool:
            return untried(node) and not node.overdue

        def wanted(node: Node) -> bool:
            return untried(node) and str(node.address) == request.wanted_node

        tests = [wanted] * bool(request.wanted_node) + [responsive, untried, able]
        return next((test for test in tests if any(map(test, nodes))), None)

    def can_leave(self, request: Request, node: Node) -> bool:
        return self._settings.falls_back or self.acceptable(request, {node}) is not None

    def unplaced(self, request: Request, message: str) -> RequestFailure:
        """The reason is the last fault after a failover or --max-attempts; else NO_DECODE_NODE."""
        faulted = request.route.failovers or request.faults.count >= self._settings.max_attempts
        reason = request.faults.reason if faulted else errors.ERROR_REASON_NO_DECODE_NODE
        return request.faults.failure(reason, message)

    def explain(self, request: Request, full: set[Node]) -> str:
        def why(node: Node) -> str:
            if fault := request.faults.by_node.get(node.address):
                return fault
            if node.why_unusable or node in full:
                return node.why_unusable or "it is full"
            if ineligible := why_ineligible(node, request, self._config):
                return ineligible
            return node.why_suspect or "--max-attempts or --retry-budget ran out"

        reasons = "; ".join(f"{node.address}: {why(node)}" for node in self._nodes)
        return f"no decode node took the request. {reasons or 'None has been discovered'}"
