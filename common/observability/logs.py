"""Log lines and progress, all on standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from common.text import escape_line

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


class TextLines(logging.Formatter):
    """One record a line, whatever text it quotes.

    Only a traceback, or a record with `extra={"multiline": True}`, has more lines. Those are
    indented, so that none can pass for a record.
    """

    def __init__(self, role: str) -> None:
        super().__init__(
            f"%(asctime)s.%(msecs)03d %(levelname)-7s {role}: %(message)s", "%Y-%m-%d %H:%M:%S"
        )

    def formatMessage(self, record: logging.LogRecord) -> str:
        text = super().formatMessage(record)
        return text if getattr(record, "multiline", False) else escape_line(text)

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escape_line, super().format(record).split("\n")))


class JsonLines(logging.Formatter):
    """One JSON object a line. A message that starts with "request %s" gets a `request_id`."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": when, "level": record.levelname.lower(), "role": self._role}
        if isinstance(record.args, tuple) and str(record.msg).startswith("request %s"):
            line["request_id"] = str(record.args[0])
        line |= {"message": record.getMessage(), **getattr(record, "facts", {})}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(role: str, level: str, form: str = "text") -> None:
    """`level` applies to kvrelay's own lines. Libraries log warnings and worse."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLines(role) if form == "json" else TextLines(role))
    if form == "json":
        logging.captureWarnings(True)
    logging.basicConfig(
        handlers=[handler],
        level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]),
    )
    # gRPC logs a traceback for a caller's metadata that is not UTF-8, and then reads it as Latin-1.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: not str(record.msg).startswith("Invalid encoding on")
    )
    for package in OUR_PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Logs progress as lines, which unlike a bar stay readable when servers share a terminal."""
    due = 0.0
    for done, item in enumerate(items):
        if time.monotonic() >= due:
            log.info("%s: %d of %d", label, done + 1, len(items))
            due = time.monotonic() + PROGRESS_INTERVAL_S
        yield item
