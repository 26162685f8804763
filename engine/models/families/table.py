"""The tuned families, by `model_type`."""

from engine.models.families import (
    deepseek,
    gemma3,
    glm,
    gpt_oss,
    granite,
    minimax,
    mistral,
    phi3,
    qwen,
    qwen_hybrid,
)
from engine.models.families.family import Family

FAMILIES = {
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gemma3_text": gemma3.GEMMA3,
    "glm4_moe": glm.GLM4_MOE,
    "gpt_oss": gpt_oss.GPT_OSS,
    "granite": granite.GRANITE,
    "granitemoe": granite.GRANITE_MOE,
    "llama": Family(),
    "minimax_m2": minimax.MINIMAX_M2,
    "mistral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen_hybrid.MOE,
    "qwen3_5_text": qwen_hybrid.DENSE,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.MOE,
}
SAME_AS = {"kimi_k2": "deepseek_v3"}  # types that transformers knows only by another name
# Multimodal models, and where their checkpoints may keep the language model's weights.
TEXT_PREFIXES = {
    "gemma3": ("language_model.model", "model.language_model"),
    "idefics3": ("model.text_model",),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"),
        ("model.language_model", "model"),
    ),
}
WITH_IMAGES = ("idefics3",)  # The others are served as text models.
