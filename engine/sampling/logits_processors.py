"""Loads the functions that --logits-processor names, and applies them to a batch's logits."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from common.errors import StartupError
from common.user_code import describe_error, load_object
from engine.plan import SampleRequest
from kvrelay.logits import LogitsProcessor, LogitsRow

log = logging.getLogger(__name__)


def load_processors(flags: Sequence[str]) -> dict[str, LogitsProcessor]:
    processors = {}
    for flag in flags:
        name, _, target = flag.partition("=")
        if not (name and target) or target.endswith(".py") or name in processors:
            forms = "NAME=module:function or NAME=FILE.py:function"
            raise StartupError(f"--logits-processor {flag!r}: give a new {forms}")
        processors[name] = load_object(
            target, flag=f"--logits-processor {name}", form="NAME=FILE.py:function"
        )
        if not callable(processors[name]):
            raise StartupError(f"--logits-processor {name}: {target} is not a function")
    return processors


def apply_processors(
    logits: Tensor, requests: Sequence[SampleRequest], processors: Mapping[str, LogitsProcessor]
) -> None:
    """Batches the rows that name the same processor at the same index of their lists.

    If a batched call fails, each row is retried alone, so only the request at fault fails.
    """
    batches = defaultdict(list)
    for row, request in enumerate(requests):
        for index, (name, _) in enumerate(request.sampling.processors):
            batches[index, name].append(row)

    def apply(index: int, name: str, rows: list[int]) -> None:
        try:
            batch = logits[rows]  # a copy, so that a failed call leaves `logits` unchanged
            result = processors[name](batch, [_row(requests[row], index) for row in rows])
            if result is not None and result.shape != batch.shape:
                raise ValueError(f"it returned the shape {tuple(result.shape)}")
            logits[rows] = batch if result is None else result.to(batch)
        except Exception as error:
            if len(rows) > 1:
                for row in rows:
                    apply(index, name, [row])
                return
            cause = f"the logits processor {name} failed: {describe_error(error)}"
            log.warning("%s", cause)
            requests[rows[0]].error = cause

    for (index, name), rows in sorted(batches.items()):
        apply(index, name, rows)


def _row(request: SampleRequest, index: int) -> LogitsRow:
    _, argument = request.sampling.processors[index]
    return LogitsRow(prompt=request.prompt, output=request.output, argument=argument)
