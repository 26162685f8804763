"""Reads text and JSONL files a line at a time, however an editor saved them."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. Only CR and LF end one, since JSON strings may hold U+2028.

    Bytes that are not UTF-8 come as surrogates, so that they spoil one line and not the file.
    """
    source: Any = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            # Files that were joined have a byte-order mark at each joint.
            if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                yield number, line
    finally:
        if not text.closed:  # The stream stays the caller's to close.
            text.detach()
            if source is not stream:
                source.detach()


def json_object(line: str) -> dict[str, Any]:
    """Raises `ValueError`, with a message that can follow the line's number."""
    try:
        line.encode()
        value = json.loads(line)
    except UnicodeError:
        raise ValueError("it is not valid UTF-8") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"it is not JSON ({cause} at column {error.colno})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object; write one object a line")
    return value
