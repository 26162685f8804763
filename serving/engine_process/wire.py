"""What passes between an engine's process and the server's other processes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from socket import socket
from types import ModuleType
from typing import Any

from common.addresses import Address
from common.errors import RankLost, StartupError
from common.ipc.channel import Channel
from common.ipc.codec import Codec
from common.latency.costs import StepCosts, Work
from common.latency.load import EngineLoad
from common.server.grpc_forwarding import ForwardingTarget
from engine import config, control, messages, output
from engine.distributed import sharding
from engine.kv_cache.groups import CacheGroups
from engine.kv_cache.layout import BlockRuns, KVLayout
from engine.kv_cache.returns import ReturnLink
from engine.messages import Event, Token
from engine.output import EngineOutput
from engine.sampling.params import Logprobs, LogprobsParams, SamplingParams
from kv_transfer.interface import Region, TransferError, TransportUnavailable
from serving.ranks import RanksInfo, ReceiverEndpoint


@dataclass(frozen=True, kw_only=True)
class VisionInfo:
    image_token: int
    chat_template: str | None
    identity: bytes


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """The answer to a process's first call, once the model has loaded."""

    model: config.ModelInfo
    costs: StepCosts
    ranks: RanksInfo
    vision: VisionInfo | None
    transfer_service: ForwardingTarget | None  # of a decode node that takes KV by gRPC


@dataclass(frozen=True, kw_only=True)
class LinksInfo:
    id: int
    transport: str
    head_routes: Sequence[sharding.HeadRoute]
    epochs: Sequence[int]
    lanes: Sequence[str]
    returns: dict[sharding.HeadRoute, ReturnLink]


@dataclass(frozen=True, kw_only=True)
class PushResult:
    size_bytes: int
    in_flight_s: float
    runs: BlockRuns
    draft_offset: int | None
    error: str


def _flatten_output(value: EngineOutput) -> list[Any]:
    """A step has hundreds of tokens, so one without logprobs is three numbers and no object."""
    events = [
        [job_id, it.token_id, it.choice] if type(it) is Token and not it.logprobs else [job_id, it]
        for job_id, it in value.events
    ]
    return [events, *(getattr(value, it.name) for it in dataclasses.fields(value)[1:])]


def _build_output(flat_events: list[list[Any]], *rest: Any) -> EngineOutput:
    events: list[tuple[int, Event]] = [
        (it[0], Token(it[1], it[2]) if len(it) == 3 else it[1]) for it in flat_events
    ]
    return EngineOutput(events, *rest)


def _dataclasses_in(*modules: ModuleType) -> list[type]:
    found = [it for module in modules for it in vars(module).values() if isinstance(it, type)]
    return list(filter(dataclasses.is_dataclass, found))


CODEC = Codec(
    [
        *_dataclasses_in(messages, control, output, config, sharding),
        *(SamplingParams, LogprobsParams, Logprobs, CacheGroups, KVLayout, ReturnLink),
        *(
            EngineLoad,
            StepCosts,
            Work,
            Address,
            Region,
            ReceiverEndpoint,
            RanksInfo,
            ForwardingTarget,
        ),
        *(VisionInfo, EngineInfo, LinksInfo, PushResult),
        *(StartupError, RankLost, TransferError, TransportUnavailable, ValueError),
    ],
    {EngineOutput: (_flatten_output, _build_output)},
)


def open_engine_channel(connection: socket, *, peer: str) -> Channel:
    return Channel(connection, peer=peer, codec=CODEC, failure=TransferError)
