"""Changes logits before they are sampled. It keeps no state that the tokens would not rebuild."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import SampleRequest
from engine.sampling.logits_processors import apply_processors
from engine.sampling.params import SamplingError
from kvrelay.logits import LogitsProcessor

Entries = tuple[Sequence[int] | NDArray[np.int64], float | Sequence[float] | NDArray[np.float64]]


def shape(
    logits: Tensor, requests: list[SampleRequest], processors: Mapping[str, LogitsProcessor]
) -> None:
    """In place. A draw that cannot be served gets its `error`."""
    flat = logits.view(-1)
    if found := _gather(logits, [_bias(request) for request in requests]):
        flat[found[0]] += found[1]
    if found := _gather(logits, [_repetition(request) for request in requests]):
        seen = flat[found[0]]
        flat[found[0]] = torch.where(seen > 0, seen / found[1], seen * found[1])
    if found := _gather(logits, [_output_penalties(request) for request in requests]):
        flat[found[0]] -= found[1]
    apply_processors(logits, requests, processors)
    if found := _gather(logits, [_early_stops(request) for request in requests]):
        flat[found[0]] = found[1]
    for row, request in zip(logits, requests, strict=True):
        if request.matcher:
            _follow_grammar(row, request)
        if request.sampling.min_p and (temperature := request.sampling.safe_temperature):
            floor = row.max() + temperature * math.log(request.sampling.min_p)
            row.masked_fill_(row < floor, -math.inf)


def _gather(logits: Tensor, rows: list[Entries | None]) -> tuple[Tensor, Tensor] | None:
    """Each row's tokens and values, as places in the flattened logits and the values for them."""
    places, values = [], []
    for row, entries in enumerate(rows):
        if entries:
            places.append(np.asarray(entries[0], np.int64) + row * logits.shape[1])
            values.append(np.full(len(entries[0]), entries[1], np.float32))
    if not places:
        return None
    return (
        torch.from_numpy(np.concatenate(places)).to(logits.device),
        torch.from_numpy(np.concatenate(values)).to(logits.device),
    )


def _bias(request: SampleRequest) -> Entries | None:
    bias = request.sampling.logit_bias
    return ([token for token, _ in bias], [value for _, value in bias]) if bias else None


def _repetition(request: SampleRequest) -> Entries | None:
    penalty = request.sampling.repetition_penalty
    return (request.history, penalty) if penalty != 1 else None


def _output_penalties(request: SampleRequest) -> Entries | None:
    presence, frequency = request.sampling.presence_penalty, request.sampling.frequency_penalty
    if not (request.position and (presence or frequency)):
        return None
    tokens, counts = np.unique(request.output, return_counts=True)
    return tokens, presence + frequency * counts


def _early_stops(request: SampleRequest) -> Entries | None:
    early = request.position < request.sampling.min_tokens and not request.matcher
    return (list(request.sampling.stop_token_ids), -math.inf) if early else None


def _follow_grammar(row: Tensor, request: SampleRequest) -> None:
    assert request.matcher
    try:
        allowed = request.matcher.allowed(request.output)
    except SamplingError as error:
        request.error = str(error)
        return
    if request.position < request.sampling.min_tokens:
        (without_stops := allowed.copy())[list(request.sampling.stop_token_ids)] = False
        allowed = without_stops if without_stops.any() else allowed
    row.masked_fill_(torch.from_numpy(~allowed).to(row.device), -math.inf)
