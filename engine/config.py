"""What is fixed once a model has loaded. Plain data, which servers may read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.kv_cache.capacity import max_choice_tokens, max_sequence_tokens
from engine.kv_cache.groups import ONE_GROUP, CacheGroups
from engine.kv_cache.layout import KVLayout


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig:
    max_tokens: int  # draft tokens of one sequence in one step
    max_rows: int  # of a step that has drafts, all of which need logits
    is_adaptive: bool = True
    draft_digest: str = ""  # of the weights whose KV the draft pool holds, if there is one


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_num_seqs: int  # at most `token_budget`, so that every sequence can decode in every step
    token_budget: int  # tokens in one step: --max-num-batched-tokens
    max_stall_tokens: int | None = None  # prompt tokens in a step that also decodes
    default_stall_tokens: int | None = None  # the same, without that limit or an ITL target
    groups: CacheGroups = ONE_GROUP
    saves_blocks: bool = False  # whether the server has cache tiers, and takes each new block
    speculation: SpeculationConfig | None = None

    @property
    def draft_digest(self) -> str:
        return self.speculation.draft_digest if self.speculation else ""

    def max_tokens_per_choice(
        self, *, prompt_tokens: int = 1, choices: int = 1, pool_blocks: int | None = None
    ) -> int:
        """The longest that each choice can be, prompt included, in this empty pool or another."""
        pool_blocks = self.num_blocks if pool_blocks is None else pool_blocks
        pool_blocks = max(0, pool_blocks - choices * self.groups.min_state_blocks)
        if choices > 1:
            return max_choice_tokens(
                table_blocks=pool_blocks // len(self.groups),
                block_size=self.block_size,
                prompt_tokens=prompt_tokens,
                choices=choices,
            )
        return max_sequence_tokens(
            pool_blocks=pool_blocks,
            block_size=self.block_size,
            token_budget=self.token_budget,
            windows=self.groups.windows,
        )

    def room_in(self, blocks: int) -> int:
        """The longest new sequence that fits in `blocks` free blocks. Negative if `blocks` is."""
        if (self.groups.slides or self.groups.state_blocks) and blocks > 0:
            return self.max_tokens_per_choice(pool_blocks=blocks)
        return self.tokens_in(blocks)

    def tokens_in(self, blocks: int) -> int:
        """The tokens that so many blocks hold in every layer."""
        return blocks // len(self.groups) * self.block_size


@dataclass(frozen=True, kw_only=True)
class WeightsInfo:
    folder: Path
    digest: str  # of the language model's weights, as the fingerprint has it
    version: str  # which answers report. It also covers a vision tower, if one is loaded.
    vision_identity: bytes = b""  # as `Vision.identity`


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
    fingerprint: dict[str, str]  # with the first weights
    first_weights: WeightsInfo  # those of --model, which an update replaces
    logits_processors: tuple[str, ...]  # their names
    scheduler: SchedulerConfig
    kv_layout: KVLayout  # of this rank
    has_lm_head: bool = True  # Without one, the model gives only embeddings.

    @property
    def pool_tokens(self) -> int:
        """The longest request that the pool holds."""
        return self.scheduler.max_tokens_per_choice()

    @property
    def max_request_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)
