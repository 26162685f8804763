"""What the scheduler, block pool and balancer cost at their usual sizes and at ten times."""

import itertools
import random
import timeit
from collections.abc import Callable

import click

from common.addresses import Address
from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import BlockPool
from engine.messages import JobInput, Reserve, Reserved, Run
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from load_balancer.node import Load, Node
from load_balancer.policy import Balancer, Hints

Step = Callable[[], object]


def scheduler_step(times: int) -> Step:
    """64 running and 200 waiting, in 10,000 blocks. Each request that ends is replaced."""
    config = SchedulerConfig(
        num_blocks=10_000 * times, block_size=16, max_num_seqs=64, token_budget=512
    )
    scheduler, ids = Scheduler(config), itertools.count()

    def arrive() -> None:
        job_id = next(ids)
        scheduler.handle(Reserve(job_id, JobInput([job_id] * 256)))

    def step() -> None:
        chunks = scheduler.plan()
        scheduler.complete(chunks, [0] * len(chunks))
        for job_id, event in scheduler.take_events():
            if isinstance(event, Reserved):
                scheduler.handle(Run(job_id, SamplingParams(64)))
                arrive()

    for _ in range(200 * times):
        arrive()
    return step


def pool_step(times: int) -> Step:
    """A request of 16 blocks, in a pool of 10,000 that is full of cached ones."""
    pool, keys = BlockPool(10_000 * times), (n.to_bytes(8) for n in itertools.count())

    def step() -> None:
        blocks = pool.take((), 16) or []
        for block in blocks:
            pool.commit(block, next(keys))
        pool.release(blocks)

    for _ in range(pool.capacity // 16):
        step()
    return step


def balancer_step(times: int) -> Step:
    """One pick among 8 nodes that each hold 10 to 20 requests."""
    source, keys = random.Random(0), (n.to_bytes(8) for n in itertools.count())
    nodes = [Node(Address("node", n), "", Load(source.randint(10, 20))) for n in range(8 * times)]
    balancer = Balancer(nodes, weighted=True)

    def step() -> None:
        hints = Hints("", list(itertools.islice(keys, 16)))
        if picked := balancer.pick(lambda node: not node.why_unusable, hints):
            balancer.remember(picked[0], hints)

    return step


@click.command()
def decisions() -> None:
    """A step of the scheduler, the pool and the balancer, at 1 and 10 times their usual size."""
    for make in (scheduler_step, pool_step, balancer_step):
        steps = make(1), make(10)
        rounds = [[timeit.timeit(step, number=1000) for step in steps] for _ in range(15)]
        usual_us, large_us = (1e3 * min(seconds[7:]) for seconds in zip(*rounds, strict=True))
        name = make.__name__.removesuffix("_step")
        click.echo(f"  {name:<10}{usual_us:7.1f} µs, and {large_us:.1f} µs at ten times")
