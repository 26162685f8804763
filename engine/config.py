"""What is fixed once a model has loaded. Plain data, which servers may read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.kv_cache.layout import KVLayout


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_num_seqs: int  # at most `token_budget`, so that every sequence can decode in every step
    token_budget: int  # tokens in one step: --max-num-batched-tokens
    max_stall_tokens: int | None = None  # prompt tokens in a step that also decodes
    default_stall_tokens: int | None = None  # the same, without that limit or an ITL target


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    folder: Path
    vocab_size: int
    hidden_size: int
    kv_heads: int  # over all TP ranks
    context_length: int
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]
    fingerprint: dict[str, str]
    logits_processors: tuple[str, ...]  # their names
    scheduler: SchedulerConfig
    kv_layout: KVLayout  # of this rank
    has_lm_head: bool = True  # Without one, the model gives only embeddings.

    @property
    def pool_tokens(self) -> int:
        return self.scheduler.num_blocks * self.scheduler.block_size

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)
