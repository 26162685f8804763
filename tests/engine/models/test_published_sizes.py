"""Configs with the sizes of published models, and the older keys that those are written in."""

import json

import pytest
import torch
from safetensors.torch import save_file

from engine.config import SchedulerConfig
from engine.distributed.sharding import Shard
from engine.models.checkpoint import Checkpoint
from engine.models.hf_config import context_length, read_config, reduce_config, why_not_tuned


def sizes(kind, hidden, layers, heads, kv_heads, context, **more):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    named = dict(zip(names, (hidden, layers, heads, kv_heads), strict=True))
    return {"model_type": kind, "max_position_embeddings": context, **named, **more}


def yarn(factor, **more):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096, **more}


GEMMA = sizes("gemma3_text", 2560, 34, 8, 4, 131072, sliding_window=1024, sliding_window_pattern=6)
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 1e4}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
PHI_MINI = sizes("phi3", 3072, 32, 24, 8, 131072, rope_scaling=LONGROPE, sliding_window=262144)
PHI_MINI |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 4096}
DEEPSEEK_ROPE = yarn(40, mscale=1.0, mscale_all_dim=1.0)
KIMI = {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
QWEN = sizes("qwen3_5_moe_text", 4096, 60, 32, 2, 262144, linear_num_value_heads=64)
QWEN |= {
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11]}
}
# The default context, the rotated pairs, and the MB of 16-bit KV that a decoding sequence of that
# length holds in the layers of full attention.
MODELS = {
    "Gemma 3 4B": ({"model_type": "gemma3", "text_config": GEMMA}, 131072, 128, 2684),
    "gpt-oss-20b": (sizes("gpt_oss", 2880, 24, 64, 8, 131072), 131072, 32, 3221),
    "Phi-4": (sizes("phi3", 5120, 40, 40, 10, 16384, rope_scaling=None), 16384, 64, 3355),
    "Phi-4-mini": (PHI_MINI, 4096, 48, 537),
    "DeepSeek-V3": (
        sizes("deepseek_v3", 7168, 61, 128, 128, 163840, rope_scaling=DEEPSEEK_ROPE),
        163840,
        32,
        11513,
    ),
    "Kimi-K2": (
        sizes("kimi_k2", 7168, 61, 64, 64, 131072, rope_scaling=yarn(32), **KIMI),
        131072,
        32,
        9211,
    ),
    "GLM-4.5-Air": (sizes("glm4_moe", 4096, 46, 96, 8, 131072, head_dim=128), 131072, 32, 24696),
    "MiniMax-M2": (sizes("minimax_m2", 3072, 62, 48, 8, 196608, rotary_dim=64), 196608, 32, 49929),
    "Qwen3-Next": (sizes("qwen3_next", 2048, 48, 16, 2, 262144), 262144, 32, 6442),
    "Qwen3.5-397B": ({"model_type": "qwen3_5_moe", "text_config": QWEN}, 262144, 32, 8053),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_pool_a_little_larger_than_the_full_layers_kv_holds_a_whole_context(tmp_path, name):
    raw, context, pairs, megabytes = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(raw))
    save_file({}, tmp_path / "model.safetensors")
    hf_config = read_config(Checkpoint(tmp_path))
    assert not why_not_tuned(hf_config) and context_length(hf_config, None) == context
    config = reduce_config(hf_config, context)
    assert len(config.rope_full.frequencies) == pairs
    shape = config.kv_spec().shape(Shard(), block_size=16, dtype=torch.bfloat16)

    def longest(share):
        blocks = int(share * megabytes * 1e6 / shape.block_bytes)
        limits = {"block_size": 16, "max_num_seqs": 1, "token_budget": 512}
        return SchedulerConfig(
            num_blocks=blocks, groups=shape.groups, **limits
        ).max_tokens_per_choice()

    assert longest(0.99) < context <= longest(1.15)
