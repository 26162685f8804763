"""Converts the body of `/v1/responses` to a `GenerateRequest`, by way of OpenAI's chat."""

from collections.abc import Iterable
from typing import Any

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas as openai
from prefill_server.openai_api import to_proto
from prefill_server.responses_api import schemas

Json = dict[str, Any]


def generate_request(
    body: schemas.ResponsesBody, messages: list[Json], request_id: str
) -> pb.GenerateRequest:
    """`messages` is the whole conversation, without the instructions."""
    if "message.output_text.logprobs" in body.include:
        raise invalid_field("include: logprobs come only from /v1/chat/completions")
    if not messages:
        raise invalid_field("input is required")
    if (form := body.text.format).type != "text":
        body.response_format = openai.ResponseFormat.of_schema(form.definition)
    if body.max_output_tokens is not None:
        body.max_tokens = body.max_output_tokens
    instructions = [{"role": "system", "content": body.instructions}] * bool(body.instructions)
    conversation = {
        "messages": instructions + messages,
        "tools": [{"function": vars(tool)} for tool in body.tools],
        "tool_choice": _tool_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    request = to_proto.generate_request(body, request_id)
    to_proto.write_chat(openai.Conversation.checked(conversation), request.chat)
    request.chat.separate_reasoning = True
    return request


def chat_messages(items: Iterable[schemas.Item]) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items, but one message."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            output = list(map(_part, item.output))
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": output})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": list(map(_part, item.content))})
        elif item.type != "reasoning" or item.content or item.summary:
            if not (messages and _continues(messages[-1], item)):
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_turn(messages[-1], item)
    return messages


def _continues(message: Json, item: schemas.Item) -> bool:
    if message["role"] != "assistant":
        return False
    if item.type == "reasoning":
        return not (message["content"] or message["tool_calls"] or "reasoning" in message)
    return item.type == "function_call" or bool(message["tool_calls"]) or not message["content"]


def _add_to_turn(message: Json, item: schemas.Item) -> None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
    elif item.type == "reasoning":
        message["reasoning"] = "\n".join(part.text for part in item.content or item.summary)
    else:
        message["content"] += map(_part, item.content)


def _part(part: schemas.Part) -> Any:
    if part.type == "input_image":
        return {"type": "image_url", "image_url": part.image_url}
    return part.text or part.refusal


def _tool_choice(choice: str | schemas.ToolChoice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "function":
        return {"function": {"name": choice.name}}
    tools = [{"function": {"name": tool.name}} for tool in choice.tools]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
