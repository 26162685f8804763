"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Callable, Sequence

UNFINISHED = "\ufffd"  # what a tokenizer makes of a character whose bytes are not all there yet
MAX_CONTEXT_TOKENS = 8
MAX_WINDOW_TOKENS = 32
MAX_UNFINISHED_BYTES = 3


class Detokenizer:
    """A token's text depends on the one before it (SentencePiece drops a leading space), so each
    is decoded after some context, whose own text is then cut off."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        self._window: list[int] = []
        self._context = 0  # leading tokens of the window
        self._given = 0  # characters of the window's text that are not new
        for count in range(1, MAX_CONTEXT_TOKENS + 1):
            if self._restart(prompt[-count:]):
                break

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(UNFINISHED)
        new, self._given = settled[self._given :], max(self._given, len(settled))
        if settled == text and self._restart(self._window[self._context :]):
            return new
        if len(self._window) <= MAX_WINDOW_TOKENS:
            return new
        # Special tokens or invalid bytes give it no place to restart, and each next token would
        # cost more than the last.
        if settled == text and not new:
            self._window.pop()
            return ""
        return new + self._shorten(text[self._given :])

    def _shorten(self, withheld: str) -> str:
        """Returns what of the withheld text can no longer be the start of a character."""
        self._window, self._context = self._window[-MAX_CONTEXT_TOKENS:], 0
        text = self._decode(self._window)
        kept = min(len(withheld), len(text), MAX_UNFINISHED_BYTES)
        self._given = len(text) - kept
        return withheld[: len(withheld) - kept]

    def _restart(self, context: list[int]) -> bool:
        text = self._decode(context)
        if not text or text.startswith(UNFINISHED) or text.endswith(UNFINISHED):
            return False
        self._window, self._context, self._given = context, len(context), len(text)
        return True


class StopStrings:
    """Holds back text for as long as it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self.matched = False
        self.held = ""
        self._stops, self._keep_match = stops, keep_match

    def add(self, new: str) -> str:
        """Returns the text that is now safe to send."""
        if not self._stops:
            return new
        text = self.held + new
        if found := [(at + len(s), at) for s in self._stops if (at := text.find(s)) >= 0]:
            # The one that ends first, so that the cut does not depend on where tokens end.
            self.matched, self.held = True, ""
            end, start = min(found)
            return text[: end if self._keep_match else start]
        safe = 0
        while not any(stop.startswith(text[safe:]) for stop in self._stops):
            safe += 1
        self.held = text[safe:]
        return text[:safe]
