"""What the scheduler, block pool, balancer and placement cost, at their usual sizes and larger."""

import itertools
import random
import time
import timeit
from collections.abc import Callable

import click

from common.addresses import Address
from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from common.latency.targets import Targets
from engine.config import SchedulerConfig
from engine.kv_cache.block_pool import BlockPool
from engine.messages import JobInput, Reserve, Reserved, Run
from engine.sampling.params import SamplingParams
from engine.scheduler.scheduler import Scheduler
from load_balancer.elastic.decision import Demand
from load_balancer.elastic.placer import Placer
from load_balancer.node import Node, Occupancy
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
    nodes = [
        Node(Address("node", n), "", Occupancy(source.randint(10, 20))) for n in range(8 * times)
    ]
    balancer = Balancer(nodes, weighted=True)

    def step() -> None:
        hints = Hints("", list(itertools.islice(keys, 16)))
        if picked := balancer.pick(lambda node: not node.why_unusable, hints):
            balancer.remember(picked[0], hints)

    return step


def placement_step(count: int) -> Step:
    """Both elastic decisions of a request, on a busy server with that many busy nodes."""
    source, costs = random.Random(0), StepCosts(base_s=0.004, token_s=(2e-5, 0, 0))

    def load() -> EngineLoad:
        work = Work.of_prompt(0, 3000).plus(Work.of_streams(source.randint(150, 200), 1000))
        return EngineLoad(costs, work, free_tokens=10**6, free_sequences=50, token_budget=8192)

    nodes = [Node(Address("node", n), "", reported_load=load()) for n in range(count)]
    placer = Placer(nodes, Targets(0.5, 0.01), block_size=16, clock=time.monotonic)
    balancer, here, demand = Balancer(nodes, weighted=True), load(), Demand(tokens=1000)

    def accept(node: Node) -> bool:
        return not node.why_unusable

    def step() -> None:
        placer.place_prompt(demand, here=here, accept=accept, holder=None)
        if picked := balancer.pick(accept, Hints()):
            placer.place_stream(demand, here=here, accept=accept, preferred=picked[0])

    return step


def _microseconds(*steps: Step) -> list[float]:
    rounds = [[timeit.timeit(step, number=1000) for step in steps] for _ in range(15)]
    return [1e3 * min(seconds[7:]) for seconds in zip(*rounds, strict=True)]


@click.command()
def decisions() -> None:
    """A step of the scheduler, the pool, the balancer and placement, small and large."""
    for make in (scheduler_step, pool_step, balancer_step):
        usual_us, large_us = _microseconds(make(1), make(10))
        name = make.__name__.removesuffix("_step")
        click.echo(f"  {name:<10}{usual_us:7.1f} µs, and {large_us:.1f} µs at ten times")
    few_us, many_us = _microseconds(placement_step(10), placement_step(1000))
    click.echo(f"  placement {few_us:7.1f} µs with 10 nodes, and {many_us:.1f} µs with 1,000")
