"""Log lines and progress, all on standard error."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

OUR_PACKAGES = (
    "cli",
    "common",
    "decode_server",
    "engine",
    "kv_transfer",
    "load_balancer",
    "prefill_server",
    "serving",
)
PROGRESS_INTERVAL_S = 2.0

log = logging.getLogger(__name__)


def configure(role: str, level: str) -> None:
    """`level` applies to kvrelay's own lines. Libraries log warnings and worse."""
    logging.basicConfig(
        stream=sys.stderr,
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]),
        format=f"%(asctime)s.%(msecs)03d %(levelname)-7s {role}: %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    for package in OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Reports in whole lines, which stay readable where several servers share a terminal."""
    due = 0.0
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            log.info("%s: %d of %d", label, done + 1, len(items))
            due = time.monotonic() + PROGRESS_INTERVAL_S
        yield item
