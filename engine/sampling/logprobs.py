"""Logprobs of sampled and prompt tokens, and the pooled hidden states behind embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.messages import PooledStates, PromptLogprobs
from engine.plan import ChunkReadout
from engine.sampling.params import Logprobs, LogprobsParams

TokenLogprobs = list[tuple[int, float]]  # (token id, logprob)


class RawLogprobs:
    """The logprobs of some rows, taken before penalties or temperature change their logits."""

    def __init__(self, logits: Tensor, params: Sequence[LogprobsParams]) -> None:
        # Unlike logsumexp, this sums a row in one order whatever the batch and the thread count.
        self.logprobs = logits.log_softmax(-1)
        self._params = params
        self._logits = [
            row.cpu().numpy().astype("<f4").tobytes() if row_params.logits else b""
            for row, row_params in zip(logits, params, strict=True)
        ]

    def gather(self, pairs: Sequence[tuple[int, int]]) -> list[Logprobs]:
        """What to report for each (row, token id)."""
        rows, tokens = [row for row, _ in pairs], [token for _, token in pairs]
        logprobs, tops = self.logprobs[rows, tokens].tolist(), self._tops()
        named = [self._named(row) for row in range(len(self._params))]
        return [
            Logprobs(
                token, logprob, top=tops.get(row, []), named=named[row], logits=self._logits[row]
            )
            for row, token, logprob in zip(rows, tokens, logprobs, strict=True)
        ]

    def _tops(self) -> dict[int, TokenLogprobs]:
        # One topk call for each k: with a shared k, the order of ties would depend on the batch.
        tops: dict[int, TokenLogprobs] = {}
        for count in {params.top for params in self._params if params.top}:
            rows = [row for row, params in enumerate(self._params) if params.top == count]
            tops |= zip(rows, top_logprobs(take_rows(self.logprobs, rows), count), strict=True)
        return tops

    def _named(self, row: int) -> TokenLogprobs:
        ids = list(self._params[row].token_ids)
        return list(zip(ids, self.logprobs[row, ids].tolist(), strict=True)) if ids else []


def fill_readout(readout: ChunkReadout, rows: Tensor) -> None:
    """Sets `readout.result`. `rows` are logits for prompt logprobs, and otherwise hidden states."""
    if readout.logprobs_params:
        raw = RawLogprobs(rows, [readout.logprobs_params] * len(rows))
        readout.result = PromptLogprobs(raw.gather(list(enumerate(readout.next_tokens))))
    else:
        readout.result = PooledStates(rows.sum(0, dtype=torch.float64).cpu().numpy(), len(rows))


def top_logprobs(logprobs: Tensor, count: int) -> list[TokenLogprobs]:
    top, ids = logprobs.topk(min(count, logprobs.shape[1]))
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), top.tolist(), strict=True)]


def take_rows(matrix: Tensor, rows: list[int]) -> Tensor:
    """`matrix[rows]` for ascending rows, without a copy if that is all of them."""
    return matrix if len(rows) == len(matrix) else matrix[rows]
