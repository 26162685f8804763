"""A request's whole state. With it, the request can be placed again anywhere at any token."""

import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from engine.messages import Sampling
from engine.text_stream import Detokenizer, StopStrings
from prefill_server.faults import Faults

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    name: str
    start_s: float  # since the request arrived
    duration_s: float


class Timeline:
    """Stages follow one another without gaps: entering one ends the one before."""

    def __init__(self, request_id: str, clock: Callable[[], float]) -> None:
        self.stages: list[Stage] = []
        self.current = "tokenize"
        self.arrived_at = self._entered_at = clock()
        self._request_id, self._clock = request_id, clock

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self.arrived_at

    @property
    def in_stage_s(self) -> float:
        return self._clock() - self._entered_at

    def enter(self, name: str) -> None:
        if name == self.current:
            return
        now = self._clock()
        stage = Stage(self.current, self._entered_at - self.arrived_at, now - self._entered_at)
        log.debug(
            "request %s: %s took %.1f ms", self._request_id, stage.name, 1e3 * stage.duration_s
        )
        self.stages.append(stage)
        self.current, self._entered_at = name, now

    def resume_queue(self) -> None:
        """Counts a refused allocation as queueing, so that a long wait stays one stage."""
        if self.current == "allocate":
            self.current = "queue"
            self._entered_at -= self.stages.pop().duration_s


class Choice:
    """One answer: its tokens and text so far, and what of them has not been sent."""

    def __init__(
        self, index: int, sampling: Sampling, detokenizer: Detokenizer, stops: StopStrings
    ) -> None:
        self.index = index
        self.output: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.sent = 0
        self._sampling, self._detokenizer, self._stops = sampling, detokenizer, stops
        self._text = ""

    def add(self, token: int) -> None:
        if self.finish_reason:
            return  # The engine does not know of stop strings, and may have run on.
        self.output.append(token)
        is_stop_token = token in self._sampling.stop_token_ids
        if not is_stop_token:
            self._text += self._stops.add(self._detokenizer.add(token))
        if is_stop_token or self._stops.matched:
            self.finish_reason = "stop"
        elif len(self.output) >= self._sampling.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason:
            self._text += self._stops.held

    def take_new(self) -> tuple[list[int], str]:
        new = self.output[self.sent :], self._text
        self.sent, self._text = len(self.output), ""
        return new


@dataclass
class Route:
    decode_node: str = ""
    transport: str = ""
    transferred_bytes: int = 0
    failovers: int = 0
    evictions: int = 0
    moves: int = 0
    reason: str = "unspecified"  # a `RouteReason`, in lower case and without its prefix


@dataclass(eq=False)
class Request:
    id: str
    prompt: list[int]
    salt: str
    sampling: Sampling
    choice: Choice
    local_only: bool
    timeline: Timeline
    routing_key: str = ""
    deadline: float = math.inf
    cached_tokens: int | None = None  # found in the cache by the first placement that ran
    probe: bool = False
    faults: Faults = field(default_factory=Faults)
    stay_until: float = 0.0  # after a move that came to nothing
    unread_s: int | None = None  # how long the message being written has waited for its client
    pause: Callable[[], None] = lambda: None  # gives up what it holds, until its client reads
    route: Route = field(default_factory=Route)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.choice.output

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens


# Sends the client what is new in its request.
Emit = Callable[[], Awaitable[None]]
