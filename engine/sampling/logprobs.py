"""Logprobs of sampled and prompt tokens, and the pooled hidden states behind embeddings.

Each function launches its work, and returns another that reads the result after the step.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.device import download, take_rows, upload
from engine.messages import PooledStates, PromptLogprobs
from engine.plan import ChunkReadout
from engine.sampling.params import Logprobs, LogprobsParams

TokenLogprobs = list[tuple[int, float]]  # (token id, logprob)
ReadByRow = Callable[[], dict[int, TokenLogprobs]]


class RawLogprobs:
    """The logprobs of some rows, taken before penalties or temperature change their logits."""

    def __init__(self, logits: Tensor, params: Sequence[LogprobsParams]) -> None:
        # Unlike logsumexp, this sums a row in one order whatever the batch and the thread count.
        self.logprobs = logits.log_softmax(-1)
        self._params = params
        self._logits = {row: download(logits[row]) for row, it in enumerate(params) if it.logits}

    def gather(self, tokens: Tensor) -> Callable[[], list[Logprobs]]:
        """What to report for each row and its token."""
        ids, logprobs = download(tokens), download(self.logprobs.gather(1, tokens.long()[:, None]))
        counts = {params.top for params in self._params if params.top}
        # One topk call for each k: with a shared k, the order of ties would depend on the batch.
        read_tops = [self._launch_top(count) for count in counts]
        read_named, logits = self._launch_named(), self._logits

        def read() -> list[Logprobs]:
            tops = {row: top for read_top in read_tops for row, top in read_top().items()}
            named = read_named()
            raw = {row: it.numpy().astype("<f4").tobytes() for row, it in logits.items()}
            pairs = zip(ids.tolist(), logprobs.flatten().tolist(), strict=True)
            return [
                Logprobs(
                    token,
                    logprob,
                    top=tops.get(row, []),
                    named=named.get(row, []),
                    logits=raw.get(row, b""),
                )
                for row, (token, logprob) in enumerate(pairs)
            ]

        return read

    def _launch_top(self, count: int) -> ReadByRow:
        rows = [row for row, params in enumerate(self._params) if params.top == count]
        found = take_rows(self.logprobs, rows).topk(min(count, self.logprobs.shape[1]))
        values, ids = map(download, found)
        return lambda: {
            row: list(zip(*top, strict=True))
            for row, *top in zip(rows, ids.tolist(), values.tolist(), strict=True)
        }

    def _launch_named(self) -> ReadByRow:
        named = {row: it.token_ids for row, it in enumerate(self._params) if it.token_ids}
        if not named:
            return dict
        width = self.logprobs.shape[1]
        indices = np.concatenate([np.array(ids) + row * width for row, ids in named.items()])
        found = download(self.logprobs.view(-1)[upload(indices, self.logprobs.device)])

        def read() -> dict[int, TokenLogprobs]:
            values = iter(found.tolist())
            return {row: list(zip(ids, values, strict=False)) for row, ids in named.items()}

        return read


def launch_readout(
    readout: ChunkReadout, rows: Tensor
) -> Callable[[], PromptLogprobs | PooledStates]:
    """`rows` are logits for prompt logprobs, and otherwise hidden states."""
    if readout.logprobs_params:
        raw = RawLogprobs(rows, [readout.logprobs_params] * len(rows))
        read = raw.gather(upload(readout.next_tokens, rows.device))
        return lambda: PromptLogprobs(read())
    total = download(rows.sum(0, dtype=torch.float64))
    return lambda: PooledStates(total.numpy(), len(readout.rows))
