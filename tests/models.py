"""Small random checkpoints, saved by transformers, and transformers' own results on them."""

import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
BOS, EOS = 256, 257
TINY = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}
# Nothing here is a multiple of a vector's length.
RAGGED = {
    "vocab_size": 301,
    "hidden_size": 49,
    "intermediate_size": 77,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "head_dim": 22,
    "attention_bias": True,
    "mlp_bias": True,
}
TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def save_model(folder, seed=0, shard_size="5GB", **changes):
    torch.manual_seed(seed)
    config = LlamaConfig(**TINY | changes, bos_token_id=BOS, eos_token_id=EOS)
    model = LlamaForCausalLM(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def byte_tokenizer():
    """A token for each byte. It adds BOS, and so does its chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({mark: i for i, mark in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@functools.lru_cache(maxsize=2)
def truth(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


@torch.inference_mode()
def true_logits(model, tokens):
    return truth(model)(torch.tensor([tokens])).logits[0]


@functools.cache
def _true_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = truth(model).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
    )
    return output[0, len(prompt) :].tolist()


def true_greedy(model, prompt, count):
    """Goes on past EOS, like `ignore_eos`."""
    return _true_greedy(model, tuple(prompt), count)
