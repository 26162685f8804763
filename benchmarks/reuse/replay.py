"""Replays Mooncake's trace on a pool that is too small for it, without a store and with one."""

import asyncio
import math
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks import servers
from benchmarks.features import LAYOUTS
from cli.bench import load, targets
from cli.bench.flags import FILE
from cli.bench.trace import read_trace
from cli.bench.workload import BenchRequest, Limits, Prompts, at_unit_rate, sped_up
from common.settings import EngineSettings
from engine.kv_cache.block_pool import BlockHashes
from engine.messages import CacheKeyExtras

BLOCK_SIZE, CONCURRENCY = EngineSettings.block_size, 8
TOKEN_IDS = range(10, 250)  # in every vocabulary
LIMITS = Limits(ttft_s=8, itl_s=0.25)


def _reusable_tokens(jobs: Sequence[BenchRequest]) -> int:
    """What a cache that never evicts would serve, one request at a time."""
    prompts, seen, blocks = Prompts(TOKEN_IDS), set[bytes](), 0
    for prompt in map(prompts.of, jobs):
        keys = BlockHashes(CacheKeyExtras(), BLOCK_SIZE).of(prompt)
        blocks += len(seen.intersection(keys[: (len(prompt) - 1) // BLOCK_SIZE]))
        seen.update(keys)
    return blocks * BLOCK_SIZE


def _conversation(job: BenchRequest) -> int:
    """All of the trace's prompts begin with one system prompt, so it takes two pieces to tell."""
    return zlib.crc32(repr(job.shared[:2]).encode())


async def _replay(target: str, jobs: Sequence[BenchRequest], rate: float) -> str:
    concurrency = CONCURRENCY if math.isinf(rate) else None
    async with targets.connect(target, timeout_s=900) as ask:
        replies = await load.send(ask, sped_up(jobs, rate), Prompts(TOKEN_IDS), concurrency)
    found = load.summarise(replies, LIMITS)
    return (
        f"{found['cached_tokens'] / _reusable_tokens(jobs):.1%} of that reused; "
        f"{found['share_in_time']:.0%} in time, goodput {found['goodput_per_s']:.3g} requests/s, "
        f"median TTFT {found['first_token_ms']['p50']:.0f} ms; errors: {found['errors'] or 'none'}"
    )


@click.command()
@click.option("--trace", type=FILE, required=True, help="Mooncake's conversation trace.")
@click.option("--model", default=EngineSettings.model)
@click.option("--layout", type=click.Choice(list(LAYOUTS)), default="local", show_default=True)
@click.option("--scale", default=1 / 16, show_default=True, help="Multiplies the lengths.")
@click.option("--one-in", default=1, help="Replay one in so many conversations, each one whole.")
@click.option("--kv-blocks", default=1024, show_default=True)
@click.option("--rate", "rates", multiple=True, default=[math.inf], help="Default: 8 at a time.")
def replay(
    trace: Path,
    model: str,
    layout: str,
    scale: float,
    one_in: int,
    kv_blocks: int,
    rates: list[float],
) -> None:
    """The share of a trace's reusable tokens that is reused, and goodput."""
    jobs = read_trace(trace, prompt_scale=scale, output_scale=scale)
    jobs = at_unit_rate([job for job in jobs if _conversation(job) % one_in == 0])
    tokens = sum(job.prompt_tokens for job in jobs)
    click.echo(
        f"  {len(jobs)} requests, {tokens} tokens, {_reusable_tokens(jobs) / tokens:.1%} reusable"
    )
    flags = [*LAYOUTS[layout], f"--model={model}", f"--kv-blocks={kv_blocks}"]
    for rate in rates:
        with tempfile.TemporaryDirectory() as folder:
            for name, more in (("no store", []), ("a store", [f"--kv-store=file:{folder}"])):
                with servers.kvrelay(*flags, *more) as server:
                    found = asyncio.run(_replay(server.target, jobs, rate))
                click.echo(f"  rate {rate:g}, {name}: {found}")
