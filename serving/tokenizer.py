"""Text and conversations to token ids, as transformers does it."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from common.errors import StartupError

BYTE_OF_MARK = {mark: byte for byte, mark in bytes_to_unicode().items()}
_PARAMETERS = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
NOT_VARIABLES = {*_PARAMETERS, "messages", "conversations"} - {"documents"}


class ChatError(Exception):
    """A conversation cannot be rendered."""


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(
        self, folder: Path, chat_template: str | None = None, wants_parts: bool = False
    ) -> None:
        self.wants_parts = wants_parts  # The template reads each message as a list of parts.
        try:
            self._library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._library.backend_tokenizer
        except Exception as error:
            cause = " ".join(str(error).split())
            raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.special = frozenset(number for number, token in added.items() if token.special)
        self.bytes_of = functools.cache(self._bytes_of)
        if chat_template:
            self._library.chat_template = _read_template(chat_template)
            try:
                hello = [{"type": "text", "text": "Hello"}] if wants_parts else "Hello"
                self.render_chat([{"role": "user", "content": hello}])
            except ChatError as error:
                raise StartupError(f"--chat-template: {error}") from None
        self.chat_template = str(self._library.chat_template or "")  # all, if it has several

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call is the one that lets go of the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        new_turn: bool = True,
        continued: bool = False,
    ) -> str:
        """The text has its own BOS, so encode it without special tokens."""
        if not self._library.chat_template:
            raise ChatError(
                "this model has no chat template: send a prompt, or set --chat-template"
            )
        if taken := NOT_VARIABLES & set(variables or ()):  # One would run a caller's own template.
            raise ChatError(f"{min(taken)} cannot be set as a variable of the template")
        try:
            text: str = self._library.apply_chat_template(
                messages,
                tools=list(tools) or None,
                add_generation_prompt=new_turn,
                continue_final_message=continued,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # A template is a program, and fails as any other does.
            raise ChatError(f"the chat template failed: {error}") from None
        return text

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        text: str = self._backend.decode(tokens, not keep_special)
        return text

    def decoder_showing(self, markers: Iterable[str]) -> Callable[[list[int]], str]:
        """Leaves out the special tokens, but for these."""
        hidden = self.special - {self.added.get(marker) for marker in markers}
        return lambda tokens: self.decode([it for it in tokens if it not in hidden], True)

    def decode_long(self, tokens: list[int], keep_special: bool) -> str:
        """Lets go of the GIL."""
        text: str = self._backend.decode_batch([tokens], not keep_special)[0]
        return text

    def names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._backend.id_to_token(token) or "" for token in tokens]

    def _bytes_of(self, token: int) -> bytes:
        """What it adds within a text, which may be part of a character."""
        before = self.encode("a", add_special_tokens=False)
        text = self.decode([*before, token], True)[len(self.decode(before, True)) :]
        if "\ufffd" in text:
            (piece,) = self.names([token])
            if byte := re.fullmatch("<0x(..)>", piece):
                return bytes.fromhex(byte[1])
            if set(piece) <= BYTE_OF_MARK.keys():
                return bytes(BYTE_OF_MARK[mark] for mark in piece)
        return text.encode()

    def to_json(self) -> str:
        return str(self._backend.to_str())


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"--chat-template is no template and no UTF-8 file: {error}") from None
