"""Escapes text from users and models, so that it cannot forge log lines or drive a terminal."""

import re

# Control characters, line separators, changes of text direction, and surrogates.
_UNSAFE_IN_A_LINE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Control characters, except tabs and line endings.
_UNSAFE_ON_A_TERMINAL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def escape_line(text: str) -> str:
    """`text` on one line, with unsafe characters written as Python writes them in a string."""
    return _UNSAFE_IN_A_LINE.sub(_escape, text)


def escape_controls(text: str) -> str:
    """Like `escape_line`, but keeps the layout of `text`."""
    return _UNSAFE_ON_A_TERMINAL.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]
