"""Text and JSONL files, a line at a time. They may have any Unicode encoding and line ending."""

import io
import json
from collections.abc import Iterator
from typing import IO, Any

# JSON allows these characters in a string, but terminals obey them or readers split lines at them.
ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def encode_line(fields: dict[str, Any]) -> bytes:
    text = json.dumps(fields, ensure_ascii=False)
    # A lone surrogate in an echoed id is written back as the JSON escape that the input had.
    return f"{text.translate(ESCAPES)}\n".encode(errors="backslashreplace")


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yields the non-blank lines. Only CR and LF end a line, since JSON strings may hold U+2028.

    Invalid UTF-8 is decoded to surrogates, so that it fails one line and not the whole file.
    """
    source: Any = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
    text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "surrogateescape")
    try:
        for number, line in enumerate(text, 1):
            # Concatenated files have a byte-order mark at the start of each part.
            if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                yield number, line
    finally:
        if not text.closed:  # Detach the wrappers, or they would close the caller's stream.
            text.detach()
            if source is not stream:
                source.detach()


def json_object(line: str) -> dict[str, Any]:
    """Parses one line. Raises `ValueError`, with a message to print after the line's number."""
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
