"""Adjusts logits before sampling: bias, penalties, processors, banned tokens, grammars and min_p.

Except for a user's logits processor, none of it waits for the device.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.device import take_rows, upload
from engine.plan import SampleRequest
from engine.sampling.logits_processors import apply_processors
from engine.sampling.penalties import Penalties
from engine.sampling.table import ParamsTable
from kvrelay.logits import LogitsProcessor

BITS = 1 << np.arange(8, dtype=np.uint8)


def adjust_logits(
    logits: Tensor,
    table: ParamsTable,
    *,
    penalties: Penalties,
    processors: Mapping[str, LogitsProcessor] | None,
) -> None:
    """Works in place. A request whose logits processor fails gets its `error` set.

    Without `processors`, as for a draft model's logits, none is run.
    """
    apply_allowed_tokens(logits, table)
    apply_logit_bias(logits, table)
    penalties.apply(logits, table)
    if processors is not None and table.rows_with("has_processors"):
        apply_processors(logits, table.requests, processors)
    apply_min_tokens(logits, table)
    apply_grammar_masks(logits, table)
    apply_bad_words(logits, table)
    apply_min_p(logits, table)


def apply_allowed_tokens(logits: Tensor, table: ParamsTable) -> None:
    if rows := table.rows_with("has_allowed"):
        ids = tuple(table.requests[row].sampling.allowed_array for row in rows)
        allowed = logits.take(indices := _flat_indices(logits, rows, ids))
        logits.index_fill_(0, upload(rows, logits.device), -math.inf)
        logits.view(-1).scatter_(0, indices, allowed)


def apply_logit_bias(logits: Tensor, table: ParamsTable) -> None:
    if rows := table.rows_with("has_bias"):
        ids, biases = zip(*(table.requests[row].sampling.bias_arrays for row in rows), strict=True)
        indices = _flat_indices(logits, rows, ids)
        logits.view(-1)[indices] += upload(np.concatenate(biases), logits.device)


def apply_min_tokens(logits: Tensor, table: ParamsTable) -> None:
    """Bans the stop tokens. With a grammar, its mask does so instead."""
    requests = table.requests
    rows = [
        row
        for row in table.rows_with("min_tokens")
        if (it := requests[row]).position < it.sampling.min_tokens and not it.matcher
    ]
    if rows:
        ids = tuple(requests[row].sampling.stop_array for row in rows)
        logits.view(-1).index_fill_(0, _flat_indices(logits, rows, ids), -math.inf)


def apply_grammar_masks(logits: Tensor, table: ParamsTable) -> None:
    """The masks go to the device as bits."""
    if rows := [row for row, request in enumerate(table.requests) if request.matcher]:
        masks = np.stack([_mask(table.requests[row], logits.shape[1]) for row in rows])
        bits = upload(masks, logits.device)[:, :, None] & upload(BITS, logits.device)
        _ban(logits, rows, bits.flatten(1)[:, : logits.shape[1]] == 0)


def apply_bad_words(logits: Tensor, table: ParamsTable) -> None:
    """Bans each token that would complete a bad word, unless that leaves a row no token."""
    banned = {row: _bad_tokens(table.requests[row]) for row in table.rows_with("has_bad_words")}
    if rows := [row for row, ids in banned.items() if len(ids)]:
        before = logits[index := upload(rows, logits.device)]
        indices = _flat_indices(
            logits, list(range(len(rows))), tuple(map(banned.__getitem__, rows))
        )
        after = before.view(-1).index_fill(0, indices, -math.inf).view_as(before)
        logits[index] = torch.where(after.amax(1, keepdim=True) > -math.inf, after, before)


def apply_min_p(logits: Tensor, table: ParamsTable) -> None:
    if rows := table.rows_with("has_min_p"):
        values = take_rows(logits, rows)
        gaps = upload(table["min_p_gap"][rows].astype(np.float32), logits.device)
        _ban(logits, rows, values < (values.amax(1) + gaps)[:, None])


def _bad_tokens(request: SampleRequest) -> NDArray[np.int64]:
    banned: list[int] = []
    for length, by_start in request.sampling.banned_after.items():
        if length <= request.position:
            recent = (*request.history[max(0, len(request.history) - length) :], *request.draft)
            banned += by_start.get(recent[len(recent) - length :], ())
    return np.array(banned, np.int64)


def _mask(request: SampleRequest, vocab_size: int) -> NDArray[np.uint8]:
    """Before `min_tokens` it also bans the stop tokens, unless the grammar allows nothing else."""
    assert request.matcher
    mask = np.frombuffer(request.matcher.mask, np.uint8).copy()
    mask.resize(-(-vocab_size // 8), refcheck=False)
    if request.position >= request.sampling.min_tokens:
        return mask
    stops, without_stops = request.sampling.stop_array, mask.copy()
    np.bitwise_and.at(without_stops, stops // 8, ~BITS[stops % 8])
    return without_stops if without_stops.any() else mask


def _ban(logits: Tensor, rows: list[int], banned: Tensor) -> None:
    if len(rows) == len(logits):
        logits.masked_fill_(banned, -math.inf)
    else:
        index = upload(rows, logits.device)
        logits[index] = torch.masked_fill(logits[index], banned, -math.inf)


def _flat_indices(logits: Tensor, rows: list[int], ids: tuple[NDArray[np.int64], ...]) -> Tensor:
    """Each row's token ids, as indices into the flattened logits."""
    starts = np.repeat(rows, [len(it) for it in ids]) * logits.shape[1]
    return upload(np.concatenate(ids) + starts, logits.device)
