"""The `batch` workload through the OpenAI routes, compared with gRPC."""

import asyncio
from statistics import median

import click

from benchmarks import servers
from benchmarks.workloads import Workloads
from cli.bench.targets import connect
from cli.bench.workload import Limits, Prompts
from common.settings import EngineSettings


async def _tokens_per_s(target: str) -> float:
    async with connect(target, timeout_s=600) as ask:
        workloads = Workloads(
            ask,
            Prompts(range(1000, 30000)),
            scale=1,
            limits=Limits(ttft_s=1, itl_s=1),
            first_rate=1,
        )
        return (await workloads.batch())["batch tokens/s"]


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--rounds", default=3, show_default=True)
def http_overhead(model: str, rounds: int) -> None:
    """`batch` over HTTP as a share of `batch` over gRPC, on the same split servers."""
    ratios = []
    with servers.kvrelay("up", f"--model={model}") as server:
        for number in range(rounds):
            order = [server.target, server.url][:: -1 if number % 2 else 1]
            speeds = {target: asyncio.run(_tokens_per_s(target)) for target in order}
            grpc, http = speeds[server.target], speeds[server.url]
            click.echo(f"  {grpc:.3g} tokens/s over gRPC, {http:.3g} over HTTP")
            ratios.append(http / grpc)
    click.echo(f"  HTTP keeps {median(ratios):.1%}")
