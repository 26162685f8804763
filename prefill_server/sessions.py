"""Sessions: the history and the pinned KV that the server keeps between a client's requests."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from common.errors import RequestFailure, invalid_field
from engine.client import EngineClient
from kvrelay.v1 import errors_pb2 as errors
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.chat.messages import template_messages
from prefill_server.input.prompt import SessionHistory, text_bytes
from prefill_server.request import Request


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What one request needs of its session."""

    session_id: str
    salt: str
    pin_id: int
    history: SessionHistory

    def join(self, request: Request) -> None:
        if request.cache_extras.salt not in ("", self.salt):
            raise invalid_field("cache_salt must be empty in a session, or the session's own")
        request.cache_extras = replace(request.cache_extras, salt=self.salt)
        request.pin_id = self.pin_id
        request.routing_key = request.routing_key or self.session_id

    def history_after(self, message: pb.GenerateRequest, request: Request) -> SessionHistory:
        before, (choice,) = self.history, request.output.choices
        if not message.HasField("chat"):
            return SessionHistory(tokens=request.prompt[request.virtual_tokens :] + choice.output)
        text = "".join(choice.pieces)
        answer = [{"role": "assistant", "content": text}] if choice.output else []
        return SessionHistory(
            turns=[*before.turns, *template_messages(message.chat), *answer],
            text_bytes=before.text_bytes + len(text.encode()) + _message_bytes(message.chat),
        )


def _message_bytes(chat: pb.Chat) -> int:
    """Leaves out the tools, which each turn sends anew."""
    return text_bytes(chat) - sum(tool.ByteSize() for tool in chat.tools)


class Sessions(Protocol):
    async def open(self, salt: str, ttl_s: float) -> str: ...

    async def close(self, session_id: str) -> bool: ...

    def turn(
        self, session_id: str, request_id: str
    ) -> contextlib.AbstractAsyncContextManager[Turn]:
        """Waits for the session's earlier turns."""

    def record(self, session_id: str, request_id: str, history: SessionHistory) -> None:
        """Call it during the request's turn."""


@dataclass(eq=False)
class _Session:
    salt: str
    ttl_s: float
    pin_id: int
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    turns_held: int = 0  # running or waiting
    expiry: asyncio.TimerHandle | None = None
    history: SessionHistory = field(default_factory=SessionHistory)
    # The last turn's request id, and the history before that turn.
    last_turn: tuple[str, SessionHistory] = ("", SessionHistory())

    def history_for(self, request_id: str) -> SessionHistory:
        """Reusing the last turn's request id replaces that turn, so that a client can retry."""
        return self.last_turn[1] if request_id == self.last_turn[0] else self.history


class SessionTable:
    def __init__(self, engine: EngineClient, max_sessions: int) -> None:
        self._engine, self._max_sessions = engine, max_sessions
        self._sessions: dict[str, _Session] = {}

    @property
    def count(self) -> int:
        return len(self._sessions)

    async def open(self, salt: str, ttl_s: float) -> str:
        if len(self._sessions) >= self._max_sessions:
            message = (
                f"the server holds its limit of {self._max_sessions} sessions (--max-sessions)"
            )
            raise RequestFailure(errors.ERROR_REASON_TOO_MANY_SESSIONS, message)
        self._sessions[session_id := secrets.token_hex(16)] = _Session(
            salt=salt, ttl_s=ttl_s, pin_id=self._engine.pin_session()
        )
        self._schedule_expiry(session_id)
        return session_id

    async def close(self, session_id: str) -> bool:
        return self._remove(session_id)

    @contextlib.asynccontextmanager
    async def turn(self, session_id: str, request_id: str) -> AsyncIterator[Turn]:
        if not (session := self._sessions.get(session_id)):
            message = "this server has no such session: it has expired, or is another server's"
            raise RequestFailure(errors.ERROR_REASON_UNKNOWN_SESSION, message)
        session.turns_held += 1
        if session.expiry:
            session.expiry.cancel()
        try:
            async with session.lock:
                yield Turn(
                    session_id=session_id,
                    salt=session.salt,
                    pin_id=session.pin_id,
                    history=session.history_for(request_id),
                )
        finally:
            session.turns_held -= 1
            if not session.turns_held and session_id in self._sessions:
                self._schedule_expiry(session_id)

    def record(self, session_id: str, request_id: str, history: SessionHistory) -> None:
        if session := self._sessions.get(session_id):
            session.last_turn = (request_id, session.history_for(request_id))
            session.history = history

    def _remove(self, session_id: str) -> bool:
        if session := self._sessions.pop(session_id, None):
            self._engine.unpin_session(session.pin_id)
            if session.expiry:
                session.expiry.cancel()
        return session is not None

    def _schedule_expiry(self, session_id: str) -> None:
        session = self._sessions[session_id]
        session.expiry = asyncio.get_running_loop().call_later(
            session.ttl_s, self._remove, session_id
        )
