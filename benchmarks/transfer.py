"""KV transfer between two processes over UCX on TCP, against ucx_perftest."""

import asyncio
import multiprocessing
import os
import subprocess
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import click
import torch

from benchmarks.servers import free_port
from common.addresses import Address
from engine.distributed.sharding import head_routes
from engine.kv_cache.storage import KVShape, KVStorage
from kv_transfer.interface import Link, Range, Region
from kv_transfer.push import LinkPush
from kv_transfer.ucx.library import Ucx
from kv_transfer.ucx.receiver import UcxReceiver
from kv_transfer.ucx.selector import select_ucx
from kv_transfer.ucx.sender import UcxSender

SHAPE = KVShape(layers=30, kv_heads=3, head_dim=64, block_size=16, dtype=torch.bfloat16)
POOL_BLOCKS = 512
SAMPLE_BYTES = 2 << 30
BATCH_BYTES = 4 << 20
ROUNDS = 5


def _pool() -> KVStorage:
    pool = KVStorage(SHAPE, POOL_BLOCKS, torch.device("cpu"))
    pool.tensor.fill_(1)
    return pool


def _receive(pipe: Connection) -> None:
    receiver = UcxReceiver(select_ucx(), _pool(), address=Address("127.0.0.1", 0))
    pipe.send((receiver.port, receiver.region))
    pipe.recv()
    os._exit(0)


async def _gigabytes_per_s(link: Link, region: Region, batches: list[list[Range]]) -> float:
    push, began_at = LinkPush(link, region), time.perf_counter()
    for ranges in batches:
        push.put(ranges, written=lambda: True)
    await push.finish()
    return push.size_bytes / (time.perf_counter() - began_at) / 1e9


def _perftest(ucx: Ucx, size: int) -> float:
    program = Path(ucx.path).parents[1] / "bin" / "ucx_perftest"
    command = [str(program), "-p", str(free_port())]
    test = ["127.0.0.1", "-t", "ucp_put_bw", "-s", str(size), "-n", str(SAMPLE_BYTES // size)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(0.5)
            output = subprocess.check_output([*command, *test, "-w", "100", "-v", "-f"], text=True)
        finally:
            server.kill()
    return float(output.strip().splitlines()[-1].split(",")[5]) * 2**20 / 1e9


async def _measure(port: int, region: Region) -> None:
    ucx, pool = select_ucx(), _pool()
    link = await UcxSender(ucx, pool).connect(Address("127.0.0.1", port))
    click.echo(f"UCX {ucx.version} on {link.lanes}; GB/s, the median of {ROUNDS} rounds")
    # Like ucx_perftest, this sends one buffer again and again, so both work from CPU cache.
    for size in (64 << 10, 1 << 20):
        batches = [[(0, 0, size)] * (BATCH_BYTES // size)] * (SAMPLE_BYTES // BATCH_BYTES)
        rounds = [
            (await _gigabytes_per_s(link, region, batches), _perftest(ucx, size))
            for _ in range(ROUNDS)
        ]
        ours, theirs = map(median, zip(*rounds, strict=True))
        click.echo(
            f"  {size >> 10:4} KB pieces: {ours:.2f}, perftest {theirs:.2f}: {ours / theirs:.0%}"
        )
    # A prompt's KV as the engine sends it: four chunks of 32 blocks, each a layer at a time.
    (route,) = head_routes(1, 1, SHAPE.kv_heads)
    prompt = [
        pool.layout.ranges(layer, [(first, first, 32)], POOL_BLOCKS, route)
        for first in range(0, 128, 32)
        for layer in range(SHAPE.layers)
    ]
    ours = median([await _gigabytes_per_s(link, region, prompt) for _ in range(10 * ROUNDS)])
    click.echo(f"  a 2,048-token prompt: {ours:.2f}: {ours / theirs:.0%} of perftest at 1 MB")
    link.close("the benchmark is over")


@click.command()
def transfer() -> None:
    """KV transfer over UCX on TCP, against ucx_perftest."""
    os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    os.environ["LD_LIBRARY_PATH"] = str(Path(select_ucx().path).parent)  # for ucx_perftest
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(
        target=_receive, args=[theirs], daemon=True
    ).start()
    port, region = ours.recv()
    asyncio.run(_measure(port, region))
    ours.send("stop")
