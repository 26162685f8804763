"""A long prompt's TTFT when its KV is loaded, and the cost of a store that is never read."""

import asyncio
import contextlib
import os
import random
import tempfile
from pathlib import Path
from statistics import median

import click

from benchmarks import servers
from benchmarks.features import PLAIN, batch_tokens_per_s
from cli.bench import targets
from common.settings import EngineSettings
from kvrelay import AsyncClient

PROMPT_TOKENS = 2048


async def _ttft_s(target: str, prompts: list[list[int]]) -> float:
    async with targets.connect(target, timeout_s=900) as ask:
        await ask(random.choices(range(1000, 30000), k=32), 2)
        replies = [await ask(prompt, 2) for prompt in prompts]
    if error := next(filter(None, (reply.error for reply in replies)), ""):
        raise click.ClickException(error)
    return median(reply.ttft_s for reply in replies)


def _drop_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _compare_ttft(flags: list[str], stores: list[str], folder: Path, rounds: int) -> None:
    prompts = [random.choices(range(1000, 30000), k=PROMPT_TOKENS) for _ in range(rounds)]

    def through_a_new_prefill_server(node: servers.Server, *more: str) -> float:
        with servers.kvrelay("prefill", *flags, f"--decode={node.target}", *more) as server:
            return asyncio.run(_ttft_s(server.target, prompts))

    def report(name: str, ttft_s: float) -> None:
        click.echo(f"  from {name}: {1e3 * ttft_s:.0f} ms, {computed_s / ttft_s:.1f} times lower")

    with servers.kvrelay("decode", *flags) as node:
        computed_s = through_a_new_prefill_server(node, *(f"--kv-store={it}" for it in stores))
        click.echo(f"  TTFT of {PROMPT_TOKENS} tokens, computed: {1e3 * computed_s:.0f} ms")
        report("a decode node", through_a_new_prefill_server(node))
        report("a decode node, by gRPC", through_a_new_prefill_server(node, "--transport=grpc"))
    for store, is_cold in [(stores[0], True), *((it, False) for it in stores)]:
        if is_cold:
            _drop_page_cache(folder)
        with servers.kvrelay("decode", *flags) as node:
            name = store.partition(":")[0] + ", not in the page cache" * is_cold
            report(name, through_a_new_prefill_server(node, f"--kv-store={store}"))


async def _compare_batch(plain: str, tiered: dict[str, str], rounds: int) -> None:
    async def speed(target: str) -> float:
        async with AsyncClient(target) as client:
            return await batch_tokens_per_s(client, PLAIN)

    for target in (plain, *tiered.values()):
        await speed(target)  # A pool's pages are mapped as they are first written.
    for name, target in tiered.items():
        ratios = []
        for number in range(rounds):  # in turns, so that a drift favours neither
            speeds = {it: await speed(it) for it in (target, plain)[:: -1 if number % 2 else 1]}
            ratios.append(speeds[target] / speeds[plain])
        spread = f"{min(ratios):.1%} to {max(ratios):.1%}"
        click.echo(f"  batch with {name}: {median(ratios):.1%} of its speed without ({spread})")


@click.command()
@click.option("--model", default=EngineSettings.model)
@click.option("--quantization", type=click.Choice(["int8", "int4", "fp8"]))
@click.option("--redis", metavar="URL", help="Also measure this store, which it fills.")
@click.option("--rounds", default=5, show_default=True)
def reuse(model: str, quantization: str | None, redis: str | None, rounds: int) -> None:
    """TTFT with KV from a node or a store, and `batch` with a tier that it never reads."""
    flags = [f"--model={model}", "--kv-blocks=1024"]
    flags += [f"--quantization={quantization}"] if quantization else []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        stores = [f"file:{folder}", *filter(None, [redis])]
        _compare_ttft(flags, stores, Path(folder), rounds)

        def local(*more: str) -> str:
            server = servers.kvrelay("prefill", "--local-only", *flags, *more)
            return running.enter_context(server).target

        tiered = {it.partition(":")[0]: local(f"--kv-store={it}") for it in stores}
        tiered["host"] = local("--kv-host-cache=500MB")
        asyncio.run(_compare_batch(local(), tiered, rounds))
