"""Adjusts logits before sampling: logit bias, penalties, min_tokens, grammar masks and min_p.

All of it follows from a request's tokens, so there is no state to move in a failover.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.plan import SampleRequest
from engine.sampling.logits_processors import apply_processors
from kvrelay.logits import LogitsProcessor

# By row: token ids, and a value for each of them or one value for all.
Entries = dict[int, tuple[ArrayLike, ArrayLike]]


def adjust_logits(
    logits: Tensor, requests: list[SampleRequest], processors: Mapping[str, LogitsProcessor] | None
) -> None:
    """Works in place. A request whose logits processor fails gets its `error` set.

    Without `processors`, as for a draft model's logits, none is run.
    """
    apply_logit_bias(logits, requests)
    apply_repetition_penalty(logits, requests)
    apply_presence_and_frequency_penalties(logits, requests)
    if processors is not None:
        apply_processors(logits, requests, processors)
    apply_min_tokens(logits, requests)
    for row, request in zip(logits, requests, strict=True):
        if request.matcher:
            apply_grammar_mask(row, request)
        if request.sampling.min_p and (temperature := request.sampling.safe_temperature):
            apply_min_p(row, request.sampling.min_p, temperature)


def apply_logit_bias(logits: Tensor, requests: list[SampleRequest]) -> None:
    entries: Entries = {
        row: request.sampling.bias_arrays
        for row, request in enumerate(requests)
        if request.sampling.logit_bias
    }
    if entries:
        indices, biases = _flatten(logits, entries)
        logits.view(-1)[indices] += biases


def apply_repetition_penalty(logits: Tensor, requests: list[SampleRequest]) -> None:
    """Penalises the tokens of both the prompt and the output."""
    entries: Entries = {
        row: (request.history_array(), request.sampling.repetition_penalty)
        for row, request in enumerate(requests)
        if request.sampling.repetition_penalty != 1
    }
    if entries:
        indices, penalties = _flatten(logits, entries)
        seen = logits.view(-1)[indices]
        logits.view(-1)[indices] = torch.where(seen > 0, seen / penalties, seen * penalties)


def apply_presence_and_frequency_penalties(logits: Tensor, requests: list[SampleRequest]) -> None:
    """Penalises only the tokens of the output."""
    entries: Entries = {}
    for row, request in enumerate(requests):
        presence, frequency = request.sampling.presence_penalty, request.sampling.frequency_penalty
        if request.position and (presence or frequency):
            tokens, counts = np.unique(
                request.history_array()[-request.position :], return_counts=True
            )
            entries[row] = (tokens, presence + frequency * counts)
    if entries:
        indices, penalties = _flatten(logits, entries)
        logits.view(-1)[indices] -= penalties


def apply_min_tokens(logits: Tensor, requests: list[SampleRequest]) -> None:
    """Bans the stop tokens. With a grammar, `apply_grammar_mask` does so instead."""
    entries: Entries = {
        row: (request.sampling.stop_array, -math.inf)
        for row, request in enumerate(requests)
        if request.position < request.sampling.min_tokens and not request.matcher
    }
    if entries:
        indices, values = _flatten(logits, entries)
        logits.view(-1)[indices] = values


def apply_grammar_mask(row: Tensor, request: SampleRequest) -> None:
    """Before `min_tokens` it also bans the stop tokens, unless the grammar allows nothing else."""
    assert request.matcher
    allowed = request.matcher.allowed(len(row))
    if request.position < request.sampling.min_tokens:
        (without_stops := allowed.copy())[request.sampling.stop_array] = False
        allowed = without_stops if without_stops.any() else allowed
    row.masked_fill_(torch.from_numpy(~allowed).to(row.device), -math.inf)


def apply_min_p(row: Tensor, min_p: float, temperature: float) -> None:
    floor = row.max() + temperature * math.log(min_p)
    row.masked_fill_(row < floor, -math.inf)


def _flatten(logits: Tensor, entries: Entries) -> tuple[Tensor, Tensor]:
    """The entries as indices into the flattened logits, and a value for each index."""
    indices, values = [], []
    for row, (tokens, row_values) in entries.items():
        indices.append(np.asarray(tokens, np.int64) + row * logits.shape[1])
        values.append(np.full(len(indices[-1]), row_values, np.float32))
    return (
        torch.from_numpy(np.concatenate(indices)).to(logits.device),
        torch.from_numpy(np.concatenate(values)).to(logits.device),
    )
