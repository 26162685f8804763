"""A real decode node, driven by hand as a prefill server that misbehaves."""

import pytest

from common.addresses import Address
from common.protocol import with_protocol
from common.rpc import open_channel
from common.settings import EngineSettings, ServerSettings
from engine.distributed.sharding import head_routes
from engine.startup import load_model
from kv_transfer import transports
from kv_transfer.interface import Region, TransferError
from kv_transfer.push import LinkPush
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1 import errors_pb2
from kvrelay.v1.decode_pb2_grpc import DecodeServiceStub
from tests.e2e.servers import all_ready, assert_pools_empty, fails, rest_of, until
from tests.kv_transfer.pairs import TRANSPORTS


@pytest.fixture(scope="module")
def node(start_shared, tiny):
    node = start_shared("decode", tiny, "--kv-blocks=8", "--lease-timeout=2")
    all_ready(node)
    return node


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(EngineSettings(tiny, kv_blocks=8, device="cpu"))


@pytest.fixture(params=TRANSPORTS)
async def peer(request, node, model):
    """A function that opens a stream and sends ALLOCATE, and the data connection that it names."""
    address, settings = Address.parse(node.address), ServerSettings(transport=request.param)
    senders = transports.open_senders(settings, transports.load_ucx(settings), model.worker.storage)
    async with open_channel(address) as channel:
        stub = DecodeServiceStub(channel)
        ports = {t.name: t.port for t in (await stub.GetStatus(pb.GetStatusRequest())).transports}
        data_address = Address(address.host, ports[request.param] or address.port)
        link = await senders[request.param].connect(data_address)

        async def allocate(**changes):
            fields = {
                "fingerprint": {"parts": with_protocol(model.info.fingerprint)},
                "prompt": [1] * 40,
                "choices": [{}],
                "sampling": {"max_tokens": 9, "top_p": 1},
                "transport": link.transport,
                "epochs": [link.epoch],
            }
            call = stub.Relay()
            await call.write(pb.RelayRequest(allocate=fields | changes))
            while not changes.get("linger") and not hasattr(call, "lease"):
                if (reply := await call.read()).HasField("lease"):
                    call.lease = reply.lease
            return call

        yield allocate, link
        link.close("the test is over")
    assert_pools_empty(node)


async def test_a_lease_that_is_never_loaded_expires_and_its_writer_is_fenced(node, peer):
    allocate, link = peer
    call = await allocate()
    assert node.metric("kv_blocks_used") == 3
    with fails("ABORTED", "LEASE_LOST", "expired"):
        await rest_of(call)
    await until(lambda: not link.open)
    with fails("ABORTED", "LEASE_LOST", "data connection"):
        await allocate()


async def test_heartbeats_keep_a_lease_and_a_release_needs_no_fence(peer):
    allocate, link = peer
    call = await allocate()
    for _ in range(4):
        assert (await call.read()).HasField("heartbeat")
        await call.write(pb.RelayRequest(heartbeat={}))
    await call.write(pb.RelayRequest(release={}))
    await rest_of(call)
    assert link.open


async def test_an_abandoned_stream_ends_every_lease_of_its_epoch(peer):
    first, second = await peer[0](), await peer[0]()
    with fails("RESOURCE_EXHAUSTED", "NODE_FULL"):
        await peer[0]()
    first.cancel()
    with fails("ABORTED", "LEASE_LOST", "fenced"):
        await rest_of(second)


async def test_writes_that_cross_a_refusal_do_not_lose_its_reason(peer):
    call = await peer[0](linger=True, prompt=[1] * 120)
    for _ in range(50):
        await call.write(pb.RelayRequest(heartbeat={}))
    assert (await call.read()).ended.reason == errors_pb2.ERROR_REASON_TOO_LONG
    await call.done_writing()
    assert await rest_of(call) == []


async def test_the_grpc_transport_writes_only_within_a_lease(peer, model):
    allocate, link = peer
    if link.transport != "grpc":
        pytest.skip("a one-sided put is not seen by the node")
    call = await allocate()
    push, pool = LinkPush(link, Region()), model.worker.storage
    leased = call.lease.tables[0].blocks
    push.put(
        pool.layout.ranges(1, [(0, block, 1) for block in leased], 8, *head_routes(1, 1, 2)),
        lambda: True,
    )
    await push.finish()
    push = LinkPush(link, Region())
    push.put([(0, (max(leased) + 1) * pool.shape.block_layer_bytes - 1, 2)], lambda: True)
    with pytest.raises(TransferError):
        await push.finish()
    call.cancel()


async def test_bad_streams_are_refused(peer, model):
    allocate, _ = peer
    with fails("FAILED_PRECONDITION", "FINGERPRINT_MISMATCH", "protocol"):
        await allocate(fingerprint={"parts": model.info.fingerprint | {"protocol": "0"}})
    with fails("INVALID_ARGUMENT", "TOO_LONG", "128"):
        await allocate(prompt=[1] * 120)
    with fails("INVALID_ARGUMENT", "INVALID_FIELD", "generate came out of order"):
        call = await allocate()
        await call.write(pb.RelayRequest(generate={"choices": [{"token_ids": [1]}]}))
        await rest_of(call)
