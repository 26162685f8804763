"""Text and conversations to token ids, as transformers does it."""

from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer

from common.errors import StartupError


class ChatError(Exception):
    """A conversation cannot be rendered."""


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        try:
            self._library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._library.backend_tokenizer
        except Exception as error:
            cause = " ".join(str(error).split())
            raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        if chat_template:
            self._library.chat_template = _read_template(chat_template)
            try:
                self.encode_chat([{"role": "user", "content": "Hello"}])
            except ChatError as error:
                raise StartupError(f"--chat-template: {error}") from None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if not self._library.chat_template:
            raise ChatError(
                "this model has no chat template: send a prompt, or set --chat-template"
            )
        try:
            text = self._library.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise ChatError(f"the chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)  # The template writes its own BOS.

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        text: str = self._backend.decode(tokens, not keep_special)
        return text

    def decode_long(self, tokens: list[int], keep_special: bool) -> str:
        """Lets go of the GIL."""
        text: str = self._backend.decode_batch([tokens], not keep_special)[0]
        return text

    @property
    def has_chat_template(self) -> bool:
        return bool(self._library.chat_template)

    def to_json(self) -> str:
        return str(self._backend.to_str())


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is no template and no UTF-8 file: {error}") from None
