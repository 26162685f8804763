"""How one ALLOCATE gets its blocks: at once, or after a wait in the node's queue."""

import asyncio
import math
from collections.abc import Callable

from common.errors import RequestFailure
from common.protocol import SILENCE_LIMIT_BEATS, head_start_s
from decode_server.state import NodeState
from decode_server.wait_queue import AskAgain, Dismissed, Waiter
from engine import messages
from engine.kv_cache.block_pool import BlockHashes
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2 as errors
from serving import proto_convert

CLAIM_TIMEOUT_S = 10.0  # for the prefill server to reserve blocks of its own


def node_full(why: str = "it is full") -> RequestFailure:
    return RequestFailure(errors.ERROR_REASON_NODE_FULL, why)


class Admission:
    """A waiter learns its blocks' numbers only when it claims them.

    So the blocks of a waiter that has gone or is frozen are freed without a fence.
    """

    def __init__(
        self,
        node: NodeState,
        request: pb.Allocate,
        *,
        job_id: int,
        post: Callable[[messages.NoRoom | AskAgain | Dismissed], None],
    ) -> None:
        self.waiting = False  # from `Queued` until `Claim`
        self._node, self._queue, self._request, self._post = node, node.wait_queue, request, post
        self._clock = asyncio.get_running_loop().time
        arrived_at = self._clock() - request.age_ms / 1000 - head_start_s(request.priority)
        self._waiter = Waiter(
            arrived_at=arrived_at,
            sender=request.epochs[0],
            request_id=request.request_id,
            notify=post,
        )
        job_input = _job_input(request, arrived_at, block_size=node.engine.config.block_size)
        self.block_keys = job_input.block_keys
        self._command: messages.JobCommand = messages.Receive(job_id, job_input)
        if request.prefill_on_node:
            self._command = messages.Adopt(job_id, job_input, request.priority)
        self._reserved: messages.Reserved | None = None
        self._asking = self._ask_again = False  # The engine takes one of these commands at a time.
        self._wait_until = math.inf

    def ask(self) -> None:
        """Asks the engine for the blocks. `Reserved` or `NoRoom` comes to the inbox."""
        self._asking, self._ask_again = True, False
        if self._queue.has_older(self._waiter) and not self._request.probe:
            self._post(messages.NoRoom())
        else:
            self._node.engine.send(self._command)

    def ask_again(self) -> None:
        if self._asking:
            self._ask_again = True
        elif not self._reserved:
            self.ask()

    def note_no_room(self) -> bool:
        """True if the request has just joined the queue. Raises if it cannot wait."""
        self._asking = False
        if self.waiting:
            if self._ask_again:
                self.ask()
            return False
        if not self._request.HasField("wait_ms"):
            self._queue.note_refused_poll(self._waiter)
        if not (self._request.wait_ms and self._queue.join(self._waiter)):
            raise node_full()
        self.waiting, self._wait_until = True, self._clock() + self._request.wait_ms / 1000
        return True

    def note_reserved(self, reserved: messages.Reserved) -> None:
        self._asking, self._reserved = False, reserved
        self._wait_until = self._clock() + CLAIM_TIMEOUT_S
        self._queue.note_granted(self._waiter)

    def claim(self) -> messages.Reserved:
        assert self._reserved
        self.waiting = False
        return self._reserved

    def check_wait(self, silent_beats: int) -> None:
        """Raises if a waiter's time is up, or its prefill server has gone silent."""
        if self.waiting and silent_beats > SILENCE_LIMIT_BEATS:
            raise node_full("its waiter went silent")
        if self.waiting and self._clock() > self._wait_until:
            raise node_full("its waiter's time ran out")

    def close(self) -> None:
        """Call it after the job has been released, so that the next waiter finds the room."""
        self._queue.leave(self._waiter)
        if self._reserved or self._asking:
            self._queue.note_room()


def _job_input(request: pb.Allocate, arrived_at: float, *, block_size: int) -> messages.JobInput:
    images = [(image.start, image.digest) for image in request.images]
    prompt = list(request.prompt)
    extras = messages.CacheKeyExtras(request.cache_salt, request.adapter, images)
    return messages.JobInput(
        prompt=prompt,
        cache_extras=extras,
        block_keys=BlockHashes(extras, block_size).of(prompt),
        outputs={choice.index: list(choice.token_ids) for choice in request.choices},
        arrived_at=arrived_at,
        beam_width=request.sampling.beam_width,
        retention=proto_convert.parse_retention(request.cache_retention, len(request.prompt)),
        target_itl_s=request.target_itl_s or None,
    )
