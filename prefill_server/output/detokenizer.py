"""Incremental detokenization."""

from collections.abc import Callable

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to
MAX_CONTEXT_TOKENS = 8
MAX_WINDOW_TOKENS = 32
MAX_UNFINISHED_BYTES = 3

# By token: its text after a whole character, and the length of its text when decoded alone.
KnownTexts = dict[int, tuple[str, int]]


class Detokenizer:
    """Decodes each token after a few tokens of context, and strips the context's text.

    A token's text depends on its predecessor: SentencePiece drops a leading space. Most tokens
    are whole characters, and after their first use they are only looked up.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], prompt: list[int], known: KnownTexts | None = None
    ) -> None:
        """`known` is shared by all requests. It needs a decoder that is context-free."""
        self._decode, self._known = decode, known
        self._window: list[int] = []
        self._context_tokens = 0  # the window's leading tokens that are only context
        self._read_offset = 0  # its leading characters that are context or already returned
        for count in range(1, MAX_CONTEXT_TOKENS + 1):
            if self._restart(prompt[-count:]):
                break

    def add(self, token: int) -> str:
        known = self._known if len(self._window) == self._context_tokens > 0 else None
        if known is not None and (found := known.get(token)):
            self._window, self._context_tokens = [token], 1
            new, self._read_offset = found
            return new
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(REPLACEMENT_CHARACTER)
        new, self._read_offset = settled[self._read_offset :], max(self._read_offset, len(settled))
        if settled == text and self._restart(self._window[self._context_tokens :]):
            if known is not None:
                known[token] = new, self._read_offset
            return new
        if len(self._window) <= MAX_WINDOW_TOKENS:
            return new
        # A run of special tokens or invalid bytes has no point at which to restart the window.
        # Bound the window, or each token would take longer to decode than the last.
        if settled == text and not new:
            self._window.pop()
            return ""
        return new + self._shorten(text[self._read_offset :])

    def _shorten(self, withheld: str) -> str:
        """Shrinks the window. Returns the withheld text that can no longer start a character."""
        self._window, self._context_tokens = self._window[-MAX_CONTEXT_TOKENS:], 0
        text = self._decode(self._window)
        kept = min(len(withheld), len(text), MAX_UNFINISHED_BYTES)
        self._read_offset = len(text) - kept
        return withheld[: len(withheld) - kept]

    def _restart(self, context: list[int]) -> bool:
        text = self._decode(context)
        if (
            not text
            or text.startswith(REPLACEMENT_CHARACTER)
            or text.endswith(REPLACEMENT_CHARACTER)
        ):
            return False
        self._window, self._context_tokens, self._read_offset = context, len(context), len(text)
        return True
