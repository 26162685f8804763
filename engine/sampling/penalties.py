"""Changes logits before they are sampled. It keeps no state that the tokens would not rebuild."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.plan import Draw
from engine.sampling.logits_processors import apply_processors
from engine.sampling.params import SamplingError
from kvrelay.logits import LogitsProcessor

Entries = tuple[Sequence[int] | NDArray[np.int64], float | Sequence[float] | NDArray[np.float64]]


def shape(logits: Tensor, draws: list[Draw], processors: Mapping[str, LogitsProcessor]) -> None:
    """In place. A draw that cannot be served gets its `error`."""
    flat = logits.view(-1)
    if found := _gather(logits, [_bias(draw) for draw in draws]):
        flat[found[0]] += found[1]
    if found := _gather(logits, [_repetition(draw) for draw in draws]):
        seen = flat[found[0]]
        flat[found[0]] = torch.where(seen > 0, seen / found[1], seen * found[1])
    if found := _gather(logits, [_output_penalties(draw) for draw in draws]):
        flat[found[0]] -= found[1]
    apply_processors(logits, draws, processors)
    if found := _gather(logits, [_early_stops(draw) for draw in draws]):
        flat[found[0]] = found[1]
    for row, draw in zip(logits, draws, strict=True):
        if draw.guide:
            _follow_grammar(row, draw)
        if draw.sampling.min_p and (temperature := draw.sampling.safe_temperature):
            floor = row.max() + temperature * math.log(draw.sampling.min_p)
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


def _bias(draw: Draw) -> Entries | None:
    bias = draw.sampling.logit_bias
    return ([token for token, _ in bias], [value for _, value in bias]) if bias else None


def _repetition(draw: Draw) -> Entries | None:
    penalty = draw.sampling.repetition_penalty
    return (draw.history, penalty) if penalty != 1 else None


def _output_penalties(draw: Draw) -> Entries | None:
    presence, frequency = draw.sampling.presence_penalty, draw.sampling.frequency_penalty
    if not (draw.position and (presence or frequency)):
        return None
    tokens, counts = np.unique(draw.output, return_counts=True)
    return tokens, presence + frequency * counts


def _early_stops(draw: Draw) -> Entries | None:
    early = draw.position < draw.sampling.min_tokens and not draw.guide
    return (list(draw.sampling.stop_token_ids), -math.inf) if early else None


def _follow_grammar(row: Tensor, draw: Draw) -> None:
    assert draw.guide
    try:
        allowed = draw.guide.allowed(draw.output)
    except SamplingError as error:
        draw.error = str(error)
        return
    if draw.position < draw.sampling.min_tokens:
        (without_stops := allowed.copy())[list(draw.sampling.stop_token_ids)] = False
        allowed = without_stops if without_stops.any() else allowed
    row.masked_fill_(torch.from_numpy(~allowed).to(row.device), -math.inf)
