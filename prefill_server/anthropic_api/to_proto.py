"""Converts the bodies of `/v1/messages` to protobuf messages, by way of OpenAI's chat."""

import re
from collections.abc import Iterator
from typing import Any

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.anthropic_api import schemas
from prefill_server.openai_api import schemas as openai
from prefill_server.openai_api import to_proto

Json = dict[str, Any]

TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
ONLY_FROM = {"tool_result": "user", "tool_use": "assistant", "thinking": "assistant"}
# Claude Code's billing header differs in every request, and would defeat the prefix cache.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header.*\n?")
ERROR_MARK = "The tool failed:"  # Chat templates have no place for `is_error`.


def generate_request(body: schemas.MessagesBody, request_id: str) -> pb.GenerateRequest:
    body.stop = [*body.stop, *body.stop_sequences]
    if form := body.output_config.format or body.output_format:
        body.response_format = openai.ResponseFormat.of_schema(form.definition)
    request = to_proto.generate_request(body, request_id)
    to_proto.write_chat(_conversation(body), request.chat)
    request.chat.separate_reasoning = True
    request.running_usage = body.stream  # The first event has the prompt's tokens.
    return request


def tokenize_request(body: schemas.CountTokensBody) -> pb.TokenizeRequest:
    to_proto.write_chat(_conversation(body), (request := pb.TokenizeRequest()).chat)
    return request


def _conversation(body: schemas.CountTokensBody) -> openai.Conversation:
    choice, (*turns, last) = body.tool_choice, body.messages
    if last.role != "assistant" or any(it.text or it.type != "text" for it in last.content):
        turns.append(last)
    for part in body.system:
        part.text = BILLING_HEADER.sub("", part.text)
    system = [part for part in body.system if part.text or part.source]
    messages = [{"role": "system", "content": list(map(_part, system))}] * bool(system)
    messages += (it for message in turns for it in _chat_messages(message))
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    functions = (
        {"name": it.name, "description": it.description, "parameters": it.input_schema}
        for it in body.tools
    )
    is_prefilled = last.role == "assistant" and any(it.text for it in last.content[-1:])
    return openai.Conversation.checked(
        {
            "messages": messages,
            "tools": [{"function": function} for function in functions],
            "tool_choice": TOOL_CHOICES.get(choice.type) or {"function": {"name": choice.name}},
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": body.output_config.effort,
            "chat_template_kwargs": thinking | body.chat_template_kwargs,
            "continue_final_message": is_prefilled,
        }
    )


def _chat_messages(message: schemas.Message) -> Iterator[Json]:
    """Each tool result is a message of its own, before the rest of the user's turn."""
    parts, calls, thoughts, has_results = [], [], [], False
    for block in message.content:
        if (role := ONLY_FROM.get(block.type, message.role)) != message.role:
            raise invalid_field(f"a {block.type} block must be in a message with the role {role}")
        match block.type:
            case "tool_result":
                content = [ERROR_MARK] * block.is_error + [*map(_part, block.content)]
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
                has_results = True
            case "tool_use":
                function = {"name": block.name, "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            case "thinking":
                thoughts.append(block.thinking)
            case "text" | "image":
                parts.append(_part(block))
    if parts or not has_results:
        reasoning = "\n".join(thoughts)
        yield {"role": message.role, "content": parts, "tool_calls": calls, "reasoning": reasoning}


def _part(part: schemas.Part) -> Any:
    if part.type == "text" or not (source := part.source):
        return part.text
    url = source.url if source.type == "url" else f"data:;base64,{source.data}"
    return {"type": "image_url", "image_url": url}
