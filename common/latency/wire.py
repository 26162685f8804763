"""Step costs and engine loads as protobuf messages."""

from common.latency.costs import KNEES, StepCosts, Work
from common.latency.load import EngineLoad
from kvrelay.v1 import decode_pb2, info_pb2

SCALARS = ("base_s", "stream_s", "prompt_pair_s", "context_token_s", "jitter")


def costs_message(costs: StepCosts) -> info_pb2.StepCosts:
    scalars = {name: getattr(costs, name) for name in SCALARS}
    return info_pb2.StepCosts(token_s=costs.token_s, **scalars)


def load_message(load: EngineLoad) -> decode_pb2.EngineLoad:
    return decode_pb2.EngineLoad(
        costs=costs_message(load.costs),
        free_tokens=load.free_tokens,
        free_sequences=load.free_sequences,
        token_budget=load.token_budget,
        **load.work._asdict(),
    )


def parse_load(message: decode_pb2.EngineLoad) -> EngineLoad | None:
    """None for the empty message of an older release."""
    if len(message.costs.token_s) != len(KNEES):
        return None
    scalars = {name: getattr(message.costs, name) for name in SCALARS}
    return EngineLoad(
        costs=StepCosts(token_s=tuple(message.costs.token_s), **scalars),
        work=Work(*(getattr(message, name) for name in Work._fields)),
        free_tokens=message.free_tokens,
        free_sequences=message.free_sequences,
        token_budget=message.token_budget,
    )
