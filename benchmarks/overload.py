"""Throughput under overload, when the server has to refuse nine requests in ten."""

import asyncio
import itertools
import random
import time
from collections import Counter
from statistics import median
from typing import Any

import click
import grpc

from benchmarks import servers
from common.addresses import Address
from common.rpc import open_channel
from common.settings import EngineSettings
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

MAX_REQUESTS = 16
PROMPT_TOKENS = OUTPUT_TOKENS = 32
OVERLOAD = 10
WARM_UP_S, WINDOW_S = 7, 15
ROUNDS = 7


async def _ask(stub: Any, counts: Counter[str]) -> None:
    prompt = {"ids": random.choices(range(256), k=PROMPT_TOKENS)}
    # Equal lengths would keep the clients in lockstep, and one role idle while the other works.
    count = random.randint(OUTPUT_TOKENS // 4, 7 * OUTPUT_TOKENS // 4)
    sampling = {"max_tokens": count, "ignore_eos": True, "temperature": 0}
    try:
        async for message in stub.Generate(GenerateRequest(token_ids=prompt, sampling=sampling)):
            counts["tokens"] += len(message.token_ids)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise
        counts["refused"] += 1


async def _rates(stub: Any, offered_per_s: float | None) -> tuple[float, float]:
    """Requests served and refused a second. With no rate, runs MAX_REQUESTS closed-loop clients."""
    counts = Counter[str]()

    async def keep_asking() -> None:
        while True:
            await _ask(stub, counts)

    async def offer(rate: float) -> None:
        async with asyncio.TaskGroup() as group:
            began_at = time.monotonic()
            for count in itertools.count():
                await asyncio.sleep(began_at + count / rate - time.monotonic())
                group.create_task(_ask(stub, counts))

    work = [offer(offered_per_s)] if offered_per_s else [keep_asking() for _ in range(MAX_REQUESTS)]
    async with asyncio.TaskGroup() as group:
        load = [group.create_task(each) for each in work]
        await asyncio.sleep(WARM_UP_S)
        counts.clear()
        await asyncio.sleep(WINDOW_S)
        for task in load:
            task.cancel()
    return counts["tokens"] / OUTPUT_TOKENS / WINDOW_S, counts["refused"] / WINDOW_S


async def _measure(target: str) -> None:
    async with open_channel(Address.parse(target)) as channel:
        stub, ratios = InferenceServiceStub(channel), []
        for _ in range(ROUNDS):
            capacity, _ = await _rates(stub, offered_per_s=None)
            served, refused = await _rates(stub, OVERLOAD * capacity)
            click.echo(
                f"  {capacity:.3g} requests/s; overloaded {served:.3g}, refusing {refused:.3g}"
            )
            ratios.append(served / capacity)
        click.echo(f"  at {OVERLOAD} times capacity: {median(ratios):.0%} of the throughput")


@click.command()
@click.option("--model", default=EngineSettings.model)
def overload(model: str) -> None:
    """Split servers' throughput at ten times their capacity, against that at capacity."""
    with servers.kvrelay("up", f"--model={model}", f"--max-requests={MAX_REQUESTS}") as server:
        asyncio.run(_measure(server.target))
