"""Checks decode nodes as a prefill server would use them."""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import grpc

from cli.doctor.finding import Finding
from common.addresses import Address
from common.errors import StartupError
from common.protocol import mismatch, with_protocol
from common.security.access import Dialer
from common.settings import EngineSettings, ServerSettings
from engine.kv_cache.links import LinkSet
from engine.kv_cache.push import KVPush
from engine.kv_cache.storage import KVStorage
from engine.plan import block_runs
from engine.startup import load_model
from kv_transfer import transports
from kv_transfer.interface import Region, TransferError
from kvrelay.v1 import decode_pb2 as pb
from kvrelay.v1.decode_pb2_grpc import DecodeServiceStub
from load_balancer.discovery import DiscoveryError, Source
from load_balancer.node import Node
from prefill_server.routing.connections import Connection, Connections
from serving.tensor_parallel.leader import TPLeader

BLOCKS = 128
TIMEOUT_S = 8.0
SLOW_BYTES_A_SECOND = 100e6


async def examine(
    source: Source,
    engine: EngineSettings,
    server: ServerSettings,
    report: Callable[[Finding], None],
) -> None:
    try:
        if not (addresses := await anext(source.watch())):
            raise DiscoveryError("no decode node is listed")
        model = load_model(replace(engine, kv_blocks=BLOCKS, enforce_eager=True))
        dialer, pool = Dialer(server), model.worker.storage
        ucx = transports.load_ucx(server, on_gpu=pool.on_gpu)
        senders = transports.open_senders(server, ucx, pool, dialer)
    except (DiscoveryError, StartupError) as error:
        return report(
            Finding("FAIL", "decode nodes", str(error), "correct that, and run this again")
        )
    fingerprint = with_protocol(model.info.fingerprint)
    ranks = TPLeader(pool, model.worker.pushes, kv_heads=model.info.kv_heads, senders=senders)
    connections = Connections(ranks, fingerprint=fingerprint, required_lane=server.require_lane)
    for address in addresses:
        channel, stub = dialer.open(address, DecodeServiceStub)
        async with channel:
            report(await _examine_node(address, stub, connections, fingerprint, pool))


async def _examine_node(
    address: Address,
    stub: Any,
    connections: Connections,
    fingerprint: dict[str, str],
    pool: KVStorage,
) -> Finding:
    name, node = str(address), Node(address)
    try:
        status = await stub.GetStatus(pb.GetStatusRequest(), timeout=TIMEOUT_S)
    except grpc.aio.AioRpcError as error:
        remedy = "check that it runs, its --host and --port, the firewall, and TLS on both sides"
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            remedy = "give both sides the same KVRELAY_NODE_SECRET or --node-secret-file"
        return Finding("FAIL", name, f"{error.code().name}: {error.details()}", remedy)
    if difference := mismatch(fingerprint, status.fingerprint.parts):
        remedy = "give both sides the same --model, --revision, --dtype and --block-size"
        return Finding("FAIL", name, difference, remedy)
    remedy = (
        "open its --data-port and UCX's other ports both ways, set --advertise-host there, "
        "or use --transport grpc"
    )
    try:
        if why := await connections.prepare(node, stub, status):
            return Finding("FAIL", name, why, remedy)
        async with asyncio.timeout(TIMEOUT_S):
            size, seconds = await _transfer(connections.of(node), status, fingerprint, pool)
    except grpc.aio.AioRpcError as error:
        return Finding("FAIL", name, f"it gave no lease: {error.details()}", "try when it has room")
    except (TransferError, TimeoutError) as error:
        return Finding("FAIL", name, f"the transfer failed: {str(error) or 'it timed out'}", remedy)
    finally:
        connections.forget(node)
    text = f"fingerprints match; {size / 1e6:.1f} MB in {1e3 * seconds:.1f} ms "
    text += f"({size / seconds / 1e9:.2f} GB/s) by {node.lanes}"
    if size / seconds < SLOW_BYTES_A_SECOND and seconds > 0.1:
        return Finding("warn", name, text, "use a faster network, and name it in UCX_NET_DEVICES")
    return Finding("ok", name, text)


async def _transfer(
    connection: Connection,
    status: pb.GetStatusResponse,
    fingerprint: dict[str, str],
    pool: KVStorage,
) -> tuple[int, float]:
    """Fills a real lease and releases it unloaded, so that nothing enters the node's cache."""
    blocks = min(BLOCKS, status.free_blocks // 2 // len(pool.shape.groups))
    tokens = min(blocks * pool.shape.block_size, status.max_request_tokens - 2)
    allocate = pb.Allocate(
        request_id="doctor",
        fingerprint=pb.Fingerprint(parts=fingerprint),
        prompt=[0] * max(1, tokens),
        choices=[pb.ChoiceTokens()],
        sampling=pb.ResolvedSampling(max_tokens=2, top_p=1),
        cache_salt=secrets.token_hex(8),
        transport=connection.link_set.transport,
        epochs=connection.link_set.epochs,
        probe=True,
    )
    call = connection.stub.Relay()
    await call.write(pb.RelayRequest(allocate=allocate))
    while (reply := await call.read()) is grpc.aio.EOF or not reply.HasField("lease"):
        if reply is grpc.aio.EOF:
            raise TransferError("the node ended the stream")
    targets = [block for table in reply.lease.tables for block in table.blocks]
    regions = [Region(region.address, region.key) for region in reply.lease.regions]
    runs = block_runs(array("i", range(len(targets))), targets)
    push = KVPush(
        0, cast(LinkSet, connection.link_set), regions=regions, pool_blocks=reply.lease.pool_blocks
    )
    began_at = time.perf_counter()
    for layer in range(pool.shape.layers):
        push.put(pool.layout, layer=layer, runs=runs, written=lambda: True)
    await push.finish()
    seconds = time.perf_counter() - began_at
    await call.write(pb.RelayRequest(release=pb.Release()))
    while await call.read() is not grpc.aio.EOF:
        pass
    return push.size_bytes, seconds
