"""The full sampler: logprobs, adjustments and beam candidates around a back end's sampling kernel.

It only launches work. Results are read once the device has finished the step.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.device import download, take_rows, upload
from engine.plan import BeamCandidates, SampleRequest
from engine.sampling.adjustments import adjust_logits
from engine.sampling.logprobs import RawLogprobs
from engine.sampling.params import LogprobsParams
from engine.sampling.penalties import Penalties
from engine.sampling.table import ParamsTable
from kvrelay.logits import LogitsProcessor

SamplingKernel = Callable[[Tensor, Sequence[SampleRequest]], Tensor]


class Sampler:
    def __init__(
        self,
        kernel: SamplingKernel,
        *,
        penalties: Penalties,
        processors: Mapping[str, LogitsProcessor],
    ) -> None:
        self._kernel, self._penalties, self._processors = kernel, penalties, processors

    def launch(self, logits: Tensor, requests: list[SampleRequest]) -> Callable[[], list[int]]:
        """Overwrites `logits`, and returns the function that reads the results.

        That returns each request's token, and sets its `logprobs` and `candidates`.
        """
        table = ParamsTable(requests)
        if not (rows := table.rows_with("needs_logprobs")):
            return download(self._sample(logits, table)).tolist
        reporting = [requests[row] for row in rows]
        params = [it.sampling.logprobs_params or LogprobsParams() for it in reporting]
        raw = RawLogprobs(take_rows(logits, rows), params)
        beams = [(at, row) for at, row in enumerate(rows) if requests[row].sampling.beam_width]
        for at, row in beams:  # A beam's penalties act on its logprobs.
            logits[row] = raw.logprobs[at]
        sampled = self._sample(logits, table)
        tokens, read_reports = download(sampled), raw.gather(take_rows(sampled, rows))
        read_candidates = {
            row: _launch_candidates(logits[row], raw.logprobs[at], requests[row])
            for at, row in beams
        }

        def read() -> list[int]:
            for request, report in zip(reporting, read_reports(), strict=True):
                request.logprobs = report if request.sampling.logprobs_params else None
            for row, read_row in read_candidates.items():
                requests[row].candidates = read_row()
            return tokens.tolist()

        return read

    def _sample(self, logits: Tensor, table: ParamsTable) -> Tensor:
        adjust_logits(logits, table, penalties=self._penalties, processors=self._processors)
        return self._kernel(logits, table.requests)


def _launch_candidates(
    logprobs: Tensor, raw_logprobs: Tensor, request: SampleRequest
) -> Callable[[], BeamCandidates]:
    """The `beam_width` likeliest tokens, plus the next non-stop token for each stop among them."""
    sampling = request.sampling
    width = min(sampling.beam_width, len(logprobs))
    best, best_ids = logprobs.topk(width)
    taken = torch.cat([best_ids, upload(sampling.stop_array, logprobs.device)])
    others = logprobs.index_fill(0, taken, -math.inf)
    extra, extra_ids = others.topk(min(width, len(sampling.stop_array)))
    ids = torch.cat([best_ids, extra_ids])
    found = [download(it) for it in (ids, torch.cat([best, extra]), raw_logprobs[ids])]

    def read() -> BeamCandidates:
        tokens, values, raw_values = (it.numpy() for it in found)
        count = width + np.isin(tokens[:width], sampling.stop_array).sum()
        kept = np.isfinite(values[:count]).nonzero()
        return BeamCandidates(
            tokens=tokens[kept], logprobs=values[kept], raw_logprobs=raw_values[kept]
        )

    return read
