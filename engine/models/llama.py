"""Llama's forward pass, which all tuned families share. `families/` says how they differ."""

import torch
from torch import Tensor

from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels, Matrix, Ops, Rows
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.layers import MoE, Norm
from engine.models.projections import LoRATargets
from engine.models.weights.decoder import load_final_norm, load_layers, load_vocabulary
from engine.models.weights.loader import WeightLoader


class Llama:
    """One TP rank's shard: some of the heads, of each MLP's inner width, and of the vocabulary."""

    replayable = True

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        context_length: int,
        tp_group: TPGroup | None = None,
        quantization: str | None = None,
        expert_parallel: bool = False,
    ) -> None:
        self.config, self._tp_group = config, tp_group or TPGroup()
        loader = WeightLoader(config, checkpoint, kernels, self._tp_group, quantization)
        self._embedding, self._lm_head = load_vocabulary(loader)
        self._final_norm = load_final_norm(loader)
        self._layers = load_layers(loader, context_length, expert_parallel=expert_parallel)
        loader.finish()
        self.quantization = loader.matrices.quantization
        self.lora_targets = LoRATargets(loader.projections.lora_targets, loader.base_weight)
        self.has_lm_head = loader.has_lm_head
        self.heads, self.context_length = len(loader.heads), context_length
        self.kept_states: Tensor | None = None
        # Padding depends on the query heads per KV head, so all ranks must have the same number.
        ranks = self._tp_group.shard.ranks
        self.paddable = (
            ranks <= config.kv_heads or ranks % config.kv_heads == config.heads % ranks == 0
        )

    def weights(self) -> dict[str, object]:
        """Every part that holds tensors of the checkpoint."""
        vocabulary = {"embedding": self._embedding, "lm_head": self._lm_head}
        return vocabulary | {"layers": self._layers, "final_norm": self._final_norm}

    def keep_states(self, max_rows: int, device: torch.device) -> None:
        """Makes each step leave every row's final hidden state in `kept_states`, for an MTP layer.

        Every rank must call it, before a runner is made.
        """
        self.kept_states = torch.zeros(max_rows, self.config.hidden_size, device=device)

    def whole_vocabulary(self) -> tuple[Matrix, Matrix] | None:
        """The embedding and the LM head, unless this rank has only a part of that."""
        return (self._embedding, self._lm_head) if self._tp_group.shard.ranks == 1 else None

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        config, kept = self.config, self.kept_states
        x = ops.embed(self._embedding, config.embedding_factor)
        if config.input_factor != 1:
            ops.multiply(x, config.input_factor)
        for index, layer in enumerate(self._layers):
            attended = layer.attention(ops, layer.attention_norm(ops, x), index)
            if layer is self._layers[-1] and kept is None:
                # All KV is written, so only the sampled rows go on.
                x, attended = ops.select(x), ops.select(attended)
            self._add_projected(ops, x, attended, layer.attention.output, layer.after_attention)

            normed = layer.mlp_norm(ops, x)
            if isinstance(layer.mlp, MoE):
                with self._tp_group.all_reduce(ops, x):
                    layer.mlp.add_to(ops, x, normed)
            else:
                self._add_projected(ops, x, layer.mlp(ops, normed), layer.mlp.down, layer.after_mlp)

        states = self._final_norm(ops, x)
        if kept is not None:
            ops.call(lambda rows: kept[: len(rows)].copy_(rows), states)
            states = ops.select(states)
        logits = ops.linear(states, self._lm_head)
        if config.logit_factor != 1:
            ops.multiply(logits, config.logit_factor)
        return states, self._tp_group.all_gather(ops, logits, width=config.vocab_size)

    def _add_projected(
        self, ops: Ops, total: Rows, x: Rows, matrix: Matrix, norm: Norm | None
    ) -> None:
        """total += norm(linear(x)), where each rank holds a part of `x`."""
        if norm is None:
            with self._tp_group.all_reduce(ops, total):
                ops.add_linear(total, x, matrix)
            return
        projected = ops.linear(x, matrix)
        if self._tp_group.shard.ranks > 1:
            ops.call(self._tp_group.sum_in_place, projected)
        ops.add_norm(total, projected, norm.scale, norm.eps)
