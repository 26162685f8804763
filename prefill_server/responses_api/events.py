"""An answer as a response object, or as that response's stream events."""

import itertools
import secrets
import time
from typing import Any

from pydantic_core import to_json

from common.server.http_errors import HttpError
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.http_api.blocks import Answer, Block, Json
from prefill_server.http_api.sse import encode_named
from prefill_server.responses_api.schemas import ResponsesBody

ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "model",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "tools",
    "top_p",
    "truncation",
}
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_NAMES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponseEvents:
    def __init__(self, body: ResponsesBody, answer: Answer) -> None:
        """Serializes what a response repeats of its request, which can be large, only once."""
        self._body, self._answer = body, answer
        self._key = secrets.token_hex(16)  # Whoever has the id can read the response.
        self.id, self._numbers = f"resp_{self._key}", itertools.count()
        as_given = body.model_dump(
            include={"text", "tool_choice"}, by_alias=True, exclude_unset=True
        )
        head = {"id": self.id, "object": "response", "created_at": int(time.time())}
        head |= {"background": False, "tool_choice": "auto", "text": {"format": {"type": "text"}}}
        self._head = to_json(head | as_given | body.model_dump(include=ECHOED)).removesuffix(b"}")

    def output(self) -> list[Json]:
        return [self._item(block, is_done=True) for block in self._answer.blocks]

    def whole(self, *, is_stored: bool) -> bytes:
        answer, usage = self._answer, self._answer.last.usage
        return self._response(
            "incomplete" if answer.is_cut_short else "completed",
            store=is_stored,
            output=self.output(),
            incomplete_details={"reason": "max_output_tokens"} if answer.is_cut_short else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            **answer.extensions(self._body),
        )

    def start(self, first: pb.GenerateResponse) -> bytes:
        response = self._response("in_progress", store=self._body.store)
        return self._about("created", response) + self._about("in_progress", response)

    def open(self, block: Block) -> bytes:
        item = self._item(block, is_done=False)
        events = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            events += self._within(block, "response.content_part.added", part=_part(block, ""))
        return events

    def delta(self, block: Block, text: str) -> bytes:
        more: Json = {"logprobs": []} if block.kind == "text" else {}
        return self._within(block, f"{EVENT_NAMES[block.kind]}.delta", delta=text, **more)

    def close(self, block: Block) -> bytes:
        name, text = f"{EVENT_NAMES[block.kind]}.done", block.text
        if block.kind == "call":
            events = self._within(block, name, name=block.name, arguments=text)
        else:
            more: Json = {"logprobs": []} if block.kind == "text" else {}
            events = self._within(block, name, text=text, **more)
            events += self._within(block, "response.content_part.done", part=_part(block, text))
        item = self._item(block, is_done=True)
        return events + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def end(self, response: bytes) -> bytes:
        return self._about("incomplete" if self._answer.is_cut_short else "completed", response)

    def error(self, error: HttpError) -> bytes:
        """OpenAI's clients raise only for an event that also has the `error` of other routes."""
        facts = {"code": error.code, "message": str(error), "param": error.param}
        cause = {"code": "server_error", "message": str(error)}
        failed = self._response("failed", store=False, error=cause)
        return self._event("error", **facts, **error.body()) + self._about("failed", failed)

    def _response(self, status: str, **fields: Any) -> bytes:
        rest: Json = {"status": status, "output": [], "error": None, "incomplete_details": None}
        return b"%b,%b" % (self._head, to_json(rest | {"usage": None} | fields)[1:])

    def _item(self, block: Block, *, is_done: bool) -> Json:
        is_cut = self._answer.is_cut_short and block is self._answer.blocks[-1]
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"type": "function_call", "call_id": block.call_id, "name": block.name}
            return item | call | {"arguments": block.text if is_done else ""}
        content = [_part(block, block.text)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._key[:16]}{block.index:04x}"

    def _about(self, stage: str, response: bytes) -> bytes:
        """An event with the whole response, which is JSON already."""
        event = self._event(f"response.{stage}").removesuffix(b"}\n\n")
        return b'%b,"response":%b}\n\n' % (event, response)

    def _within(self, block: Block, event: str, /, **fields: Any) -> bytes:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return self._event(event, **place, **part, **fields)

    def _event(self, event: str, /, **fields: Any) -> bytes:
        return encode_named(event, sequence_number=next(self._numbers), **fields)


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
