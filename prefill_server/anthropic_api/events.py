"""An answer as an Anthropic message, or as that message's stream events."""

import contextlib

from pydantic_core import from_json

from common.server.http_errors import HttpError
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.anthropic_api.schemas import MessagesBody
from prefill_server.http_api.blocks import Answer, Block, Json
from prefill_server.http_api.sse import encode_named

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {pb.FINISH_REASON_LENGTH: "max_tokens", pb.FINISH_REASON_TOOL_CALLS: "tool_use"}


class MessageEvents:
    def __init__(self, body: MessagesBody, answer: Answer, request_id: str) -> None:
        self._body, self._answer = body, answer
        self._head = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
        }

    def whole(self) -> Json:
        answer = self._answer
        content = [_content(block, block.text) for block in answer.blocks]
        message = self._head | {"content": content, "usage": _usage(answer.last.usage)}
        return message | self._ending() | answer.extensions(self._body)

    def start(self, first: pb.GenerateResponse) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return encode_named(
            "message_start", message=self._head | empty | {"usage": _usage(first.usage)}
        )

    def open(self, block: Block) -> bytes:
        return encode_named(
            "content_block_start", index=block.index, content_block=_content(block, "")
        )

    def delta(self, block: Block, text: str) -> bytes:
        kind, field = DELTAS[block.kind]
        return encode_named(
            "content_block_delta", index=block.index, delta={"type": kind, field: text}
        )

    def close(self, block: Block) -> bytes:
        return encode_named("content_block_stop", index=block.index)

    def end(self) -> bytes:
        usage, more = _usage(self._answer.last.usage), self._answer.extensions(self._body)
        delta = encode_named("message_delta", delta=self._ending(), usage=usage, **more)
        return delta + encode_named("message_stop")

    def error(self, error: HttpError) -> bytes:
        return encode_named("error", error=error.anthropic_body()["error"])

    def _ending(self) -> Json:
        last = self._answer.last
        default = "stop_sequence" if last.stop_string else "end_turn"
        reason = STOP_REASONS.get(last.finish_reason, default)
        sequence = last.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _content(block: Block, text: str) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _input(arguments: str) -> Json:
    """It must be an object, even if `max_tokens` cut the JSON short or the model broke it."""
    with contextlib.suppress(ValueError):
        value = from_json(arguments or "{}", allow_partial="trailing-strings", allow_inf_nan=False)
        if isinstance(value, dict):
            return value
    return {"arguments": arguments}


def _usage(usage: pb.Usage) -> Json:
    """Anthropic's `input_tokens` leaves the cached tokens out."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
