"""Matches `--require-lane` against lanes: the transport/device pairs that carry KV."""

import re
from collections.abc import Iterable

# The transports that can write to remote memory. `ud` cannot, so UCX emulates puts over it.
RDMA = re.compile(r"(rc|dc|srd)(_\w+)?")


def is_rdma(lane: str | None) -> bool:
    """`lane` is a lane, or any value of `--require-lane`."""
    return lane == "rdma" or bool(lane and RDMA.fullmatch(lane.partition("/")[0]))


def has_lane(lanes: Iterable[str], wanted: str) -> bool:
    """`wanted` is a whole lane ("rc_mlx5/mlx5_0:1"), its transport ("rc_mlx5"), or "rdma"."""
    return any(
        wanted in (lane, lane.partition("/")[0]) or (wanted == "rdma" and is_rdma(lane))
        for lane in lanes
    )
