"""Small random checkpoints, saved by transformers, and transformers' own results on them."""

import copy
import functools

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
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

PARTS_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}", "{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}"
)
FEW_HEADS = RAGGED | {"num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 3}
WINDOWS = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 35}
YARN = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}}
GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 0.05, "residual_multiplier": 0.22}
GRANITE |= {"logits_scaling": 6.0, "tie_word_embeddings": True}
GROUPED_EXPERTS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
GROUPED_EXPERTS |= {"moe_intermediate_size": 35, "first_k_dense_replace": 1, "n_shared_experts": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0 + n / 9 for n in range(8)], "long_factor": [1.0, 3.0] * 4}
HYBRID = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "head_dim": 24}
HYBRID |= {"linear_key_head_dim": 11, "linear_value_head_dim": 13, "num_hidden_layers": 5}
HYBRID |= {"full_attention_interval": 2}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 27}
FAMILIES = {
    "deepseek_v3": GROUPED_EXPERTS
    | {"num_key_value_heads": 6, "head_dim": 10, "qk_rope_head_dim": 10, "qk_nope_head_dim": 13}
    | {"kv_lora_rank": 49, "q_lora_rank": 59, "v_head_dim": 19}
    | {"rope_parameters": YARN["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "gemma3_text": {"hidden_size": 54, "query_pre_attn_scalar": 90, "sliding_window": 20}
    | {"num_hidden_layers": 5, "sliding_window_pattern": 2, "pad_token_id": 0}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "glm4_moe": GROUPED_EXPERTS
    | {"head_dim": 20, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 19}
    | {"swiglu_limit": 1.5, "max_position_embeddings": 131072},
    "granite": GRANITE,
    "granitemoe": GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "minimax_m2": {"num_local_experts": 5, "num_experts_per_tok": 2, "partial_rotary_factor": 0.4},
    "phi3": {"hidden_size": 132, "sliding_window": 45, "pad_token_id": 0, "spread": 0.1}
    | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 1024},
    "mistral": {"sliding_window": 21, "head_dim": 64},
    "mixtral": {"num_local_experts": 5, "sliding_window": 130},
    "qwen2": WINDOWS | YARN | {"tie_word_embeddings": True},
    "qwen3": WINDOWS,
    "qwen3_moe": EXPERTS
    | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    "qwen3_5_text": HYBRID
    | {"linear_value_head_dim": 67, "tie_word_embeddings": True, "spread": 0.07},
    "qwen3_5_moe_text": HYBRID | SHARED_EXPERT | {"linear_conv_kernel_dim": 2},
    "qwen3_next": HYBRID | SHARED_EXPERT | {"mlp_only_layers": [2], "norm_topk_prob": False},
}


def save_model(folder, seed=0, shard_size="5GB", kind="llama", base=TINY, spread=0.2, **changes):
    config = AutoConfig.for_model(
        kind, **copy.deepcopy(base | changes), bos_token_id=BOS, eos_token_id=EOS
    )
    model = randomized(AutoModelForCausalLM.from_config(config), seed, spread)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_base_model(folder, model):
    """Saves the model without its head, as embedding models are published."""
    AutoModel.from_pretrained(model).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_family(folder, kind, **changes):
    """Sets `attention_bias` and `mlp_bias`, though only some families obey them."""
    return save_model(folder, kind=kind, **FEW_HEADS | FAMILIES[kind] | changes)


def save_adapted(folder, kind):
    """Returns a two-layer model, and a list of two LoRA adapters and "" for the base model."""
    if kind in FAMILIES:
        heads = {} if kind == "deepseek_v3" else {"num_key_value_heads": 1}
        model = save_family(folder / kind, kind, num_hidden_layers=2, **heads)
    else:
        model = save_model(folder / kind, kind=kind)
    has_experts = any("experts" in key for key in FAMILIES.get(kind, ()))
    targets = ["q_proj", "o_proj", "in_proj_qkvz", "in_proj_ba"] if has_experts else "all-linear"
    options = {"target_modules": targets, "fan_in_fan_out": kind == "gpt2"}
    return model, [*(save_lora(folder / str(r), model, r, r=r, **options) for r in (3, 20)), ""]


def save_vision_model(folder):
    """SmolVLM's architecture, with tiles of 32 pixels and 4 tokens."""
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor

    tokenizer, sizes = byte_tokenizer(), {"num_hidden_layers": 1, "num_attention_heads": 2}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *tiles], True)
    image_processor = Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    Idefics3Processor(image_processor, tokenizer, 4, PARTS_TEMPLATE).save_pretrained(folder)
    config = AutoConfig.for_model(
        "idefics3",
        text_config=TINY | {"vocab_size": 301, "eos_token_id": EOS, "pad_token_id": 0},
        vision_config=sizes
        | {"hidden_size": 12, "intermediate_size": 9, "image_size": 32, "patch_size": 8},
        image_token_id=EOS + 1,
        pad_token_id=0,
    )
    randomized(AutoModelForImageTextToText.from_config(config), seed=0).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def randomized(model, seed, spread=0.2):
    torch.manual_seed(seed)
    adds_one = model.config.model_type.startswith(("gemma", "qwen3_5", "qwen3_next"))
    for name, weight in model.named_parameters():
        is_scale = "linear_attn.norm" in name or (
            not adds_one and ("norm" in name or "ln_" in name)
        )
        if weight.requires_grad and name.endswith("A_log"):
            weight.uniform_(-6, 1)  # Some heads remember for hundreds of tokens.
        elif weight.requires_grad:
            weight.normal_(int(is_scale), spread)
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias.normal_(0, spread)
    return model


def save_lora(folder, model, seed=0, **options):
    import peft

    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options)
    return _save_adapter(folder, model, config, seed)


def save_prompt_tuning(folder, model, tokens=19):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=tokens)
    return _save_adapter(folder, model, config, seed=0)


def _save_adapter(folder, model, config, seed):
    import peft

    base = AutoModelForCausalLM.from_pretrained(model)
    randomized(peft.get_peft_model(base, config), seed, spread=0.1).save_pretrained(folder)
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
def truth(model, adapter=""):
    base = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    ).eval()
    if not adapter:
        return base
    import peft

    return peft.PeftModel.from_pretrained(base, adapter)


@torch.inference_mode()
def true_logits(model, tokens, adapter=""):
    return truth(model, adapter)(input_ids=torch.tensor([tokens])).logits[0, -len(tokens) :]


@functools.cache
def _true_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    output = truth(model, "").generate(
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
