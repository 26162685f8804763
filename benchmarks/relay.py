"""The prefill server's CPU cost of relaying a token, measured with a no-op engine."""

import asyncio
from functools import partial
from statistics import median

import click
import psutil

from benchmarks import servers
from common.addresses import Address
from common.rpc import open_channel
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

WINDOW_S = 3
WINDOWS = 3


async def _measure(prefill: servers.Server, streams: int) -> None:
    process, tokens, messages, begun = psutil.Process(prefill.pid), 0, 0, asyncio.Semaphore(0)

    async def read(stub: InferenceServiceStub) -> None:
        nonlocal tokens, messages
        sampling = {"max_tokens": 2000, "temperature": 0}
        call = stub.Generate(GenerateRequest(prompt="Once", sampling=sampling))
        await call.read(), await call.read()
        begun.release()
        while message := await call.read():
            tokens, messages = tokens + len(message.token_ids), messages + 1

    async with open_channel(Address.parse(prefill.target)) as channel, asyncio.TaskGroup() as group:
        readers = [group.create_task(read(InferenceServiceStub(channel))) for _ in range(streams)]
        for _ in readers:
            await begun.acquire()
        await asyncio.sleep(1)
        costs_us, tokens, messages = [], 0, 0
        for _ in range(WINDOWS):
            before_s, before = sum(process.cpu_times()[:2]), tokens
            await asyncio.sleep(WINDOW_S)
            costs_us.append(1e6 * (sum(process.cpu_times()[:2]) - before_s) / (tokens - before))
        click.echo(
            f"  {streams:5} streams: {median(costs_us):.0f} µs of CPU a token "
            f"({tokens / WINDOWS / WINDOW_S:.0f} tokens/s, {tokens / messages:.2f} a message)"
        )
        for reader in readers:
            reader.cancel()


@click.command()
def relay() -> None:
    """The prefill server's CPU time for each relayed token, detokenizing included."""
    start = partial(servers.kvrelay, module="benchmarks.idle_engine")
    flags = (
        "--max-num-seqs=1024",
        "--max-num-batched-tokens=1024",
        "--kv-blocks=32768",
        "--threads=1",
    )
    with (
        start("decode", *flags) as decode,
        start("prefill", *flags, f"--decode={decode.target}") as prefill,
    ):
        for streams in (100, 1000):
            asyncio.run(_measure(prefill, streams))
