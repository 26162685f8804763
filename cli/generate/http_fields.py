"""A requests file's fields that only the HTTP routes have, which their own code translates."""

from typing import Any

from common.errors import RequestFailure
from common.server.http_errors import HttpError
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas, to_proto

Line = dict[str, Any]


def names_for(line: Line) -> set[str]:
    """The fields that the line's route knows, even if only to refuse them."""
    body_type = _body_type(line)
    return {*body_type.model_fields, *body_type.unsupported}


def has_http_values(line: Line) -> bool:
    """Whether a field that the proto has too is in a form that only HTTP takes."""
    choice, messages = line.get("tool_choice"), line.get("messages")
    turns = [it for it in messages if isinstance(it, dict)] if isinstance(messages, list) else []
    contents = (it["content"] for it in turns if isinstance(it.get("content"), list))
    kinds = [part.get("type") for parts in contents for part in parts if isinstance(part, dict)]
    return (
        type(line.get("prompt_logprobs")) is int
        or (isinstance(choice, dict) and "allowed_tools" in choice)
        or any(kind in ("image_url", "refusal") for kind in kinds)
        or any(it.get("refusal") for it in turns)
    )


def merge(line: Line, request: pb.GenerateRequest) -> None:
    """Sets what the line gives, and none of the route's defaults. Raises `ValueError`."""
    try:
        body = _body_type(line).checked(line)
        if isinstance(body, schemas.ChatBody):
            body.separate_reasoning = bool(line.get("separate_reasoning"))
            given = to_proto.chat_request(body, body.request_id)
        else:
            given = _completion_request(body, has_max_tokens="max_tokens" in line)
    except (HttpError, RequestFailure) as error:
        raise ValueError(str(error)) from None
    if len(body.lora_path) > 1:
        raise ValueError("lora_path must be one name")
    given.adapter = "".join(filter(None, body.lora_path))
    if "stop" in line:
        request.sampling.ClearField("stop")
    request.MergeFrom(given)


def _completion_request(
    body: schemas.CompletionBody, *, has_max_tokens: bool
) -> pb.GenerateRequest:
    prompt, *others = body.prompt
    if others:
        raise ValueError("a line has one result, so give each prompt a line of its own")
    body.max_tokens = body.max_tokens if has_max_tokens else None
    request = to_proto.completion_request(body, body.request_id)
    if isinstance(prompt, str):
        request.prompt = prompt
    else:
        request.token_ids.ids.extend(prompt)
    return request


def _body_type(line: Line) -> type[schemas.ChatBody] | type[schemas.CompletionBody]:
    return schemas.ChatBody if "messages" in line else schemas.CompletionBody
