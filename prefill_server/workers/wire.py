"""What passes between the main worker and the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from socket import socket

from common.errors import RequestFailure, StartupError
from common.ipc.channel import Channel
from common.ipc.codec import Codec
from common.server.grpc_forwarding import ForwardingTarget
from engine.config import WeightsInfo
from kvrelay.v1.errors_pb2 import ERROR_REASON_INTERNAL
from prefill_server.input.prompt import SessionHistory
from prefill_server.responses_api.store import StoredResponse
from prefill_server.sessions import Turn
from serving.adapters import LoadedAdapter
from serving.weights.served import WeightsState

REPORT_INTERVAL_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Invitation:
    """Tells a worker to start serving."""

    server_name: str
    grpc_port: int
    http_port: int
    main: ForwardingTarget


@dataclass(frozen=True, kw_only=True)
class SharedStatus:
    """What the main worker tells the others whenever it changes."""

    why_not_ready: str = "the model is loading"
    room: int = 0  # for more requests
    adapters: Sequence[str] = ()
    # For each adapter in use, by its digest: the nodes that have it or are about to get it.
    adapter_nodes: Mapping[str, Sequence[str]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkerReport:
    why_not_ready: str = "an API worker is starting"
    running: int = 0
    waiting: int = 0
    loading: int = 0  # of those running
    deliveries: int = 0  # of tokens to requests, so far
    transferred_bytes: Mapping[str, int] = field(default_factory=dict)


CODEC = Codec(
    [
        Invitation,
        ForwardingTarget,
        SharedStatus,
        WorkerReport,
        Turn,
        SessionHistory,
        StoredResponse,
        LoadedAdapter,
        WeightsInfo,
        WeightsState,
        StartupError,
    ],
    {
        RequestFailure: (
            lambda it: (it.reason, str(it), it.details, it.retry_after_s),
            RequestFailure,
        )
    },
)


def open_worker_channel(connection: socket, *, peer: str) -> Channel:
    failure = partial(RequestFailure, ERROR_REASON_INTERNAL)
    return Channel(connection, peer=peer, codec=CODEC, failure=failure)
