"""The operator's logits processors: loading them, and keeping one request's failure its own."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from common.errors import StartupError
from engine.plan import SampleRequest
from kvrelay.logits import LogitsProcessor, LogitsRow

log = logging.getLogger(__name__)


def load_processors(flags: Sequence[str]) -> dict[str, LogitsProcessor]:
    processors = {}
    for flag in flags:
        name, _, path = flag.partition("=")
        if not (name and path) or name in processors:
            raise StartupError(f"--logits-processor {flag!r}: give a new NAME=module:function")
        try:
            processors[name] = pkgutil.resolve_name(path)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise StartupError(f"--logits-processor {name}: cannot load {path} ({cause})") from None
        if not callable(processors[name]):
            raise StartupError(f"--logits-processor {name}: {path} is not a function")
    return processors


def apply_processors(
    logits: Tensor, requests: list[SampleRequest], processors: Mapping[str, LogitsProcessor]
) -> None:
    """Makes one call for all the rows that name a processor at the same place in their lists."""
    batches = defaultdict(list)
    for row, request in enumerate(requests):
        for place, (name, _) in enumerate(request.sampling.processors):
            batches[place, name].append(row)

    def apply(place: int, name: str, rows: list[int]) -> None:
        try:
            given = logits[rows]  # a copy, so that a failure leaves no trace
            result = processors[name](given, [_row(requests[row], place) for row in rows])
            if result is not None and result.shape != given.shape:
                raise ValueError(f"it returned the shape {tuple(result.shape)}")
            logits[rows] = given if result is None else result.to(given)
        except Exception as error:
            if len(rows) > 1:
                for row in rows:
                    apply(place, name, [row])
                return
            cause = f"the logits processor {name} failed: {type(error).__name__}: {error}"
            log.warning("%s", cause)
            requests[rows[0]].error = cause

    for (place, name), rows in sorted(batches.items()):
        apply(place, name, rows)


def _row(request: SampleRequest, place: int) -> LogitsRow:
    prompt = list(request.history[: len(request.history) - request.position])
    return LogitsRow(prompt, request.output, request.sampling.processors[place][1])
