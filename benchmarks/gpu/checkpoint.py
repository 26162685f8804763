"""Writes a Llama with random weights, a tokenizer of made-up words, and a LoRA adapter."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

LLAMA_8B: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
ADAPTER, RANK = "adapter", 16  # its folder within the model's


def save_random_model(folder: Path, shapes: dict[str, Any], device: torch.device) -> None:
    config = LlamaConfig(**shapes, max_position_embeddings=4096)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = ("Ġ" + "".join(it) for it in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(config.vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)

    (adapter := folder / ADAPTER).mkdir()
    sizes = {"A": (RANK, config.hidden_size), "B": (config.hidden_size, RANK)}
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{side}.weight": (
            torch.randn(size) / 100
        )
        for layer in range(config.num_hidden_layers)
        for name in ("q_proj", "o_proj")
        for side, size in sizes.items()
    }
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
