"""Parses a request's body, within limits on what it holds."""

import json
from typing import Any

from pydantic_core import from_json

from common.server.http_errors import HttpError
from prefill_server.input.json_size import JsonSize

MAX_VALUES = 1 << 21  # mostly token ids
MAX_STRINGS = 1 << 18
MAX_CONTAINERS = 1 << 17
MAX_DEPTH = 200  # as in `from_json`
MAX_VALUES_AT_ONCE = 1 << 16  # that are parsed without letting another thread run


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    size, body = JsonSize(), body[3:] if body.startswith(b"\xef\xbb\xbf") else body
    if len(body) > MAX_VALUES_AT_ONCE:
        size.add(body)
        _check(size)
    try:
        value = _parse_in_steps(body) if size.values > MAX_VALUES_AT_ONCE else from_json(body)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise HttpError(400, "invalid_json", "the body must be a JSON object")
    return value


def _check(size: JsonSize) -> None:
    for count, limit, name in (
        (size.containers, MAX_CONTAINERS, "arrays and objects"),
        (size.strings, MAX_STRINGS, "strings and keys"),
        (size.values, MAX_VALUES, "values"),
    ):
        if count > limit:
            message = f"the body has {count:,} {name}, and the limit is {limit:,}"
            raise HttpError(400, "invalid_json", message)


def _parse_in_steps(body: bytes | bytearray) -> Any:
    """Slower than `from_json`, but each call of a hook lets the event loop take the GIL."""
    value = json.loads(
        body.decode(),
        parse_int=lambda text: int(text),
        parse_float=lambda text: float(text),
        object_hook=lambda value: value,
    )
    _check_depth_and_text(value, depth=0)
    return value


def _check_depth_and_text(value: Any, depth: int) -> None:
    """Raises `ValueError` for what `from_json` refuses but `json.loads` accepts."""
    if isinstance(value, str):
        value.encode()  # fails on half a surrogate pair
    elif isinstance(value, (list, dict)):
        if depth > MAX_DEPTH:
            raise ValueError(f"it nests over {MAX_DEPTH} levels deep")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if type(item) is not int:
                _check_depth_and_text(item, depth + 1)
