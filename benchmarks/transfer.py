"""KV transfer between two processes over UCX on TCP, against ucx_perftest."""

import asyncio
import gc
import multiprocessing
import os
import subprocess
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median

import click
import torch

from benchmarks.aging import SplitPair
from benchmarks.servers import free_port
from common.addresses import Address
from engine.distributed.sharding import Shard
from engine.kv_cache.layout import BlockRuns, KVLayout
from engine.kv_cache.links import LinkSet, open_links
from engine.kv_cache.push import KVPush
from engine.kv_cache.storage import KVShape, KVStorage
from kv_transfer.interface import Link, Region
from kv_transfer.push import LinkPush
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.packing import OFFER
from kv_transfer.ucx.receiver import UcxReceiver
from kv_transfer.ucx.selector import select_ucx
from kv_transfer.ucx.sender import UcxSender

SHAPE = KVShape(layers=30, kv_heads=3, head_dim=64, block_size=16, dtype=torch.bfloat16)
POOL_BLOCKS = 4096
PROMPT_TOKENS = 2048
AGING_REQUESTS = 5000
PROMPTS = 20  # from each pair of pools, in each round
SAMPLE_BYTES = 2 << 30
BATCH_BYTES = 4 << 20
ROUNDS = 11
UNCACHED_BYTES = 64 << 20  # more than a CPU's cache holds, as a prompt's KV is

Prompt = list[BlockRuns]  # the runs of each of its chunks


@dataclass(frozen=True)
class PrefillRank:
    layout: KVLayout
    link_set: LinkSet


def _pool(shard: Shard) -> KVStorage:
    shape = replace(SHAPE, kv_heads=len(shard.kv_heads(SHAPE.kv_heads)))
    pool = KVStorage(shape, POOL_BLOCKS, torch.device("cpu"))
    pool.tensor.fill_(1)
    return pool


def _receive(pipe: Connection) -> None:
    receiver = UcxReceiver(select_ucx(), _pool(Shard()), address=Address("127.0.0.1", 0))
    pipe.send((receiver.port, receiver.region))
    pipe.recv()
    os._exit(0)


def _prompts(*, requests_before: int, requests_between: int) -> list[Prompt]:
    pair, prompts = SplitPair(pool_blocks=POOL_BLOCKS, block_size=SHAPE.block_size), []
    pair.serve(requests_before)
    for _ in range(PROMPTS):
        prompts.append(pair.push_prompt(PROMPT_TOKENS))
        pair.serve(requests_between)
    return prompts


async def _connect(ucx: Ucx, *, ranks: int, port: int) -> list[PrefillRank]:
    """A prefill server's TP ranks. Each has its own pool and link, but they share this process."""
    connected = []
    for rank in range(ranks):
        pool = _pool(Shard(rank, ranks))
        links = await open_links(
            UcxSender(ucx, pool),
            shard=Shard(rank, ranks),
            kv_heads=SHAPE.kv_heads,
            targets=[Address("127.0.0.1", port)],
        )
        connected.append(PrefillRank(pool.layout, links))
    return connected


async def _prompt_rate(prompts: list[Prompt], *, ranks: list[PrefillRank], region: Region) -> float:
    """GB/s of prompts sent one by one as the engine does: by chunk, and a layer at a time."""
    size_bytes, began_at = 0, time.perf_counter()
    for prompt in prompts:
        pushes = [KVPush(0, it.link_set, regions=[region], pool_blocks=POOL_BLOCKS) for it in ranks]
        for runs in prompt:
            for layer in range(SHAPE.layers):
                for rank, push in zip(ranks, pushes, strict=True):
                    push.put(rank.layout, layer=layer, runs=runs, written=lambda: True)
        for push in pushes:
            await push.finish()
            size_bytes += push.size_bytes
    return size_bytes / (time.perf_counter() - began_at) / 1e9


async def _piece_rate(size: int, *, link: Link, region: Region) -> float:
    """GB/s of one buffer sent again and again, which like ucx_perftest works from CPU cache."""
    push, began_at = LinkPush(link, region), time.perf_counter()
    for _ in range(SAMPLE_BYTES // BATCH_BYTES):
        push.put([(0, 0, size)] * (BATCH_BYTES // size), written=lambda: True)
    await push.finish()
    return push.size_bytes / (time.perf_counter() - began_at) / 1e9


def _perftest(ucx: Ucx, size: int) -> float:
    program = Path(ucx.path).parents[1] / "bin" / "ucx_perftest"
    command = [str(program), "-p", str(free_port())]
    warm_up = str(SAMPLE_BYTES // size // 16)
    test = ["127.0.0.1", "-t", "ucp_put_bw", "-s", str(size), "-n", str(SAMPLE_BYTES // size)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(0.5)
            output = subprocess.check_output(
                [*command, *test, "-w", warm_up, "-v", "-f"], text=True
            )
        finally:
            server.kill()
    return float(output.strip().splitlines()[-1].split(",")[5]) * 2**20 / 1e9


async def _compare_pieces(ucx: Ucx, *, port: int, region: Region) -> None:
    link = await UcxSender(ucx, _pool(Shard())).connect(Address("127.0.0.1", port))
    for size in (64 << 10, 1 << 20):
        rounds = [
            (await _piece_rate(size, link=link, region=region), _perftest(ucx, size))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(median, zip(*rounds, strict=True))
        click.echo(
            f"  {size >> 10:4} KB pieces: {ours:.2f}, perftest {theirs:.2f}: {ours / theirs:.0%}"
        )
    link.close("the benchmark is over")


async def _compare_prompts(ucx: Ucx, *, port: int, region: Region) -> None:
    fresh = _prompts(requests_before=0, requests_between=0)
    aged = _prompts(requests_before=AGING_REQUESTS, requests_between=10)
    for name, prompts in (("fresh", fresh), ("aged", aged)):
        runs = mean(sum(map(len, prompt)) for prompt in prompts)
        click.echo(f"  a {PROMPT_TOKENS:,}-token prompt is {runs:.1f} runs in {name} pools")
    one, two = [await _connect(ucx, ranks=ranks, port=port) for ranks in (1, 2)]
    puts_only = replace(region, key=region.key.removesuffix(OFFER))
    cases = {
        "fresh pools": (fresh, one, region),
        "aged pools": (aged, one, region),
        "2 ranks to 1, fresh pools": (fresh, two, region),
        "2 ranks to 1, aged pools": (aged, two, region),
        "aged pools, unpacked puts": (aged, one, puts_only),
    }
    rates = defaultdict(list)
    gc.freeze()  # as the servers do
    for _ in range(ROUNDS):
        rates["perftest at 1 MB"].append(_perftest(ucx, 1 << 20))
        rates["perftest at 64 MB"].append(_perftest(ucx, UNCACHED_BYTES))
        for name, (prompts, ranks, target) in cases.items():
            rates[name].append(await _prompt_rate(prompts, ranks=ranks, region=target))
    for name, rounds in rates.items():
        line = f"  {name:<27}{median(rounds):.2f} ({min(rounds):.2f} to {max(rounds):.2f})"
        if name in cases:
            base = "perftest at 1 MB" if name == "fresh pools" else "fresh pools"
            line += f": {median(rounds) / median(rates[base]):.0%} of {base}"
        click.echo(line)
    for rank in one + two:
        rank.link_set.close("the benchmark is over")


@click.command()
@click.option("--pieces", is_flag=True, help="Send pieces of 64 KB and 1 MB instead of prompts.")
def transfer(pieces: bool) -> None:
    """KV transfer over UCX on TCP, from fresh and aged pools, against ucx_perftest."""
    os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    ucx = select_ucx()
    os.environ["LD_LIBRARY_PATH"] = str(Path(ucx.path).parent)  # for ucx_perftest
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=_receive, args=[theirs], daemon=True
    ).start()
    port, region = ours.recv()
    click.echo(f"UCX {ucx.version} on TCP; GB/s, the median of {ROUNDS} rounds")
    compare = _compare_pieces if pieces else _compare_prompts
    asyncio.run(compare(ucx, port=port, region=region))
    ours.send("stop")
