"""Loads a folder's tokenizer with transformers, and corrects what that gets wrong by default."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, decoders, pre_tokenizers
from transformers import AutoTokenizer

from common.errors import StartupError
from engine.models.checkpoint import read_json

TEKKEN = "tekken.json"  # Mistral's own format
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
MIN_TEKKEN_TOKENS = 100_000


def load_tokenizer(folder: Path) -> Any:
    """Returns a transformers tokenizer that has a `backend_tokenizer`."""
    try:
        return _load(folder)
    except StartupError:
        raise
    except Exception as error:
        for name in (*SETTINGS_FILES, "vocab.json", TEKKEN):  # transformers names no damaged file.
            if (folder / name).exists():
                read_json(folder, name)
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise StartupError(f"cannot load the tokenizer in {folder}: {cause:.500}") from None


def _load(folder: Path) -> Any:
    def from_pretrained(**settings: Any) -> Any:
        # If mistral-common is installed, transformers prefers it, and it has no backend tokenizer.
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False, **settings
        )

    has_tekken = (folder / TEKKEN).exists()
    if has_tekken and not (folder / "tokenizer.json").exists():
        # transformers converts the file, but adds no BOS and names no EOS.
        special = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        return from_pretrained(fix_mistral_regex=False, **special)
    tokenizer = from_pretrained(fix_mistral_regex=False)
    backend = tokenizer.backend_tokenizer
    if not isinstance(backend.decoder, decoders.ByteLevel) or backend.token_to_id("<s>") is None:
        return tokenizer  # It is not Tekken, and the corrections below would garble it.
    # Several Mistral models have Llama 3's regex in their tokenizer.json, in place of Tekken's.
    if has_tekken:
        pattern = Regex(read_json(folder, TEKKEN)["config"]["pattern"])
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(pattern, "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    elif backend.get_vocab_size() > MIN_TEKKEN_TOKENS:
        return from_pretrained(fix_mistral_regex=True)  # which acts only on Mistral's model types
    return tokenizer
