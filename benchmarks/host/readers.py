"""Clients that only count what they are sent, so that they cost less than the server does."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

import aiohttp

from benchmarks.servers import Server
from common.addresses import Address
from common.rpc import open_channel
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

Api = Literal["gRPC", "HTTP"]

MAX_TOKENS = 8000


@dataclass
class Counts:
    messages: int = 0  # over HTTP, events
    tokens: int = 0
    begun: int = 0  # streams


@contextlib.asynccontextmanager
async def reading(server: Server, api: Api, streams: int) -> AsyncIterator[Counts]:
    """Each stream has a connection of its own, as separate clients would."""
    counts, read = Counts(), _read_grpc if api == "gRPC" else _read_events
    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(read(server, counts)) for _ in range(streams)]
        while counts.begun < streams:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        yield counts
        for reader in readers:
            reader.cancel()


async def _read_grpc(server: Server, counts: Counts) -> None:
    request = GenerateRequest(prompt="Once", sampling={"max_tokens": MAX_TOKENS, "temperature": 0})
    async with open_channel(Address.parse(server.target)) as channel:
        call = InferenceServiceStub(channel).Generate(request)
        await call.read()
        counts.begun += 1
        while message := await call.read():
            counts.messages += 1
            counts.tokens += len(message.token_ids)


async def _read_events(server: Server, counts: Counts) -> None:
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": MAX_TOKENS,
        "stream": True,
    }
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{server.url}/v1/chat/completions", data=json.dumps(body)) as response,
    ):
        response.raise_for_status()
        await response.content.readany()
        counts.begun += 1
        while data := await response.content.readany():
            counts.messages += (events := data.count(b"\n\n"))
            counts.tokens += events
