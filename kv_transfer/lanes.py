"""Matches `--require-lane` against lanes: the transport/device pairs that carry KV."""

import re
from collections.abc import Iterable

RDMA = re.compile(r"(rc|dc|ud|srd)(_\w+)?")


def has_lane(lanes: Iterable[str], wanted: str) -> bool:
    """`wanted` is a whole lane ("rc_mlx5/mlx5_0:1"), its transport ("rc_mlx5"), or "rdma"."""
    return any(
        wanted in (lane, kind := lane.partition("/")[0])
        or (wanted == "rdma" and RDMA.fullmatch(kind))
        for lane in lanes
    )
