"""The lines that `kvrelay generate --input` writes."""

import math
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from cli.lines import encode_line
from kvrelay.completion import Completion
from kvrelay.v1.errors_pb2 import ERROR_REASON_INVALID_FIELD, ErrorReason

FORMAT_VERSION = 1

Record = dict[str, Any]


def answer(completion: Completion, with_stages: bool) -> Record:
    record = {
        "choices": [_choice(vars(choice)) for choice in completion.choices],
        "usage": _plain(completion.usage),
        # Proto JSON writes a 64-bit integer as a string; keep `transferred_bytes` a number.
        "route": _plain(completion.route)
        | {"transferred_bytes": completion.route.transferred_bytes},
        "request_id": completion.request_id,
        "seed": completion.seed,
        "weights_version": completion.weights_version,
    }
    if completion.prompt_logprobs:
        record["prompt_logprobs"] = _plain(completion.prompt_logprobs)
    if with_stages:
        record["stages"] = _plain(completion.stages)
    return record


def failure(
    message: str, code: str = "INVALID_ARGUMENT", reason: int = ERROR_REASON_INVALID_FIELD
) -> Record:
    return {"error": {"code": code, "reason": ErrorReason.Name(reason), "message": message}}


def encode(line: int, record: Record) -> bytes:
    return encode_line({"version": FORMAT_VERSION, "line": line} | record)


def _choice(fields: dict[str, Any]) -> Record:
    return {
        name: _plain(value)
        for name, value in fields.items()
        if name in ("text", "token_ids") or value not in (None, "", [])
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return MessageToDict(
            value, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
