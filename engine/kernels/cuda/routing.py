"""Launches an MoE layer's routing, and the sum of its experts' outputs."""

import torch
import triton
from torch import Tensor

from engine.kernels.cuda.triton import experts as triton_experts
from engine.kernels.interface import Experts

COMBINE_COLUMNS = 512


class Routes:
    """Each row's top-k weights, and their experts' places in this rank's stacks, or else -1."""

    def __init__(self, logits: Tensor, experts: Experts) -> None:
        (rows, count), spec = logits.shape, experts.routing
        self._weights = logits.new_empty(rows, spec.top_k, dtype=torch.float32)
        self.chosen = logits.new_empty(rows, spec.top_k, dtype=torch.int64)
        triton_experts.route[(rows,)](
            logits,
            bias=spec.bias,
            weights=self._weights,
            chosen=self.chosen,
            factor=float(spec.factor),
            first=experts.first,
            EXPERTS=count,
            HELD=len(experts.down.weights),
            TOP_K=spec.top_k,
            GROUPS=spec.groups,
            TOP_GROUPS=spec.top_groups,
            NORMALIZED=spec.normalized,
            EXPERT_TILE=triton.next_power_of_2(count),
            TOP_TILE=triton.next_power_of_2(spec.top_k),
            num_warps=1,
        )

    def add_to(self, total: Tensor, outputs: Tensor) -> None:
        """`outputs` has a row for each route."""
        (rows, top_k), width = self.chosen.shape, total.shape[1]
        triton_experts.combine[(rows, triton.cdiv(width, COMBINE_COLUMNS))](
            total,
            outputs,
            weights=self._weights,
            chosen=self.chosen,
            WIDTH=width,
            TOP_K=top_k,
            BLOCK=COMBINE_COLUMNS,
        )
