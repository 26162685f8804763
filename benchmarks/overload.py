"""What refusing nine requests in ten costs the tenth."""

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

HELD = 16
PROMPT_TOKENS = OUTPUT_TOKENS = 32
OVERLOAD = 10
WARM_UP_S, WINDOW_S = 7, 15
ROUNDS = 7


async def _ask(stub: Any, seen: Counter[str]) -> None:
    prompt = {"ids": random.choices(range(256), k=PROMPT_TOKENS)}
    # Equal lengths would keep the clients in step, and one role idle while the other works.
    count = random.randint(OUTPUT_TOKENS // 4, 7 * OUTPUT_TOKENS // 4)
    sampling = {"max_tokens": count, "ignore_eos": True, "temperature": 0}
    try:
        async for message in stub.Generate(GenerateRequest(token_ids=prompt, sampling=sampling)):
            seen["tokens"] += len(message.token_ids)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise
        seen["refused"] += 1


async def _rates(stub: Any, offered_per_s: float | None) -> tuple[float, float]:
    """Requests served and refused a second. With no rate, there are just enough clients."""
    seen = Counter[str]()

    async def keep_asking() -> None:
        while True:
            await _ask(stub, seen)

    async def offer(rate: float) -> None:
        async with asyncio.TaskGroup() as group:
            began_at = time.monotonic()
            for count in itertools.count():
                await asyncio.sleep(began_at + count / rate - time.monotonic())
                group.create_task(_ask(stub, seen))

    work = [offer(offered_per_s)] if offered_per_s else [keep_asking() for _ in range(HELD)]
    async with asyncio.TaskGroup() as group:
        load = [group.create_task(each) for each in work]
        await asyncio.sleep(WARM_UP_S)
        seen.clear()
        await asyncio.sleep(WINDOW_S)
        for task in load:
            task.cancel()
    return seen["tokens"] / OUTPUT_TOKENS / WINDOW_S, seen["refused"] / WINDOW_S


async def _measure(target: str) -> None:
    async with open_channel(Address.parse(target)) as channel:
        stub, ratios = InferenceServiceStub(channel), []
        for _ in range(ROUNDS):
            capacity, _ = await _rates(stub, None)
            served, refused = await _rates(stub, OVERLOAD * capacity)
            click.echo(
                f"  {capacity:.3g} requests/s; overloaded {served:.3g}, refusing {refused:.3g}"
            )
            ratios.append(served / capacity)
        click.echo(f"  at {OVERLOAD} times capacity: {median(ratios):.0%} of the throughput")


@click.command()
@click.option("--model", default=EngineSettings.model)
def overload(model: str) -> None:
    """A split's throughput at ten times its capacity, beside that at its capacity."""
    with servers.kvrelay("up", f"--model={model}", f"--max-requests={HELD}") as server:
        asyncio.run(_measure(server.target))
