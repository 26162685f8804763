"""Loads the functions that --logits-processor names, and applies them to a batch's logits."""

import hashlib
import importlib.util
import logging
import operator
import pkgutil
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from common.errors import StartupError
from engine.plan import SampleRequest
from kvrelay._entry import SERVER_PACKAGES
from kvrelay.logits import LogitsProcessor, LogitsRow

log = logging.getLogger(__name__)


def load_processors(flags: Sequence[str]) -> dict[str, LogitsProcessor]:
    processors = {}
    for flag in flags:
        name, _, target = flag.partition("=")
        if not (name and target) or target.endswith(".py") or name in processors:
            forms = "NAME=module:function or NAME=FILE.py:function"
            raise StartupError(f"--logits-processor {flag!r}: give a new {forms}")
        try:
            processors[name] = _resolve(target)
        except (Exception, SystemExit) as error:  # A script may call sys.exit as it is imported.
            message = f"--logits-processor {name}: cannot load {target} ({_cause(error)})"
            raise StartupError(message) from None
        if not callable(processors[name]):
            raise StartupError(f"--logits-processor {name}: {target} is not a function")
    return processors


def _resolve(target: str) -> Any:
    """The object that `module:function` or `FILE.py:function` names."""
    file, _, function = target.rpartition(":")
    if file.endswith(".py"):
        return operator.attrgetter(function)(_import_file(Path(file).expanduser().resolve()))
    if (package := re.split("[.:]", target)[0]) in SERVER_PACKAGES:
        raise StartupError(
            f"in a server, {package} is kvrelay's own package; "
            "name your file instead, as NAME=FILE.py:function"
        )
    return pkgutil.resolve_name(target)


def _import_file(path: Path) -> ModuleType:
    """Runs a file once, under a module name of its own, so that it may be called `common.py`."""
    if not path.is_file():
        raise StartupError(f"there is no file {path}")
    name = f"logits_processor_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        # The file can import the modules beside it. They come last, so they shadow nothing.
        sys.path.append(str(path.parent))
        loader = SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec
        # Registered before it runs, because dataclasses look their module up there.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _cause(error: BaseException) -> str:
    if isinstance(error, StartupError):
        return str(error)
    cause = f"{type(error).__name__}: {error}"
    if (
        isinstance(error, ImportError)
        and (package := (error.name or "").partition(".")[0]) in SERVER_PACKAGES
    ):
        return f"{cause}; in a server, {package} is kvrelay's own package, so rename yours"
    return cause


def apply_processors(
    logits: Tensor, requests: list[SampleRequest], processors: Mapping[str, LogitsProcessor]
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
            cause = f"the logits processor {name} failed: {_cause(error)}"
            log.warning("%s", cause)
            requests[rows[0]].error = cause

    for (index, name), rows in sorted(batches.items()):
        apply(index, name, rows)


def _row(request: SampleRequest, index: int) -> LogitsRow:
    prompt = list(request.history[: len(request.history) - request.position])
    _, argument = request.sampling.processors[index]
    return LogitsRow(prompt=prompt, output=request.output, argument=argument)
