"""Llama's forward pass, which all tuned families share. families.py lists how they differ."""

from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Experts, Kernels, Ops, Rows
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.projections import LoRATargets
from engine.models.weights import WeightLoader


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
    ) -> None:
        self._config, self._tp_group = config, tp_group or TPGroup()
        loader = WeightLoader(config, checkpoint, kernels, self._tp_group.shard, quantization)
        self._embedding, self._lm_head = loader.embedding_and_lm_head()
        self._final_norm = loader.final_norm()
        self._layers = loader.layers(context_length)
        loader.matrices.finish()
        self.quantization = loader.matrices.quantization
        self.lora_targets = LoRATargets(loader.projections.lora_targets, loader.base_weight)
        self.has_lm_head = loader.has_lm_head
        self.heads, self.context_length = len(loader.heads), context_length
        # Padding depends on the query heads per KV head, so all ranks must have the same number.
        ranks = self._tp_group.shard.ranks
        self.paddable = (
            ranks <= config.kv_heads or ranks % config.kv_heads == config.heads % ranks == 0
        )

    def forward(self, ops: Ops) -> tuple[Rows, Rows]:
        x, eps = ops.embed(self._embedding), self._config.norm_eps
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.norm(x, layer.attention_norm, eps), layer.qkv)
            if layer.head_norms is not None:
                ops.norm_heads(qkv, layer.head_norms, eps)
            ops.rope(qkv, layer.attention.rotary)
            ops.write_kv(qkv, index)
            attended = ops.attention(qkv, index, layer.attention)
            if layer is self._layers[-1]:  # All KV is written, so only the sampled rows go on.
                x, attended = ops.select(x), ops.select(attended)
            with self._tp_group.all_reduce(ops, x):
                ops.add_linear(x, attended, layer.output)

            normed = ops.norm(x, layer.mlp_norm, eps)
            with self._tp_group.all_reduce(ops, x):
                if isinstance(layer.mlp, Experts):
                    ops.add_experts(x, normed, layer.mlp)
                else:
                    ops.add_linear(x, ops.gated(normed, layer.mlp.gate_up), layer.mlp.down)

        states = ops.norm(x, self._final_norm, eps)
        logits = ops.linear(states, self._lm_head)
        return states, self._tp_group.all_gather(ops, logits, width=self._config.vocab_size)
