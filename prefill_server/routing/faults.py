"""The ways in which a decode node fails a request, and each request's record of them."""

from dataclasses import dataclass, field

from common.addresses import Address
from common.errors import RequestFailure
from kvrelay.v1 import errors_pb2 as errors

# One node that dies as a request starts is chance. Two in a row point at the request.
MAX_FATAL_STARTS = 2
DEATHS = (
    errors.ERROR_REASON_CONNECTION_RESET,
    errors.ERROR_REASON_NODE_SILENT,
    errors.ERROR_REASON_NODE_STALLED,
    errors.ERROR_REASON_NODE_FAILED,
)


class NodeFault(Exception):
    """The node failed, or refused for a reason that waiting will not cure."""

    def __init__(self, reason: errors.ErrorReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class NodeFull(Exception):
    """The node has no room now."""


class Queued(NodeFull):
    """The node has no room now, and has put the request in its wait queue."""


class Interrupted(Exception):
    """A lease or a connection was lost while this server was paused. The node is not at fault."""


@dataclass
class FaultHistory:
    """The node faults that one request has met."""

    count: int = 0
    by_node: dict[Address, str] = field(default_factory=dict)  # each node's latest fault
    fatal_starts: int = 0  # nodes in a row that died between GENERATE and its first token
    reason: errors.ErrorReason = errors.ERROR_REASON_NO_DECODE_NODE  # of the latest fault
    _details: dict[str, str] = field(default_factory=dict)

    def add(self, node: Address, fault: NodeFault, *, stage: str, at_start: bool) -> None:
        """Raises if the request seems to be what kills the nodes."""
        self.count += 1
        self.by_node[node], self.reason = str(fault), fault.reason
        cause = errors.ErrorReason.Name(fault.reason)
        self._details = {"node": str(node), "stage": stage, "cause": cause}
        self.fatal_starts += at_start and fault.reason in DEATHS
        if self.fatal_starts >= MAX_FATAL_STARTS:
            raise self.failure(
                errors.ERROR_REASON_FATAL_TO_NODES,
                f"{self.fatal_starts} decode nodes in a row failed as soon as they ran this "
                f"request, so no other is given it. {node}: {fault}",
            )

    def failure(self, reason: errors.ErrorReason, message: str) -> RequestFailure:
        return RequestFailure(reason, message, dict(self._details))
