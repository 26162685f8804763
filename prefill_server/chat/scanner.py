"""Reads text that arrives in pieces, as if it were all there.

Each method is a generator that yields whenever it needs more text. It waits while the text is
ambiguous, so the result does not depend on how the stream is chunked.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Scan = Generator[None, None, T]
Sink = Callable[[str], object]

NOT_SPACE = re.compile(r"\S")


class Scanner:
    def __init__(self) -> None:
        self.taken: list[str] = []  # what `take` and `skip` consumed, until the parser clears it
        self._buffer, self._position, self._ended = "", 0, False

    def feed(self, text: str, last: bool) -> None:
        self._buffer = self._buffer[self._position :] + text
        self._position, self._ended = 0, last

    def until(self, markers: Sequence[str], sink: Sink, keep_space: bool = False) -> Scan[str]:
        """Passes on the text before the first marker, and returns that marker, if one came.

        The marker is not consumed. Neither is the whitespace before it, unless `keep_space`.
        """
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while True:
            found = pattern.search(self._buffer, self._position)
            if not found and self._ended:
                self._pass_on(self._buffer[self._position :], sink)
                return ""
            end = found.start() if found else self._partial_marker(markers)
            text = self._buffer[self._position : end]
            self._pass_on(text if keep_space else text.rstrip(), sink)
            if found:
                return found[0]
            yield

    def peek(self, literal: str, cut_short: bool = False) -> Scan[bool]:
        """Whether `literal` comes after any whitespace. With `cut_short`, it may be incomplete."""
        while True:
            start = self._next_non_space()
            upcoming = self._buffer[start : start + max(1, len(literal))]
            if self._ended or (
                upcoming and (upcoming == literal or not literal.startswith(upcoming))
            ):
                return upcoming.startswith(literal) or (cut_short and literal.startswith(upcoming))
            yield

    def skip(self, literal: str = "") -> Scan[bool]:
        """Consumes whitespace and `literal`, if that comes next."""
        if found := (yield from self.peek(literal)):
            self.take(self._next_non_space() - self._position + len(literal))
        return found

    def upcoming(self, count: int = 1) -> Scan[str]:
        """The next `count` characters, or fewer at the end. They are not consumed."""
        while self._position + count > len(self._buffer) and not self._ended:
            yield
        return self._buffer[self._position : self._position + count]

    def word(self, stops: str, limit: int) -> Scan[str]:
        """Consumes up to `limit` characters that are not in `stops`."""
        word = ""
        while len(word) < limit and (yield from self.upcoming()) not in stops:
            word += self.take(1)
        return word

    def take_match(self, pattern: re.Pattern[str]) -> str:
        """Consumes what `pattern` matches of the text that has already come."""
        found = pattern.match(self._buffer, self._position)
        return self.take(len(found[0])) if found else ""

    def take(self, count: int) -> str:
        text = self._buffer[self._position : self._position + count]
        self._pass_on(text, self.taken.append)
        return text

    def _pass_on(self, text: str, sink: Sink) -> None:
        if text:
            self._position += len(text)
            sink(text)

    def _partial_marker(self, markers: Sequence[str]) -> int:
        """Where the text's end could be the start of a marker."""
        start = max(self._position, len(self._buffer) - max(map(len, markers), default=0))
        while start < len(self._buffer) and not any(
            marker.startswith(self._buffer[start:]) for marker in markers
        ):
            start += 1
        return start

    def _next_non_space(self) -> int:
        found = NOT_SPACE.search(self._buffer, self._position)
        return found.start() if found else len(self._buffer)
