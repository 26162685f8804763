"""Stop-string matching on a choice's text, as it is generated."""

import copy
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from prefill_server.chat import harmony
from prefill_server.chat.tool_formats import END_THINK, THINK

# A scanner marks each character as text, or as the first or a later one of a hidden token.
TEXT, TOKEN_START, TOKEN_REST = "t", "<", "-"


class _Match(NamedTuple):
    """The greatest match ends first, and is the longest of those that end there."""

    text_after: int  # characters of text after the match
    text_since: int  # characters of text in and after the match
    stop: str


class _Scanner:
    """Keeps the longest end of a stream that is the start of a stop string.

    A character costs one `endswith` when it comes and one bisection when it is dropped.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(sorted(stops))
        self._tail = self._marks = ""

    @property
    def text_held(self) -> int:
        return self._marks.count(TEXT)

    def add(self, new: str, hidden: str = "") -> _Match | None:
        first_end = len(self._tail) + 1
        self._tail += new + hidden
        self._marks += TEXT * len(new) + (hidden and TOKEN_START.ljust(len(hidden), TOKEN_REST))
        for end in range(first_end, len(self._tail) + 1):
            if self._tail.endswith(self._stops, 0, end) and (
                match := max(self._matches(end), default=None)
            ):
                return match
        start = self._first_possible_start()
        self._tail, self._marks = self._tail[start:], self._marks[start:]
        return None

    def _matches(self, end: int) -> Iterator[_Match]:
        """A match may not begin or end inside a hidden token."""
        marks = self._marks
        if marks.startswith(TOKEN_REST, end):
            return
        for stop in self._stops:
            if self._tail.endswith(stop, 0, end) and marks[end - len(stop)] != TOKEN_REST:
                yield _Match(marks.count(TEXT, end), marks.count(TEXT, end - len(stop)), stop)

    def _first_possible_start(self) -> int:
        tail, stops, last = self._tail, self._stops, len(self._stops) - 1
        for start in range(len(tail)):
            rest = tail[start:]
            if stops[bisect_left(stops, rest, 0, last)].startswith(rest):
                return start
        return len(tail)


class StopStrings:
    """Holds back text for as long as it may be the start of a stop string.

    A stop string matches the text, or the text with its hidden special tokens spelled out.
    """

    def __init__(self, stops: Iterable[str], keep_match: bool = False) -> None:
        self.matched = ""  # the stop string
        self.held = ""
        self._stops, self._keep_match = tuple(stops), keep_match
        self._plain = _Scanner(self._stops)
        self._spelled_out: _Scanner | None = None  # the same as `_plain` until a token is hidden

    def add(self, new: str, hidden: str = "") -> str:
        """Returns the text that is now safe to send. `hidden` is a special token after `new`."""
        if not self._stops:
            return new
        if hidden and not self._spelled_out:
            self._spelled_out = copy.copy(self._plain)
        text, matches, held = self.held + new, [self._plain.add(new)], self._plain.text_held
        if self._spelled_out:
            matches.append(self._spelled_out.add(new, hidden))
            held = max(held, self._spelled_out.text_held)
        if match := max(filter(None, matches), default=None):
            self.matched, self.held = match.stop, ""
            return text[: len(text) - match.text_since] + (match.stop if self._keep_match else "")
        self.held = text[len(text) - held :]
        return text[: len(text) - held]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


class AnswerStops:
    """Applies stop strings to the answer, and lets a leading `<think>` section pass.

    It finds that section as `OutputParser` does. Only a stop string that contains `</think>`, and
    so asks for the reasoning alone, applies within it. With Harmony's `channels`, all that comes
    before the final message's text passes.
    """

    def __init__(
        self,
        stops: Iterable[str],
        *,
        keep_match: bool = False,
        thinking: Literal["no", "may", "begun"] = "no",
        channels: bool = False,
    ) -> None:
        self._openers: tuple[str, ...] = (THINK,)
        self._closers = [END_THINK]  # They come one after another.
        if channels:
            self._openers, self._closers = harmony.OPENERS, [harmony.FINAL, harmony.MESSAGE]
            thinking = "may"
        self._stops = tuple(stops)
        self.has_any = bool(self._stops)
        self._answer = StopStrings(self._stops, keep_match)
        self._reasoning = StopStrings((it for it in self._stops if END_THINK in it), keep_match)
        # "may": `<think>` may still come. "ended": in the whitespace after `</think>`.
        self._thinking: Literal["no", "may", "begun", "ended"] = thinking if self._stops else "no"
        self._marker_start = ""  # the last characters, which may begin the awaited marker
        self._undecided = ""  # held until it is known whether the output opens with `<think>`

    @property
    def matched(self) -> str:
        return self._answer.matched or self._reasoning.matched

    def add(self, new: str, hidden: str = "") -> str:
        """Returns the text that is now safe to send. `hidden` is a special token after `new`."""
        if self._thinking == "no":
            return self._answer.add(new, hidden)
        answer_length = self._advance(new)
        text, self._undecided = self._undecided + new, ""
        if self._thinking == "may":
            if not (hidden and any(hidden in stop for stop in self._stops)):
                self._undecided = text
                return ""
            self._thinking = "no"
        if self._thinking != "no":
            return self._reasoning.add(text, hidden)
        answer_start = len(text) - answer_length if answer_length else 0
        reasoning = self._reasoning.add(text[:answer_start])
        if self._reasoning.matched:
            return reasoning
        return reasoning + self._reasoning.flush() + self._answer.add(text[answer_start:], hidden)

    def skip(self, new: str) -> None:
        """Takes note of text that no stop string may end, because it is within `min_tokens`."""
        if self._thinking != "no":
            self._advance(new)

    def flush(self) -> str:
        """Returns all held text, at the end of the output. That can still reveal a match."""
        return self._reasoning.flush() + self._answer.add(self._undecided) + self._answer.flush()

    def _advance(self, new: str) -> int:
        """If the reasoning gives way to the answer within `new`, returns the answer's length."""
        text = self._marker_start + new
        if self._thinking == "may":
            text = self._marker_start = text.lstrip()
            if text.startswith(self._openers):
                self._thinking = "begun"
            elif not any(opener.startswith(text) for opener in self._openers):
                self._thinking = "no"
        while self._thinking == "begun":
            self._marker_start = text[1 - len(closer := self._closers[0]) :]
            _, found, text = text.partition(closer)
            if not found:
                break
            self._marker_start, self._closers = "", self._closers[1:]
            self._thinking = "begun" if self._closers else "ended"
        if self._thinking == "ended" and (answer := text.lstrip()):
            self._thinking = "no"
            return len(answer)
        return 0
