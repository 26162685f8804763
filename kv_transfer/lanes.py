"""The names of the ways that KV can take, and `--require-lane`."""

import re
from collections.abc import Iterable

RDMA = re.compile(r"(rc|dc|ud|srd)(_\w+)?")


def has_lane(lanes: Iterable[str], wanted: str) -> bool:
    """Lanes are written as "rc_mlx5/mlx5_0:1". `wanted` is one, its first half, or "rdma"."""
    return any(
        wanted in (lane, kind := lane.partition("/")[0])
        or (wanted == "rdma" and RDMA.fullmatch(kind))
        for lane in lanes
    )
