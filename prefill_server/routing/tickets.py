"""A waiting request's places in the wait queues of decode nodes."""

from collections.abc import Callable

from common.tasks import Tasks
from load_balancer.node import Node
from prefill_server.routing.stage_stream import Reply, StageStream, TurnGranted


class Tickets:
    """A ticket is a stage stream that its node has queued. It holds no blocks on this server.

    A ticket that fails is dropped without a fault. The request then asks that node again.
    """

    def __init__(self, *, max_wait_s: float, on_turn: Callable[[], None], cleanup: Tasks) -> None:
        self.max_wait_s = max_wait_s
        self._on_turn, self._cleanup = on_turn, cleanup
        self._streams: dict[Node, StageStream] = {}

    @property
    def queued_on(self) -> set[Node]:
        return {node for node, stream in self._streams.items() if not stream.has_turn}

    @property
    def turn_on(self) -> Node | None:
        """A node that has reserved blocks for the request."""
        return next((node for node, stream in self._streams.items() if stream.has_turn), None)

    def add(self, node: Node, stream: StageStream) -> None:
        self._streams[node] = stream
        stream.redirect(self._on_reply)

    def take(self, node: Node) -> StageStream | None:
        return self._streams.pop(node, None)

    def keep_only(self, is_wanted: Callable[[Node], bool]) -> None:
        """Gives up the other tickets, and those that have failed."""
        for node, stream in list(self._streams.items()):
            if not (stream.intact and is_wanted(node)):
                self._cleanup.spawn(self._streams.pop(node).release())

    def close(self) -> None:
        self.keep_only(lambda node: False)

    def _on_reply(self, reply: Reply) -> None:
        if isinstance(reply, TurnGranted):
            self._on_turn()
