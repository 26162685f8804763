"""The throughput cost of top-p, penalties and logprobs on the `batch` workload."""

import asyncio
import random
import time
from collections.abc import Iterator, Sequence
from statistics import median

import click

from benchmarks import servers
from benchmarks.workloads import CONCURRENCY, OUTPUT_TOKENS, PROMPT_TOKENS, REQUESTS
from common.settings import EngineSettings
from kvrelay import AsyncClient
from kvrelay.fields import SamplingFields

LAYOUTS = {"local": ("prefill", "--local-only"), "split": ("up",)}
PLAIN: SamplingFields = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}
RICH: SamplingFields = {
    **PLAIN,
    "temperature": 1,
    "top_p": 0.9,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logprobs": 5,
}


async def batch_tokens_per_s(
    client: AsyncClient, sampling: SamplingFields, adapters: Sequence[str] = ("",)
) -> float:
    """Output tokens a second on `batch`. The requests use `adapters` round-robin."""

    async def keep_asking(remaining: Iterator[int]) -> None:
        for number in remaining:
            prompt = random.choices(range(1000, 30000), k=PROMPT_TOKENS)
            adapter = adapters[number % len(adapters)]
            await client.complete(token_ids={"ids": prompt}, sampling=sampling, adapter=adapter)

    began_at, remaining = time.monotonic(), iter(range(REQUESTS))
    await asyncio.gather(*(keep_asking(remaining) for _ in range(CONCURRENCY)))
    return REQUESTS * OUTPUT_TOKENS / (time.monotonic() - began_at)


async def _measure(name: str, target: str, rounds: int) -> None:
    async with AsyncClient(target) as client:
        ratios = []
        for _ in range(rounds):
            plain, rich = [await batch_tokens_per_s(client, it) for it in (PLAIN, RICH)]
            click.echo(f"  {name}: {plain:.3g} tokens/s greedy, {rich:.3g} with the features")
            ratios.append(rich / plain)
    click.echo(f"  {name}: they cost {1 - median(ratios):.1%}")


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--rounds", default=3, show_default=True)
def features(model: str, rounds: int) -> None:
    """`batch` with top-p, three penalties and 5 logprobs, against greedy `batch`."""
    for name, flags in LAYOUTS.items():
        with servers.kvrelay(*flags, f"--model={model}") as server:
            asyncio.run(_measure(name, server.target, rounds))
