"""A request's body, as the protocol's messages."""

import base64
import json
from typing import Any

from common.errors import invalid_field
from kvrelay.fields import input_fields
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas
from prefill_server.registry import MAX_ID_CHARACTERS

SAME_NAMES = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "n", "min_tokens", "ignore_eos"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "length_penalty"),
    *("logit_bias", "stop_token_ids"),
)
TOOL_CHOICES = {"none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}


def chat_request(body: schemas.ChatBody, request_id: str) -> pb.GenerateRequest:
    request = _request(body, request_id, chat=chat(body))
    request.chat.separate_reasoning = body.separate_reasoning
    if body.max_completion_tokens is not None:
        request.sampling.max_tokens = body.max_completion_tokens
    if body.logprobs:
        request.sampling.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise invalid_field("top_logprobs needs logprobs to be true")
    return request


def completion_request(
    body: schemas.CompletionBody, request_id: str, prompt: str | list[int]
) -> pb.GenerateRequest:
    request = _request(body, request_id, **input_fields(prompt))
    if body.logprobs is not None:
        request.sampling.logprobs = body.logprobs
        if body.echo:
            request.sampling.prompt_logprobs.top = max(body.logprobs, body.prompt_logprobs or 0)
    return request


def chat(body: schemas.Conversation) -> pb.Chat:
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    result = pb.Chat(
        messages=map(_message, body.messages),
        single_tool_call=not body.parallel_tool_calls,
        template_kwargs=_json(effort | body.chat_template_kwargs),
    )
    for function in (tool.function for tool in body.tools):
        schema = _json(function.parameters)
        result.tools.add(name=function.name, description=function.description, parameters=schema)
    if isinstance(body.tool_choice, str):
        result.tool_choice = TOOL_CHOICES.get(body.tool_choice, pb.TOOL_CHOICE_UNSPECIFIED)
    else:
        result.tool_choice = pb.TOOL_CHOICE_REQUIRED
        result.required_tool = body.tool_choice.function.name
    if body.continue_final_message:
        result.ending = pb.CHAT_ENDING_CONTINUE
    elif not body.add_generation_prompt:
        result.ending = pb.CHAT_ENDING_CLOSED
    return result


def _message(given: schemas.Message) -> pb.ChatMessage:
    return pb.ChatMessage(
        role=given.role,
        parts=map(_part, given.content),
        name=given.name,
        tool_call_id=given.tool_call_id,
        reasoning=given.reasoning_content or given.reasoning,
        tool_calls=[
            pb.ToolCall(id=it.id, name=it.function.name, arguments=_json(it.function.arguments))
            for it in given.tool_calls
        ],
    )


def _part(given: schemas.Part) -> pb.ContentPart:
    if given.type != "image_url":
        return pb.ContentPart(text=given.text or given.refusal)
    url = given.image_url if isinstance(given.image_url, str) else given.image_url.url
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise invalid_field("image_url must be a base64 data URL: the server fetches nothing")
    try:
        return pb.ContentPart(image=base64.b64decode(data))
    except ValueError as error:
        raise invalid_field(f"image_url is not base64: {error}") from None


def _request(body: schemas.Generating, request_id: str, **prompt: Any) -> pb.GenerateRequest:
    sampling = pb.Sampling(
        **{name: getattr(body, name) for name in SAME_NAMES},
        **_grammar(body),
        stop=filter(None, body.stop),
        keep_stop=body.include_stop_str_in_output,
        keep_special_tokens=not body.skip_special_tokens,
    )
    if body.seed is not None:
        sampling.seed = (body.seed + 2**63) % 2**64 - 2**63
    if body.top_p == 0:  # OpenAI takes it to mean the likeliest token.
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
        cache_salt=body.cache_salt,
        routing_key=body.prompt_cache_key[:MAX_ID_CHARACTERS],
        **prompt,
    )


def _grammar(body: schemas.Generating) -> dict[str, Any]:
    form, structured = body.response_format, body.structured_outputs
    schemas = [body.guided_json, structured.given]
    if form and form.type == "json_schema":
        if not form.json_schema:
            raise invalid_field("response_format.json_schema is required for that type")
        schemas.append(form.json_schema.given)
    if form and form.type == "json_object":
        schemas.append(form.given)
    elif structured.json_object:
        schemas.append({"type": "object"})
    offers: dict[str, list[Any]] = {
        "json_schema": [_json(schema) for schema in schemas if schema is not None],
        "regex": [body.guided_regex, structured.regex],
        "grammar": [body.guided_grammar, structured.grammar],
        "one_of": [body.guided_choice, structured.choice],
    }
    given = [(kind, value) for kind, values in offers.items() for value in values if value]
    if len(given) > 1:
        raise invalid_field("set only one of response_format, structured_outputs and guided_*")
    return dict(given)


def _json(value: str | schemas.Schema) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
