"""A requests file's fields that only the HTTP routes have, which their own code translates."""

from collections.abc import Callable
from typing import Any

from common.errors import RequestFailure
from common.server.http_errors import HttpError
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.openai_api import schemas, to_proto

Line = dict[str, Any]

# Fields that the proto has too, and that a field of HTTP's is read together with.
GRAMMARS = ("response_format", "json_schema", "regex", "grammar")
READ_WITH = {
    "best_of": ("n",),
    "use_beam_search": ("n",),
    "echo": ("logprobs",),
    "reasoning_effort": ("chat_template_kwargs",),
    "tool_choice": ("tools",),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), GRAMMARS),
    **dict.fromkeys(("structured_outputs", "ebnf"), GRAMMARS),
}
SWITCHES = ("echo", "add_special_tokens", "return_timings")  # The sender reads these itself.


def take(line: Line, request: pb.GenerateRequest, *, is_known: Callable[[str], bool]) -> Line:
    """Applies the fields that need HTTP's translation, and returns the rest.

    Raises `ValueError`. `is_known` tells the fields that the caller can read by itself.
    """
    is_chat = line.get("messages") is not None or line.get("chat") is not None
    body_type = schemas.ChatBody if is_chat else schemas.CompletionBody
    given = {name: value for name, value in line.items() if value is not None}
    names = {
        name
        for name in given.keys() & {*body_type.model_fields, *body_type.unsupported}
        if not is_known(name) or _has_http_form(name, given[name])
    }
    if not names:
        return line
    names |= {other for name in names for other in READ_WITH.get(name, ()) if other in given}
    for name in names.intersection(SWITCHES):
        if not isinstance(given[name], bool):
            raise ValueError(f"{name} must be true or false")
    try:
        request.MergeFrom(_translate({name: given[name] for name in names}, is_chat=is_chat))
    except (HttpError, RequestFailure) as error:
        raise ValueError(str(error)) from None
    return {name: value for name, value in line.items() if name not in names}


def _has_http_form(name: str, value: Any) -> bool:
    if name == "messages" and isinstance(value, list):
        turns = [it for it in value if isinstance(it, dict)]
        contents = (it["content"] for it in turns if isinstance(it.get("content"), list))
        kinds = (part.get("type") for it in contents for part in it if isinstance(part, dict))
        return any(it in ("image_url", "refusal") for it in kinds) or any(
            "refusal" in it for it in turns
        )
    if name == "tool_choice":
        return isinstance(value, dict) and "allowed_tools" in value
    return name == "prompt_logprobs" and type(value) is int


def _translate(fields: Line, *, is_chat: bool) -> pb.GenerateRequest:
    """It has none of the route's defaults that differ from the proto's."""
    body: schemas.GenerationBody
    if is_chat:
        body = schemas.ChatBody.checked({"messages": [], "separate_reasoning": False} | fields)
        request = to_proto.chat_request(body, "")
    else:
        body = schemas.CompletionBody.checked({"prompt": "unused", "max_tokens": None} | fields)
        request = to_proto.completion_request(body, "")
    request.sampling.ClearField("ignore_eos")
    if "n" not in fields:
        request.sampling.ClearField("n")
    request.whole = False
    if request.chat.template_kwargs == "{}":
        request.chat.ClearField("template_kwargs")
    if len(body.lora_path) > 1:
        raise ValueError("lora_path must be one name")
    request.adapter = "".join(filter(None, body.lora_path))
    return request
