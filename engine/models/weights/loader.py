"""What the loading of every part of a model shares."""

from functools import partial

import torch
from safetensors import SafetensorError

from common.errors import StartupError
from engine.distributed.tp_group import TPGroup
from engine.kernels.interface import Kernels
from engine.models.checkpoint import LM_HEAD, Checkpoint
from engine.models.config import ModelConfig
from engine.models.layers import Norm
from engine.models.matrices import MatrixReader
from engine.models.projections import BaseWeight, Projections, Span, spellings


class WeightLoader:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        tp_group: TPGroup,
        quantization: str | None,
    ) -> None:
        self.config, self.checkpoint, self.kernels = config, checkpoint, kernels
        self.tp_group, self.shard = tp_group, tp_group.shard
        self.matrices = MatrixReader(checkpoint, quantization)
        self.projections = Projections(checkpoint, self.matrices, kernels)
        self.hidden = Span.whole(config.hidden_size)
        self.heads = self.shard.query_heads(config.heads, config.kv_heads)
        self.kv_heads = self.shard.kv_heads(config.kv_heads)
        self.embedding_name = f"{config.prefix}.embed_tokens"
        beside = f"{config.prefix.removesuffix('.model')}.{LM_HEAD}"  # as in Gemma 3's multimodal
        self.head_name = beside if beside in self.matrices else LM_HEAD
        # Only a base model may lack its head. From any other checkpoint, a tensor is missing.
        self.has_lm_head = (
            self.head_name in self.matrices or config.tied_head or not checkpoint.base_only
        )

    def norm_weight(self, name: str, size: int) -> torch.Tensor:
        return self.checkpoint.tensor(f"{name}.weight", size).float() + self.config.norm_offset

    def norm(self, name: str) -> Norm:
        weight = self.norm_weight(name, self.hidden.size)
        return Norm(self.kernels.scale(weight), self.config.norm_eps)

    def finish(self) -> None:
        """Every rank calls it when it has read its shard."""
        if self.shard.ranks > 1:
            self.checkpoint.digests.merge(self.tp_group.all_gather_json)
        self.matrices.finish()

    @property
    def base_weight(self) -> BaseWeight:
        """Reads from the checkpoint again. It keeps none of the loaded matrices alive."""
        is_tied = self.head_name not in self.matrices and self.config.tied_head
        head = self.embedding_name if is_tied else self.head_name
        return partial(_read_again, checkpoint=self.checkpoint, matrices=self.matrices, head=head)


def _read_again(
    name: str, *, checkpoint: Checkpoint, matrices: MatrixReader, head: str
) -> torch.Tensor | None:
    name = f"{head}.weight" if name == f"{LM_HEAD}.weight" else name
    name = next((it for it in spellings(name) if it in checkpoint), name)
    try:
        return matrices.read_again(name)
    except (SafetensorError, OSError, StartupError) as error:
        raise ValueError(f"the base model's {name} can no longer be read ({error})") from None
