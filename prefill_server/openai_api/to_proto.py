"""Converts OpenAI request bodies to protobuf messages."""

import json
from typing import Any

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import data_url, schemas
from prefill_server.request_ids import MAX_ID_CHARACTERS

# Fields that have the same name in a request body and in `pb.Sampling`.
COPIED_FIELDS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "n",
    "min_tokens",
    "ignore_eos",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "length_penalty",
    "logit_bias",
    "stop_token_ids",
    "allowed_token_ids",
    "bad_words",
)
NO_SEED = -1  # as in vLLM and llama.cpp
TOOL_CHOICES = {"none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


def chat_request(body: schemas.ChatBody, request_id: str) -> pb.GenerateRequest:
    request = generate_request(body, request_id)
    write_chat(body, request.chat)
    request.chat.separate_reasoning = body.separate_reasoning
    if body.max_completion_tokens is not None:
        request.sampling.max_tokens = body.max_completion_tokens
    if body.logprobs:
        request.sampling.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise invalid_field("top_logprobs needs logprobs to be true")
    return request


def completion_request(body: schemas.CompletionBody, request_id: str) -> pb.GenerateRequest:
    """What all the prompts of a batch share: it has no prompt yet."""
    request = generate_request(body, request_id)
    if body.logprobs is not None:
        request.sampling.logprobs = body.logprobs
        if body.echo:
            request.sampling.prompt_logprobs.top = max(body.logprobs, body.prompt_logprobs or 0)
    return request


def tokenize_request(body: schemas.TokenizeBody) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest(prompt=body.prompt, add_special_tokens=body.add_special_tokens)
    if body.messages:
        write_chat(body, request.chat)
    return request


def write_chat(body: schemas.Conversation, result: pb.Chat) -> None:
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    result.single_tool_call = not body.parallel_tool_calls
    result.template_kwargs = _json(effort | body.chat_template_kwargs)
    for message in body.messages:
        _write_message(message, result.messages.add())
    tools, choice = body.tools, body.tool_choice
    if isinstance(choice, schemas.AllowedToolsChoice):
        tools, choice = _allowed(tools, choice.allowed_tools), choice.allowed_tools.mode
    for function in (tool.function for tool in tools):
        schema = _json(function.parameters)
        result.tools.add(name=function.name, description=function.description, parameters=schema)
    if isinstance(choice, str):
        result.tool_choice = TOOL_CHOICES.get(choice, pb.TOOL_CHOICE_UNSPECIFIED)
    else:
        result.tool_choice, result.required_tool = pb.TOOL_CHOICE_REQUIRED, choice.function.name
    if body.continue_final_message:
        result.ending = pb.CHAT_ENDING_CONTINUE
    elif not body.add_generation_prompt:
        result.ending = pb.CHAT_ENDING_CLOSED


def _allowed(tools: list[schemas.Tool], allowed: schemas.AllowedTools) -> list[schemas.Tool]:
    """The others are left out of the prompt, since nothing else constrains an optional call."""
    names = {tool.function.name for tool in allowed.tools}
    if unknown := names - {tool.function.name for tool in tools}:
        quoted = min(unknown)[: schemas.MAX_QUOTED_CHARACTERS]
        raise invalid_field(f"the allowed tool {quoted!r} is not in tools")
    return [tool for tool in tools if tool.function.name in names]


def _write_message(message: schemas.Message, result: pb.ChatMessage) -> None:
    """Writes in place, since each nested constructor would copy a long text again."""
    result.role, result.name, result.tool_call_id = message.role, message.name, message.tool_call_id
    result.reasoning = message.reasoning_content or message.reasoning
    for part in message.content:
        if part.type == "image_url":
            url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
            result.parts.add(image=data_url.decode(url))
        else:
            result.parts.add(text=part.text or part.refusal)
    if message.refusal:
        result.parts.add(text=message.refusal)
    for call in message.tool_calls:
        arguments = _json(call.function.arguments)
        result.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)


def generate_request(body: schemas.GenerationBody, request_id: str) -> pb.GenerateRequest:
    """All but the input."""
    sampling = pb.Sampling(
        **{name: getattr(body, name) for name in COPIED_FIELDS},
        **_grammar(body),
        stop=filter(None, body.stop),
        keep_stop=body.include_stop_str_in_output or body.no_stop_trim,
        keep_special_tokens=not body.skip_special_tokens,
    )
    if body.seed is not None and body.seed != NO_SEED:
        sampling.seed = (body.seed + 2**63) % 2**64 - 2**63
    if body.top_p == 0:  # OpenAI treats this as greedy decoding.
        sampling.top_p, sampling.top_k = 1, 1
    if body.prompt_logprobs is not None:
        sampling.prompt_logprobs.top = body.prompt_logprobs
    if body.use_beam_search:
        if (width := body.best_of or body.n) < 2:
            raise invalid_field("use_beam_search needs n or best_of to be 2 or more")
        sampling.beam_width = width
    elif body.best_of not in (None, body.n):
        raise invalid_field("best_of must equal n, unless use_beam_search is true")
    return pb.GenerateRequest(
        request_id=request_id,
        sampling=sampling,
        whole=not body.stream,
        priority=body.priority,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        cache_salt=body.cache_salt,
        weights_version=body.weights_version,
        routing_key=body.prompt_cache_key[:MAX_ID_CHARACTERS],
    )


def _grammar(body: schemas.GenerationBody) -> dict[str, Any]:
    response_format, structured = body.response_format, body.structured_outputs
    json_schemas = [body.guided_json, structured.json_schema, body.json_schema]
    if response_format and response_format.type == "json_schema":
        if not response_format.json_schema:
            raise invalid_field("response_format.json_schema is required for that type")
        json_schemas.append(response_format.json_schema.definition)
    if response_format and response_format.type == "json_object":
        json_schemas.append(response_format.definition)
    elif structured.json_object:
        json_schemas.append({"type": "object"})
    candidates: dict[str, list[Any]] = {
        "json_schema": [_json(schema) for schema in json_schemas if schema is not None],
        "regex": [body.guided_regex, structured.regex, body.regex],
        "grammar": [body.guided_grammar, structured.grammar, body.ebnf, body.grammar],
        "one_of": [body.guided_choice, structured.choice],
    }
    constraints = [
        (kind, value) for kind, values in candidates.items() for value in values if value
    ]
    if len(constraints) > 1:
        raise invalid_field(
            "set only one of response_format, structured_outputs, guided_*, json_schema, regex, "
            "ebnf and grammar"
        )
    return dict(constraints)


def _json(value: str | schemas.Schema) -> str:
    if isinstance(value, str):
        return value
    # Unlike `dumps`, `iterencode` is Python code, so other threads run during a large value.
    return "".join(json.JSONEncoder(ensure_ascii=False).iterencode(value))
