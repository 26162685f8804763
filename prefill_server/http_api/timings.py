"""What `return_timings` adds to a response."""

from typing import Any

from kvrelay.v1 import inference_pb2 as pb


def timings_of(last: pb.GenerateResponse) -> dict[str, Any]:
    """From the last message of one prompt's stream."""
    route, stages_ms = last.route, dict[str, float]()
    for stage in last.stages:
        stages_ms[stage.name] = stages_ms.get(stage.name, 0) + stage.duration_ms
    placement, reason = pb.RoutePlacement.Name(route.placement), pb.RouteReason.Name(route.reason)
    return {
        "ttft_ms": last.ttft_ms if last.HasField("ttft_ms") else None,
        "total_ms": sum(stages_ms.values()),
        "stages_ms": stages_ms,
        "cached_tokens": last.usage.cached_tokens,
        "route": {
            "placement": placement.removeprefix("ROUTE_PLACEMENT_").lower(),
            "reason": reason.removeprefix("ROUTE_REASON_").lower(),
            "decode_node": route.decode_node,
            "transport": route.transport,
            "transferred_bytes": route.transferred_bytes,
            "failovers": route.failovers,
            "preemptions": route.evictions,
            "moves": route.moves,
        },
    }
