"""Real prefill and decode servers, simulated clients, and a seeded schedule of faults."""

import asyncio
import contextlib
import contextvars
import logging
import random
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import grpc

from common.addresses import Address
from common.observability.telemetry import Telemetry
from common.security import access
from common.settings import DecodeSettings, PrefillSettings, ServerSettings
from decode_server.leases import LeaseTable
from decode_server.server import DecodeServer
from decode_server.wait_queue import WaitQueue
from engine.client import EngineClient
from engine.config import ModelInfo, SchedulerConfig, SpeculationConfig, WeightsInfo
from engine.watchdog import StepWatchdog
from kvrelay import error_reason
from kvrelay.v1 import errors_pb2
from kvrelay.v1 import inference_pb2 as pb
from load_balancer.discovery import Static
from prefill_server.server import Frontend, Peers, PrefillServer
from serving.adapters import AdapterRegistry
from serving.core import ServerCore
from serving.tensor_parallel.leader import TPLeader
from serving.tiers.tiers import TierEvents, Tiers
from serving.weights.served import ServedWeights
from tests.simulation import transport
from tests.simulation.clock import FakeClockLoop, Process
from tests.simulation.machine import BLOCK, VOCABULARY, Machine, draw, true_kv
from tests.simulation.network import Channel, rpc_error

EOS = 0
MAX_TOKENS = 48
TOKENIZER = SimpleNamespace(
    chat_template="",
    is_context_free=False,
    special={},
    decode=lambda tokens, **_: "".join(f"{token} " for token in tokens),
)
FRONTEND = Frontend(tokenizer=TOKENIZER, vision=None, grammar_sandbox=None)
TELEMETRY = Telemetry(ServerSettings(), "prefill")
# All that may end a request while its prefill server and one decode node come to no harm.
OWN_ENDINGS = {"finished", "cancelled", "ABORTED", "TIMED_OUT", "QUEUE_FULL", "READER_TOO_SLOW"}
SPECULATION = SpeculationConfig(max_tokens=5, max_rows=8, is_adaptive=False)


def simulate(seed, new_world=None):
    """Raises if a promise is broken, and returns what happened."""
    world, loop = (new_world or World)(seed), FakeClockLoop()
    loop.set_exception_handler(lambda _, what: world.bugs.append(what.get("exception") or what))
    with (
        mock.patch.object(access, "open_channel", lambda address, *_: Channel(world, address)),
        mock.patch.object(logging.Logger, "handle", lambda _, record: world.hear(record)),
    ):
        try:
            loop.run_until_complete(world.run())
        except (AssertionError, ExceptionGroup) as error:
            world.bugs.append(error)
        bugs = list(world.bugs)
        loop.run_until_complete(world.end())
        loop.close()
    if bugs:
        cause = bugs[0] if isinstance(bugs[0], Exception) else None
        raise AssertionError(f"seed {seed}: {bugs[0]!r}") from cause
    return world.events


def calm_output(prompt, sampling, choice):
    calm = []
    while EOS not in calm and len(calm) < sampling.max_tokens:
        calm.append(draw(true_kv(prompt + calm), sampling.seed, choice, len(calm)))
        if any(stop in TOKENIZER.decode(calm) for stop in sampling.stop):
            break
    return calm


class Host(Process):
    def __init__(self, world, address):
        super().__init__()
        self.address, self.stop = address, asyncio.Event()
        self.run(self._start, world)

    def _start(self, world):
        chance, config = world.chance, world.scheduler_config(self.address)

        watchdog = StepWatchdog()

        def start_machine(emit):
            self.machine = Machine(world, config, emit=emit, watchdog=watchdog)
            return self.machine.submit

        def halt(cause):
            self.machine.hung = True

        self.engine = EngineClient(
            config, start_machine, watchdog=watchdog, step_timeout_s=15, report_crash=halt
        )
        model = ModelInfo(
            name="simulated",
            folder=None,
            vocab_size=VOCABULARY,
            hidden_size=1,
            kv_heads=1,
            context_length=config.num_blocks * BLOCK,
            generation_config={},
            eos_token_ids=frozenset([EOS]),
            fingerprint={},
            first_weights=WeightsInfo(folder=None, digest="", version=""),
            logits_processors=(),
            scheduler=config,
            kv_layout=self.machine.pool.layout,
        )
        if self.address in world.nodes:
            self.receiver = transport.Receiver(world, can_fence=chance.random() < 0.7)
            transports = {"receivers": {"ucx": self.receiver}}
        else:
            transports = {"senders": {"ucx": transport.Sender(world, self)}}
        ranks = TPLeader(self.machine.pool, self.machine.pushes, kv_heads=1, **transports)
        tiers = Tiers(
            engine=self.engine,
            ranks=ranks,
            weights=(weights := ServedWeights(model)),
            block_bytes=1,
            events=TierEvents(),
            telemetry=TELEMETRY,
        )
        core = ServerCore(
            model=model,
            weights=weights,
            engine=self.engine,
            ranks=ranks,
            tiers=tiers,
            adapters=AdapterRegistry(self.engine, model_name=model.name, max_loras=0),
            telemetry=TELEMETRY,
        )
        if self.address in world.nodes:
            settings = DecodeSettings(lease_timeout=4)
            leases = LeaseTable(self.engine.release, settings.lease_timeout)
            self.server = DecodeServer(
                settings,
                core,
                leases=leases,
                wait_queue=WaitQueue(asyncio.get_running_loop().time),
            )
        else:
            peers = Peers(
                source=Static(world.nodes),
                dialer=access.Dialer(ServerSettings()),
            )
            self.server = PrefillServer(world.settings, core, frontend=FRONTEND, peers=peers)
        self.engine.died.add_done_callback(lambda _: self.stop.set())
        self._life = asyncio.create_task(self._exit_when_stopped(chance.choice([0.1, 30])))

    async def _exit_when_stopped(self, grace_s):
        await self.stop.wait()
        await self.server.drain(grace_s if self.engine.live else 0)
        await asyncio.sleep(0.05)
        self.kill()

    def leftovers(self):
        left = [self.machine._scheduler.pool.used, self.engine.stats.blocks_used]
        left += [self.engine.open_jobs, len(self.machine.pushes), any(self.engine.load.work)]
        if isinstance(self.server, DecodeServer):
            return [*left, len(self.server._node.leases.leases), len(self.server._node.wait_queue)]
        nodes = self.server.fleet.nodes
        left += [it.own_requests or it.overdue or it.why_suspect or it.why_unusable for it in nodes]
        left += [any(it.unreported) for it in nodes]
        return [*left, *self.server.request_table.counts(), len(self.server._context.wait_queue)]


class Reader:
    """A client's end of one call."""

    def __init__(self, messages, stall_s):
        self.endings, self._messages, self._stall_s = [], messages, stall_s

    def invocation_metadata(self):
        return ()

    def time_remaining(self):
        return None

    async def write(self, message):
        assert not self.endings, "a message came after the end"
        self._messages.append(message)
        if message.HasField("route"):
            self.endings.append("finished")
        elif len(self._messages) == 2:
            await asyncio.sleep(self._stall_s)

    async def abort(self, *status):
        name = errors_pb2.ErrorReason.Name(error_reason(rpc_error(*status)))
        self.endings.append(name.removeprefix("ERROR_REASON_"))
        raise grpc.aio.AbortError


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.bugs, self.events, self.hosts, self._everyone = [], Counter(), {}, []
        self.nodes = [Address("decode", port) for port in range(chance.randint(1, 3))]
        self._fronts = [Address("prefill", port) for port in range(chance.randint(1, 2))]
        self._sheltered = [*self._fronts, self.nodes[0]] if chance.random() < 0.4 else []
        self._slow_share = chance.choice([0, 0.02, 0.1])
        self._return_fault_share, self._late_faults = chance.choice([0, 0.3]), []
        self._stem = [chance.randrange(VOCABULARY) for _ in range(24)]
        self.settings = PrefillSettings(
            fallback=chance.random() < 0.3,
            balancer=chance.choice(["weighted", "round-robin"]),
            split=chance.choice(["always", "always", "auto", "elastic", "elastic"]),
            target_ttft=chance.choice([0.01, 0.1, 1]),
            target_itl=chance.choice([None, 0.01, 0.05, 0.2]),
            split_min_tokens=12,
            max_requests=chance.choice([4, 100]),
            transfer_checksum=chance.random() < 0.3,
            slow_reader_timeout=8,
        )

    def scheduler_config(self, address):
        return SchedulerConfig(
            num_blocks=self.chance.choice([12, 16, 40]),
            block_size=BLOCK,
            max_num_seqs=self.chance.randint(3, 8),
            token_budget=self.chance.randint(8, 24),
            speculation=self.chance.choice([None, None, SPECULATION]),
        )

    def delay(self):
        slow = self.chance.random() < self._slow_share
        return self.chance.uniform(0, 0.25 if slow else 0.005)

    def damages(self):
        return self.settings.transfer_checksum and self.chance.random() < 0.02

    def fault_during_return(self, receiver):
        """A return is over in milliseconds, so a fault at a random time would seldom meet one."""
        host = next(it for it in self._everyone if getattr(it, "receiver", None) is receiver)
        if host.address not in self._sheltered and self.chance.random() < self._return_fault_share:
            fault = self._fault(host, within_s=0.02)
            self._late_faults.append(asyncio.create_task(fault, context=contextvars.Context()))

    def hear(self, record):
        if record.exc_info:
            self.bugs.append(record.exc_info[1])

    async def run(self):
        for address in self.nodes + self._fronts:
            self._start(address)
        await self._settle()
        work = [self._client(str(number)) for number in range(self.chance.randint(4, 12))]
        work += [self._fault() for _ in range(self.chance.randint(0, 4))]
        done, hung = await asyncio.wait(map(asyncio.create_task, work), timeout=400)
        assert not hung, f"a request or a server never ended: {hung}"
        for task in done:
            task.result()
        await asyncio.gather(*self._late_faults)
        await self._settle()

    async def end(self):
        for host in self._everyone:
            host.dead = host.cut_off = False
            host.thaw()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def _start(self, address):
        self.hosts[address] = Host(self, address)
        self._everyone.append(self.hosts[address])

    async def _settle(self):
        for _ in range(200):
            await asyncio.sleep(0.25)
            left = {str(address): host.leftovers() for address, host in self.hosts.items()}
            if not any(map(any, left.values())):
                return
        raise AssertionError(f"something leaked: {left}")

    async def _fault(self, host=None, within_s=2):
        chance = self.chance
        await asyncio.sleep(chance.uniform(0, within_s))
        exposed = [host for host in self.hosts.values() if host.address not in self._sheltered]
        if not exposed:
            return
        host, lasting_s = host or chance.choice(exposed), chance.choice([0.5, 3, 7])
        kind = chance.choice(["kill", "drain", "crash", "hang", "freeze", "cut", "link"])
        self.events[kind] += 1
        if kind in ("freeze", "cut"):
            setattr(host, "frozen" if kind == "freeze" else "cut_off", True)
            await asyncio.sleep(lasting_s)
            host.cut_off = False
            return host.thaw()
        if kind == "link":
            for link in host.receiver.links.values() if host.address in self.nodes else ():
                link.close()
            return
        if kind == "hang":
            host.machine.hung = True
            host.run(host.machine._iterate_soon)
        else:
            crash = lambda: host.engine.fail("a planted fault")  # noqa: E731
            host.run({"kill": host.kill, "drain": host.stop.set, "crash": crash}[kind])
        while not host.dead:  # noqa: ASYNC110
            await asyncio.sleep(0.25)
        await asyncio.sleep(lasting_s / 4)
        if self.hosts[host.address] is host:
            self._start(host.address)

    async def _client(self, name, history=()):
        chance, messages = self.chance, []
        await asyncio.sleep(chance.uniform(0, chance.choice([0.1, 2])))
        history = (history or self._stem[: chance.randint(0, 23)])[:23]
        prompt = [*history, chance.randrange(VOCABULARY)]
        n = chance.choice([1, 1, 2, 3])
        most = chance.randint(1, (MAX_TOKENS - 24) // n - BLOCK * (n > 1))
        stop = [f"{chance.randrange(VOCABULARY)} "] * (chance.random() < 0.3)
        request = pb.GenerateRequest(
            request_id=name,
            token_ids={"ids": prompt},
            sampling={
                "max_tokens": most,
                "seed": int(name),
                "n": n,
                "stop": stop,
                "keep_stop": True,
            },
            local_only=chance.random() < 0.1,
            timeout_ms=chance.randint(1, 1000) if chance.random() < 0.1 else 0,
        )
        for _ in range(4):
            ending = await self._attempt(request, messages)
            self.events[ending] += 1
            assert not self._sheltered or ending in OWN_ENDINGS, f"a request was lost: {ending}"
            by_choice = [[it for it in messages if it.index == index] for index in range(n)]
            outputs = [[token for it in own for token in it.token_ids] for own in by_choice]
            if ending in ("finished", "cancelled", "ABORTED", "TIMED_OUT"):
                break
            del request.resume[:]
            for index, tokens in enumerate(outputs):
                request.resume.add(index=index, token_ids=tokens)
            await asyncio.sleep(0.5)
        for index, tokens in enumerate(outputs):
            calm = calm_output(prompt, request.sampling, index)
            assert tokens == (calm if ending == "finished" else calm[: len(tokens)]), "wrong tokens"
            text = "".join(message.text for message in by_choice[index])
            assert text == TOKENIZER.decode(tokens), "wrong text"
        if ending == "finished" and self.settings.is_elastic:
            self.events[pb.RouteReason.Name(messages[-1].route.reason)] += 1
        self.events["fetches"] += sum(
            it.name == "fetch" for last in messages[-1:] for it in last.stages
        )
        for count in ("failovers", "evictions", "moves") if messages else ():
            self.events[count] += getattr(messages[-1].route, count)
        if len(prompt) < 20 and outputs[0] and chance.random() < 0.6:
            await self._client(f"{name}00" if int(name) else "99", history=prompt + outputs[0])

    async def _attempt(self, request, messages):
        chance, host = self.chance, self.hosts[self.chance.choice(self._fronts)]
        if host.dead:
            return "reset"
        reader = Reader(messages, stall_s=chance.choice([6, 11]) if chance.random() < 0.02 else 0)
        ended = asyncio.Event()

        async def serve():
            with contextlib.suppress(grpc.aio.AbortError):
                await host.server.inference.Generate(request, reader)

        call, cancelled = host.spawn(serve()), False
        call.add_done_callback(lambda _: ended.set())
        host.on_death[ended.set] = None
        if chance.random() < 0.25:
            await asyncio.sleep(chance.uniform(0, chance.choice([0.05, 0.5])))
            if cancelled := chance.random() < 0.5:
                call.cancel()
            else:
                abort = host.spawn(
                    host.server.inference.Abort(
                        pb.AbortRequest(request_id=request.request_id), None
                    )
                )
                await asyncio.wait([abort], timeout=0.1)
        await ended.wait()
        assert len(reader.endings) <= 1, f"a request ended twice: {reader.endings}"
        assert reader.endings or cancelled or host.dead, "a request ended without a status"
        return reader.endings[0] if reader.endings else "cancelled" if cancelled else "reset"
