"""A real sender and receiver in one process."""

import contextlib
import sys

import grpc
import numpy as np
import pytest
import torch

from common.addresses import Address
from common.rpc import SERVER_OPTIONS
from common.settings import ServerSettings
from engine.kv_cache.storage import KVShape, KVStorage
from kv_transfer import transports
from kvrelay.v1.transfer_pb2_grpc import add_TransferServiceServicer_to_server

MB = 1 << 20
needs_ucx = pytest.mark.skipif(sys.platform != "linux", reason="UCX runs on Linux")
TRANSPORTS = [pytest.param("ucx", marks=needs_ucx), "grpc"]
_POOLS = []  # UCX keeps them registered for as long as the process lives.


def pool(megabytes):
    made = KVStorage(KVShape(1, 1, 128, 1024, torch.float32), megabytes, torch.device("cpu"))
    return made, made.tensor.numpy().reshape(-1).view(np.uint8)


def ready():
    return True


async def allow_all(epoch, ranges):
    return True


@contextlib.asynccontextmanager
async def connected(transport, source, target, host="127.0.0.1", require_lane=None):
    _POOLS.extend([source, target])
    settings = ServerSettings(host, transport=transport, require_lane=require_lane)
    ucx, server = transports.load_ucx(settings), grpc.aio.server(options=SERVER_OPTIONS)
    receiver = transports.open_receivers(settings, ucx, target, data_port=0, may_write=allow_all)[
        transport
    ]
    if transport == "grpc":
        add_TransferServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port(str(Address(host, 0)))
    await server.start()
    sender = transports.open_senders(settings, ucx, source)[transport]
    link = await sender.connect(Address(host, receiver.port or port))
    try:
        yield link, receiver
    finally:
        link.close("the test is over")
        await server.stop(None)
