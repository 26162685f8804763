"""Clients for kvrelay's gRPC API and for OpenAI-style servers, behind one `Ask` signature."""

import asyncio
import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp
import grpc

from common.addresses import Address
from common.rpc import open_channel
from common.security.tls import client_context
from kvrelay._stubs import with_key
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)


@dataclass
class Reply:
    prompt_tokens: int
    sent_at: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    output_tokens: int = 0
    cached_tokens: int = 0
    stages_ms: Counter[str] = field(default_factory=Counter)
    error: str = ""

    @property
    def ttft_s(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def itls_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


# Takes a prompt and an output length, and streams exactly that many greedy tokens. A failure is
# returned in `Reply.error`, not raised.
Ask = Callable[[list[int], int], Awaitable[Reply]]


@contextlib.asynccontextmanager
async def connect(
    target: str,
    timeout_s: float,
    model: str | None = None,
    api_key: str | None = None,
    fields: Mapping[str, Any] | None = None,
) -> AsyncIterator[Ask]:
    """A URL is an OpenAI-style server, and `host:port` is a prefill server's gRPC port.

    `fields` are merged into each gRPC request.
    """
    if "://" not in target:
        async with open_channel(Address.parse(target)) as channel:
            channel.get_state(try_to_connect=True)  # so that no request waits for the handshake
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while (state := channel.get_state()) in CONNECTING:
                        await channel.wait_for_state_change(state)
            stub = InferenceServiceStub(channel)
            yield partial(
                _ask_grpc,
                with_key(stub, lambda: api_key) if api_key else stub,
                timeout_s,
                GenerateRequest(**fields or {}),
            )
        return
    base = target.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=client_context()),
        timeout=aiohttp.ClientTimeout(total=timeout_s),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        yield partial(_ask_http, session, base, model or await _first_model(session, base))


async def _ask_grpc(
    stub: Any, timeout_s: float, shared: GenerateRequest, prompt: list[int], max_tokens: int
) -> Reply:
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    request = GenerateRequest(token_ids={"ids": prompt}, sampling=sampling)
    request.MergeFrom(shared)
    reply = Reply(len(prompt))
    try:
        async for message in stub.Generate(request, timeout=timeout_s):
            reply.arrivals += [time.perf_counter()] * len(message.token_ids)
    except grpc.aio.AioRpcError as error:
        reply.error = f"{error.code().name}: {error.details()}"
        return reply
    reply.output_tokens, reply.cached_tokens = len(reply.arrivals), message.usage.cached_tokens
    for stage in message.stages:
        reply.stages_ms[stage.name] += stage.duration_ms
    return reply


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError):
        async with session.get(f"{base}/models") as response:
            return str((await response.json())["data"][0]["id"])
    return ""  # The first request will say what is wrong.


async def _ask_http(
    session: aiohttp.ClientSession, base: str, model: str, prompt: list[int], max_tokens: int
) -> Reply:
    request = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    reply = Reply(len(prompt))
    try:
        async with session.post(f"{base}/completions", json=request) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:200]}")
            finished = [_record_event(reply, line, max_tokens) async for line in response.content]
        if not (any(finished) and reply.arrivals):
            raise ValueError("the stream ended without a finished answer")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reply.error = str(error) or "timed out"
    reply.output_tokens = reply.output_tokens or len(reply.arrivals)
    return reply


def _record_event(reply: Reply, line: bytes, max_tokens: int) -> bool:
    """Records an SSE event as one token's arrival. Returns whether it has a finish reason."""
    kind, _, data = line.partition(b":")
    if kind != b"data" or data.strip() == b"[DONE]":
        return False
    event = json.loads(data)
    if "error" in event:
        raise ValueError(str(event["error"]))
    if usage := event.get("usage"):
        reply.output_tokens = usage.get("completion_tokens", 0)
        reply.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    choices = event.get("choices") or []
    if choices and len(reply.arrivals) < max_tokens:
        reply.arrivals.append(time.perf_counter())
    return any(choice.get("finish_reason") for choice in choices)
