"""`make soak`: tens of thousands of requests and cancels on one pair of servers."""

import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from statistics import median

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from common.addresses import Address
from common.rpc import open_channel
from kvrelay import error_reason
from kvrelay.v1 import errors_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub
from tests.e2e.servers import all_ready, ask, assert_pools_empty, launcher, rest_of, wait_for
from tests.models import save_model

COUNT = 20_000
IN_FLIGHT = 2_000

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(1800)]


@pytest.fixture
def pair(tiny, tmp_path, request):
    options = {"environment": getattr(request, "param", None)}
    with launcher(tmp_path) as start:
        shared = ("--kv-blocks=4096", "--quantization=int8", "--speculative=ngram")
        shared += ("--kv-host-cache=10MB", f"--kv-store=file:{tmp_path}", "--kv-store-size=50MB")
        decode = start("decode", tiny, *shared, "--engine-process=on", **options)
        flags = (*shared, f"--decode={decode.address}", "--max-wait=1800", "--split=elastic")
        prefill = start("prefill", tiny, *flags, **options)
        all_ready(prefill, decode)
        yield prefill, decode
        assert_pools_empty(prefill, decode)
        assert prefill.get("/health/deep")[0] == 200
        assert "failed" not in prefill.log.read_text()


def request(rng, name, count):
    prompt = [rng.randrange(256) for _ in range(rng.randint(1, 100))]
    sampling = {"max_tokens": count, "ignore_eos": True}
    return pb.GenerateRequest(request_id=name, token_ids={"ids": prompt}, sampling=sampling)


async def test_cancels_and_aborts_leave_the_servers_healthy_and_the_pools_empty(pair):
    prefill, rng, names, endings = pair[0], random.Random(0), itertools.count(), Counter()
    expected, slowest_s, held, calls = await ask(prefill, [1], 20), Counter(), [], []

    def count_held():
        return prefill.metric("requests_running") + prefill.metric("requests_waiting")

    def begin(stub):
        call = stub.Generate(request(rng, name := str(next(names)), 3000))
        calls.append((name, asyncio.create_task(rest_of(call))))

    async def keep_cancelling(stub):
        while endings.total() - endings["finished"] < COUNT:
            name, reader = calls.pop(rng.randrange(len(calls)))
            begin(stub)
            if int(name) % 2:  # An abort may overtake its request.
                while not (
                    (await stub.Abort(pb.AbortRequest(request_id=name))).found or reader.done()
                ):
                    await asyncio.wait([reader], timeout=0.1)
            else:
                reader.cancel()
            try:
                await reader
                endings["finished"] += 1
            except asyncio.CancelledError:
                endings["cancelled"] += 1
            except grpc.RpcError as error:
                endings[errors_pb2.ErrorReason.Name(error_reason(error))] += 1

    async def timed(name, check):
        began_at = time.monotonic()
        result = await check
        slowest_s[name] = max(slowest_s[name], round(time.monotonic() - began_at, 2))
        return result

    address = Address.parse(prefill.address)
    async with open_channel(address) as channel, open_channel(address) as probes:
        stub = InferenceServiceStub(channel)
        for _ in range(IN_FLIGHT + 600):  # The extra 600 cover requests not yet admitted.
            begin(stub)
        await asyncio.to_thread(wait_for, lambda: count_held() >= IN_FLIGHT, timeout_s=300)
        load = asyncio.gather(*(keep_cancelling(stub) for _ in range(32)))
        while not load.done():
            for server, path in itertools.product(pair, ("/live", "/ready")):
                assert (await timed(path, asyncio.to_thread(server.get, path)))[0] == 200
            check = health_pb2_grpc.HealthStub(probes).Check(health_pb2.HealthCheckRequest())
            assert (reply := await timed("gRPC health", check)).status == reply.SERVING
            held.append(await asyncio.to_thread(count_held))
            await asyncio.wait([load], timeout=1)
        await load
        for _, reader in calls:
            reader.cancel()
    print(f"\n{dict(endings)}; {median(held):.0f} held; slowest probes, s: {dict(slowest_s)}")
    assert median(held) >= IN_FLIGHT
    assert set(endings) <= {"cancelled", "ERROR_REASON_ABORTED", "finished"}
    assert (await ask(prefill, [1], 20)).tokens == expected.tokens


# Each update starts threads, for which glibc opens more malloc arenas, up to a limit. Their slack
# would hide a leak, so the run with updates allows only one.
@pytest.mark.parametrize(
    ("pair", "updates"), [(None, 0), ({"MALLOC_ARENA_MAX": "1"}, 5)], indirect=["pair"]
)
async def test_memory_threads_and_descriptors_stay_flat(pair, updates, tiny, tmp_path):
    rng, samples = random.Random(0), []
    models = itertools.cycle([save_model(tmp_path / "weights", seed=1), tiny])

    async def keep_asking(stub, remaining):
        for _ in remaining:
            assert (await rest_of(stub.Generate(request(rng, "", 4))))[-1].finish_reason

    for _ in range(10):
        if updates:
            pair[0].admin("Sleep")
        for _ in range(updates):
            pair[0].admin("UpdateWeights", path=next(models))
        async with contextlib.AsyncExitStack() as stack:
            channel = await stack.enter_async_context(open_channel(Address.parse(pair[0].address)))
            remaining = iter(range(COUNT // 10))
            await asyncio.gather(
                *(keep_asking(InferenceServiceStub(channel), remaining) for _ in range(32))
            )
        assert_pools_empty(*pair)
        processes = [psutil.Process(server.process.pid) for server in pair]
        processes += processes[1].children()
        samples.append(
            [(p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for p in processes]
        )
        print("(MB, threads, descriptors) of prefill, decode and its engine:", samples[-1])
    # The first two thousand requests fill the pools.
    for early, late in zip(samples[1], samples[-1], strict=True):
        assert all(
            after - before <= max_growth
            for before, after, max_growth in zip(early, late, (8, 2, 2), strict=True)
        )
