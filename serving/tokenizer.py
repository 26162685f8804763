"""The model's tokenizer and chat template, with the same results as transformers."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.errors import StartupError
from engine.models.tokenizer_files import load_tokenizer

# Byte-level BPE spells each byte as one printable character.
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
CONTEXT_FREE_STEPS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, content_as_parts: bool = False
    ) -> None:
        # Whether the template reads each message as a list of parts.
        self.content_as_parts = content_as_parts
        self._hf_tokenizer = load_tokenizer(folder)
        self._backend = self._hf_tokenizer.backend_tokenizer
        self.eos_token_id: int | None = self._hf_tokenizer.eos_token_id
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special = {token_id: it.content for token_id, it in added.items() if it.special}
        self.is_context_free = _is_context_free(self._backend.decoder)
        self.bytes_of = functools.cache(self._bytes_of)
        self.special_tokens_map: Mapping[str, Any] = self._hf_tokenizer.special_tokens_map
        # One template, or several by name.
        self.chat_template: str | Mapping[str, str] = (
            _read_template(chat_template)
            if chat_template
            else self._hf_tokenizer.chat_template or ""
        )

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Only the batch call releases the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def count_added(self) -> tuple[int, int]:
        """How many special tokens `encode` puts before a text, and how many after it."""
        mask = self._backend.encode("a").special_tokens_mask
        return (mask.index(0), mask[::-1].index(0)) if 0 in mask else (0, 0)

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        text: str = self._backend.decode(tokens, not keep_special)
        return text

    def decoder_keeping(self, markers: Iterable[str]) -> Callable[[list[int]], str]:
        """A decode function that skips every special token except `markers`."""
        hidden = self.special.keys() - {self.added.get(marker) for marker in markers}
        return lambda tokens: self.decode(
            [it for it in tokens if it not in hidden], keep_special=True
        )

    def decode_without_gil(self, tokens: list[int], keep_special: bool) -> str:
        """Like `decode`, but releases the GIL."""
        text: str = self._backend.decode_batch([tokens], not keep_special)[0]
        return text

    def names(self, tokens: list[int]) -> list[str]:
        """Each token's string in the vocabulary."""
        return [self._backend.id_to_token(token) or "" for token in tokens]

    def _bytes_of(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text, maybe only part of a character."""
        prefix_ids = self.encode("a", add_special_tokens=False)
        prefix = self.decode(prefix_ids, keep_special=True)
        text = self.decode([*prefix_ids, token], keep_special=True)[len(prefix) :]
        if "\ufffd" in text:
            (piece,) = self.names([token])
            if byte := re.fullmatch("<0x(..)>", piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= BYTE_OF_CHARACTER.keys():
                return bytes(BYTE_OF_CHARACTER[character] for character in piece)
        return text.encode()

    def to_json(self) -> str:
        return str(self._backend.to_str())


def _is_context_free(decoder: Any) -> bool:
    """Whether a token that follows a whole character has the same text, whatever came before."""
    state = json.loads(decoder.__getstate__()) if decoder else {"type": ""}
    steps = state.get("decoders", [state])
    kinds = [step["type"] for step in steps]
    replaces_across_tokens = "Fuse" in kinds and "Replace" in kinds[kinds.index("Fuse") :]
    return set(kinds) <= CONTEXT_FREE_STEPS and not (
        replaces_across_tokens or any(it.get("stop") for it in steps)
    )


def _read_template(source: str) -> str:
    if "{{" in source or "{%" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is no template and no UTF-8 file: {error}") from None
