"""Reads request traces: Mooncake's JSONL, and Azure's CSV."""

import csv
import datetime
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cli.bench.workload import MAX_TOKENS, BenchRequest
from cli.lines import json_object, numbered_lines

BLOCK_TOKENS = 512  # tokens for each of a Mooncake trace's hash ids
AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")


def read_trace(
    path: Path,
    *,
    prompt_scale: float = 1.0,
    output_scale: float = 1.0,
    limit: int | None = None,
) -> list[BenchRequest]:
    """The requests of the first `limit` rows, in order of arrival. Raises `ValueError`."""
    jobs: list[BenchRequest] = []
    parse: Callable[[str], BenchRequest] | None = None
    with path.open("rb") as file:
        for number, line in numbered_lines(file):
            try:
                if not parse and not line.lstrip().startswith(("{", "[")):
                    parse = partial(_azure_row, _azure_header(line))
                    continue
                parse = parse or _mooncake_row
                jobs.append(
                    _scaled(parse(line), prompt_scale=prompt_scale, output_scale=output_scale)
                )
            except (ValueError, csv.Error) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            if len(jobs) == limit:
                break
    if not jobs:
        raise ValueError(f"{path} has no requests")
    jobs.sort(key=lambda job: job.at_s)
    return [replace(job, at_s=job.at_s - jobs[0].at_s) for job in jobs]


def _scaled(job: BenchRequest, prompt_scale: float, output_scale: float) -> BenchRequest:
    def scale(tokens: int, factor: float) -> int:
        if tokens * factor > MAX_TOKENS:
            raise ValueError(f"once scaled, it has more than {MAX_TOKENS:,} tokens")
        return max(1, round(tokens * factor))

    return BenchRequest(
        at_s=job.at_s,
        prompt_tokens=scale(job.prompt_tokens, prompt_scale),
        output_tokens=scale(job.output_tokens, output_scale),
        shared=tuple((piece, scale(tokens, prompt_scale)) for piece, tokens in job.shared),
    )


def _mooncake_row(line: str) -> BenchRequest:
    row = json_object(line)
    at_ms, ids = row.get("timestamp"), row.get("hash_ids") or []
    if type(at_ms) not in (int, float) or at_ms is None or not math.isfinite(at_ms):
        raise ValueError(f"timestamp must be a number of milliseconds, not {at_ms!r}")
    lengths = [_length(name, row.get(name)) for name in ("input_length", "output_length")]
    if not isinstance(ids, list) or any(type(piece) is not int for piece in ids):
        raise ValueError("hash_ids must be a list of whole numbers")
    shared = tuple(zip(ids, itertools.repeat(BLOCK_TOKENS)))
    return BenchRequest(at_ms / 1000, lengths[0], lengths[1], shared)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], skipinitialspace=True))]


def _azure_header(line: str) -> list[str]:
    names = [name.lower() for name in _cells(line)]
    if any(names.count(name.lower()) != 1 for name in AZURE_COLUMNS):
        raise ValueError(
            f"it is not JSON, nor a CSV header that names each of {','.join(AZURE_COLUMNS)} once"
        )
    return names


def _azure_row(names: list[str], line: str) -> BenchRequest:
    if len(cells := _cells(line)) != len(names):
        raise ValueError(f"it has {len(cells)} cells, but the header has {len(names)}")
    when, *counts = (cells[names.index(name.lower())] for name in AZURE_COLUMNS)
    try:
        at = datetime.datetime.fromisoformat(when)
    except ValueError:
        raise ValueError(f"TIMESTAMP must be like 2023-11-16 18:15:46.68, not {when!r}") from None
    prompt_tokens, output_tokens = (
        _length(name, int(text) if text.isdecimal() else text)
        for name, text in zip(AZURE_COLUMNS[1:], counts, strict=True)
    )
    at_s = at.replace(tzinfo=at.tzinfo or datetime.UTC).timestamp()
    return BenchRequest(at_s, prompt_tokens, output_tokens)


def _length(name: str, value: Any) -> int:
    if type(value) not in (int, float) or not 1 <= value <= MAX_TOKENS or value % 1:
        raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")
    return int(value)
