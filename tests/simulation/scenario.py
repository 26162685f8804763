"""Runs a script of requests and pauses on a simulated fleet, with seeded delays and step times."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass

import grpc

from common.addresses import Address
from common.settings import PrefillSettings
from engine.config import SchedulerConfig
from kvrelay.v1 import inference_pb2 as pb
from tests.simulation.machine import BLOCK, VOCABULARY
from tests.simulation.world import Reader, World, simulate

PREFILL_BLOCKS = 256


@dataclass
class Outcome:
    ending: str
    messages: list
    started_at: float
    ended_at: float

    @property
    def route(self):
        return self.messages[-1].route

    @property
    def placed_at(self):
        """When its first placement began to prefill."""
        first = next(stage for stage in self.messages[-1].stages if stage.name == "prefill")
        return self.started_at + first.start_ms / 1000


class Scenario(World):
    """`pools` are the nodes' sizes in blocks. It fails if anything is left over at the end."""

    def __init__(self, seed, *, script, pools, servers, settings):
        super().__init__(seed)
        self.nodes = [Address("decode", port) for port in range(len(pools))]
        self._fronts = [Address("prefill", port) for port in range(servers)]
        self.settings = PrefillSettings(**settings)
        self.log = []
        self._script, self._pools, self._slow_share = script, pools, 0
        self._return_fault_share = 0
        self._numbers = itertools.count()

    def scheduler_config(self, address):
        blocks = self._pools[address.port] if address in self.nodes else PREFILL_BLOCKS
        return SchedulerConfig(
            num_blocks=blocks, block_size=BLOCK, max_num_seqs=32, token_budget=64
        )

    def hear(self, record):
        super().hear(record)
        self.log.append(record.getMessage())

    def server(self, number):
        return self.hosts[self._fronts[number]]

    def node(self, number=0):
        return self.hosts[self.nodes[number]]

    async def run(self):
        for address in self.nodes + self._fronts:
            self._start(address)
        for address in self.nodes:
            self.hosts[address].machine.step_s = 0.04
        await self._settle()
        self.log.clear()
        await asyncio.wait_for(self._script(self), timeout=400)
        await self._settle()

    def ask(self, server, *, max_tokens, prompt_tokens=0, prompt=(), **fields):
        """Returns a task, whose result is an `Outcome`."""
        request = pb.GenerateRequest(
            token_ids={"ids": prompt or self.chance.choices(range(VOCABULARY), k=prompt_tokens)},
            sampling={"max_tokens": max_tokens, "seed": 1, "ignore_eos": True},
            request_id=str(next(self._numbers)),
            **fields,
        )
        host, clock, messages = self.server(server), asyncio.get_running_loop().time, []

        async def serve():
            reader, started_at = Reader(messages, stall_s=0), clock()
            with contextlib.suppress(grpc.aio.AbortError):
                await host.server.inference.Generate(request, reader)
            return Outcome(reader.endings[0], messages, started_at, clock())

        return host.spawn(serve())

    @contextlib.asynccontextmanager
    async def short_requests(self, server, clients=12):
        """Keeps `clients` requests of 3 to 8 blocks in flight. Yields a list of their outcomes."""
        outcomes, stopping = [], False

        async def client():
            while not stopping:
                count = self.chance.randint(2, 22)
                outcomes.append(await self.ask(server, prompt_tokens=10, max_tokens=count))
                assert outcomes[-1].ending == "finished"

        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(client())
            await asyncio.sleep(1)
            yield outcomes
            stopping = True
        assert outcomes


def run_scenario(script, *, pools, servers=2, **settings):
    def new_world(seed):
        return Scenario(seed, script=script, pools=pools, servers=servers, settings=settings)

    simulate(0, new_world)


@contextlib.contextmanager
def frozen(host):
    host.frozen = True
    try:
        yield
    finally:
        host.thaw()


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)
