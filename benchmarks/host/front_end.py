"""What the front end costs, and what it takes from the engine, beside steps that only wait."""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple, get_args

import click
import psutil

from benchmarks import servers
from benchmarks.host.readers import Api, reading
from common.addresses import Address
from common.rpc import open_channel
from kvrelay.v1.admin_pb2 import WatchStepsRequest
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub

WINDOW_S, WINDOWS = 2, 5
STEP_RATE_S = 4  # In much longer, streams of 200 tokens a second would fill the pool.
FLAGS = (
    "--max-num-seqs=1024",
    "--max-num-batched-tokens=2048",
    "--kv-blocks=32768",
    "--threads=1",
)


class Usage(NamedTuple):
    cpu_s: list[float]  # by front-end process, for one message
    tokens_per_s: float
    tokens_per_message: float


@contextlib.contextmanager
def _server(role: str, *flags: str, step_s: float) -> Iterator[servers.Server]:
    os.environ["KVRELAY_STEP_S"] = str(step_s)
    with servers.kvrelay(role, *FLAGS, *flags, module="benchmarks.host.idle_engine") as server:
        yield server


def _front_ends(server: servers.Server) -> list[psutil.Process]:
    """The server's own process and its API workers. Its first child is its engine."""
    main = psutil.Process(server.pid)
    return [main, *sorted(main.children(), key=lambda child: child.pid)[1:]]


async def _usage(server: servers.Server, api: Api, streams: int) -> Usage:
    processes, windows = _front_ends(server), []
    async with reading(server, api, streams) as counts:
        counts.tokens = total = 0
        for _ in range(WINDOWS):
            before_s, counts.messages = [sum(it.cpu_times()[:2]) for it in processes], 0
            await asyncio.sleep(WINDOW_S)
            used_s = (
                sum(it.cpu_times()[:2]) - s for it, s in zip(processes, before_s, strict=True)
            )
            windows.append([seconds / counts.messages for seconds in used_s])
            total += counts.messages
        costs_s = list(map(median, zip(*windows, strict=True)))
        return Usage(costs_s, counts.tokens / WINDOWS / WINDOW_S, counts.tokens / total)


@click.command()
@click.option("--step", "step_s", default=0.05, show_default=True, help="Seconds of a step.")
@click.option("--streams", default=256, show_default=True)
@click.option("--workers", default=2, show_default=True, help="To compare with one.")
def relay(step_s: float, streams: int, workers: int) -> None:
    """The prefill server's CPU time for a relayed message, with one API worker and with more.

    The default steps leave it time to send each token as a message of its own, its dearest case.
    """
    alone: dict[Api, float] = {}
    with _server("decode", step_s=step_s) as decode:
        for count in sorted({1, workers}):
            flags = (f"--decode={decode.target}", f"--api-workers={count}", "--engine-process=on")
            with _server("prefill", *flags, step_s=0) as prefill:
                for api in get_args(Api):
                    usage = asyncio.run(_usage(prefill, api, streams))
                    first_s = alone.setdefault(api, usage.cpu_s[0])
                    shares = ", ".join(f"{it / first_s:.0%}" for it in usage.cpu_s)
                    click.echo(
                        f"  {api}, --api-workers {count}: {1e6 * sum(usage.cpu_s):.0f} µs of CPU a "
                        f"message ({usage.tokens_per_s:.0f} tokens/s, "
                        f"{usage.tokens_per_message:.2f} a message). "
                        f"Each worker: {shares} of one alone"
                    )


async def _steps_per_s(server: servers.Server) -> float:
    """From the engine's own count, which a front end that is behind reports late but whole."""
    durations_ms, deadline = [], time.monotonic() + STEP_RATE_S
    async with open_channel(Address.parse(server.target)) as channel:
        async for step in AdminServiceStub(channel).WatchSteps(WatchStepsRequest()):
            durations_ms.append(step.duration_ms)
            if time.monotonic() > deadline:
                break
    return 1e3 * len(durations_ms) / sum(durations_ms)


async def _step_rate(server: servers.Server, api: Api, streams: int) -> tuple[float, float]:
    """The engine's steps a second, and the share of a core that the front end uses meanwhile."""
    front_end = psutil.Process(server.pid)
    async with reading(server, api, streams):
        front_end.cpu_percent()
        return await _steps_per_s(server), front_end.cpu_percent() / 100


@click.command()
@click.option("--streams", default=256, show_default=True)
def step_rate(streams: int) -> None:
    """A local engine's rate of 5 ms steps while its front end is saturated, and with one stream."""
    for mode, name in (("on", "in its own process"), ("off", "as a thread")):
        flags = (
            "--local-only",
            f"--engine-process={mode}",
        )
        with _server("prefill", *flags, step_s=0.005) as server:
            alone, _ = asyncio.run(_step_rate(server, "gRPC", streams=1))
            for api in get_args(Api):
                rate, busy = asyncio.run(_step_rate(server, api, streams))
                click.echo(
                    f"  {name}, {api}: {rate:.0f} steps/s, {rate / alone:.1%} of its rate alone; "
                    f"the server's process uses {busy:.0%} of a core"
                )
