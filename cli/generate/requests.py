"""Turns a line of a requests file into a `GenerateRequest`.

A line is that message in proto JSON, or one of the flatter forms of OpenAI's API.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping, MutableSequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from cli.generate import http_fields
from cli.spelling import suggestion
from kvrelay.fields import generate_request
from kvrelay.v1 import inference_pb2 as pb

ECHOED = ("id", "custom_id")
IGNORED = ("model", "stream", "stream_options", "user", "metadata", "method", "url")
ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "prompt_token_ids": "token_ids",
    "sampling_params": "sampling",
    "chat_template_kwargs": "template_kwargs",
    "reasoning_content": "reasoning",
}
TRANSLATED = {*IGNORED, "top_logprobs", "parallel_tool_calls", "response_format"}
JSON_TEXT_FIELDS = ("json_schema", "parameters", "arguments", "template_kwargs")
INPUTS = "prompt, messages, chat or token_ids"
TYPE_DESCRIPTIONS = {
    FieldDescriptor.CPPTYPE_BOOL: "true or false",
    FieldDescriptor.CPPTYPE_STRING: "valid text",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_FLOAT: "a number",
    FieldDescriptor.CPPTYPE_INT32: "a whole number of 32 bits",
    FieldDescriptor.CPPTYPE_INT64: "a whole number of 64 bits",
    FieldDescriptor.CPPTYPE_UINT32: "a whole number of 32 bits, from 0",
    FieldDescriptor.CPPTYPE_MESSAGE: "an object from token ids to numbers",
}


@dataclasses.dataclass(frozen=True)
class Defaults:
    fields: dict[str, Any]
    system: str | None = None  # for a conversation that has no system message
    model: str = ""  # the server's
    # Maps a line's `model` to the adapter to use; "" is the base model.
    adapters: Mapping[str, str] = dataclasses.field(default_factory=dict)


def body_of(line: dict[str, Any]) -> dict[str, Any]:
    """A line of an OpenAI batch has its request under `body`."""
    return body if isinstance(body := line.get("body"), dict) else line


def model_of(line: dict[str, Any]) -> str:
    return str(body_of(line).get("model") or "")


def echoed(line: dict[str, Any]) -> dict[str, Any]:
    """The line's ids, to copy into its result. Raises `ValueError` if JSON cannot hold one."""
    ids = {name: line[name] for name in ECHOED if line.get(name) is not None}
    try:
        json.dumps(ids, allow_nan=False)
    except ValueError:
        raise ValueError("an id cannot be NaN or infinite, which JSON lacks") from None
    return ids


def parse_request(line: dict[str, Any], defaults: Defaults) -> pb.GenerateRequest:
    """Applies the line's fields over `defaults`. Raises `ValueError` for a bad line."""
    request = generate_request(defaults.fields)
    if (model := model_of(line)) in defaults.adapters:
        request.adapter = defaults.adapters[model]
    seen: dict[str, str] = {}
    for key, value in _entries(_without_http_fields(line, request)):
        owner, field = _locate(request, key)
        if field.name == "prompt" and isinstance(value, list) and _are_ids(value):
            field = _field(request, "token_ids")
        gives_input = owner is request.chat or (owner is request and field.containing_oneof)
        kind = "chat" if owner is request.chat else field.name
        if gives_input and (first := request.WhichOneof("input")) not in (None, kind):
            raise ValueError(f"{key} cannot go with {first}: give one of {INPUTS}")
        if (earlier := seen.setdefault(field.full_name, key)) != key:
            raise ValueError(f"{earlier} and {key} are the same field; keep one")
        owner.SetInParent()
        _set(owner, field, value, key)
    if not request.WhichOneof("input"):
        raise ValueError(f"it needs one of {INPUTS}")
    messages = request.chat.messages
    if defaults.system and messages and all(it.role != "system" for it in messages):
        messages.insert(0, pb.ChatMessage(role="system", content=defaults.system))
    return request


def _without_http_fields(line: dict[str, Any], request: pb.GenerateRequest) -> dict[str, Any]:
    def is_known(name: str) -> bool:
        owners = (request, request.sampling, request.chat)
        return name in TRANSLATED or any(_field(owner, name) for owner in owners)

    rest = http_fields.take(body := body_of(line), request, is_known=is_known)
    return rest if body is line else line | {"body": rest}


def _entries(line: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The line's fields, flattened: fields of `sampling` and `chat` get dotted keys."""
    for key, value in _translate_openai(line).items():
        if key == "body" and isinstance(value, dict):  # a line of an OpenAI batch
            yield from _entries(value)
        elif ALIASES.get(key, key) in ("sampling", "chat") and isinstance(value, dict):
            yield from ((f"{key}.{name}", it) for name, it in value.items() if it is not None)
        elif value is not None and key not in ECHOED + IGNORED:
            yield key, value


def _translate_openai(line: dict[str, Any]) -> dict[str, Any]:
    """Drops the nulls, and rewrites the OpenAI fields that differ by more than a name."""
    line = {key: value for key, value in line.items() if value is not None}
    if isinstance(line.get("logprobs"), bool):
        top = line.pop("top_logprobs", 0)
        if top and not line["logprobs"]:
            raise ValueError("top_logprobs needs logprobs to be true")
        line["logprobs"] = top if line["logprobs"] else None
    if isinstance(line.get("tool_choice"), dict):
        line |= _named_tool(line["tool_choice"])
    if isinstance(line.get("parallel_tool_calls"), bool):
        line["single_tool_call"] = not line.pop("parallel_tool_calls")
    if "response_format" in line:
        line |= _schema_of(line.pop("response_format"), has_schema="json_schema" in line)
    return line


def _named_tool(choice: dict[str, Any]) -> dict[str, Any]:
    match choice:
        case {"function": {"name": name}}:
            return {"tool_choice": "required", "required_tool": name}
    raise ValueError(f"tool_choice must name a function, not {_excerpt(choice)}")


def _schema_of(form: Any, has_schema: bool) -> dict[str, Any]:
    match form:
        case {"type": "text"}:
            return {}
        case _ if has_schema:
            raise ValueError("json_schema and response_format are the same field; keep one")
        case {"type": "json_object"}:
            return {"json_schema": form.get("schema") or {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return {"json_schema": schema}
    raise ValueError(
        f"response_format must be text, json_object or a json_schema with a schema, "
        f"not {_excerpt(form)}"
    )


def _locate(request: pb.GenerateRequest, key: str) -> tuple[Any, Any]:
    """The message that a key of the line belongs in, and its field there."""
    parts: dict[str, Any] = {"sampling": request.sampling, "chat": request.chat}
    outer, _, name = key.partition(".")
    if name and (part := parts.get(ALIASES.get(outer, outer))) is not None:
        owners, others = [part], []
    else:
        owners, others, name = [request, *parts.values()], list(ECHOED), key
    for owner in owners:
        if field := _field(owner, name):
            return owner, field
    names = [name for owner in owners for name in owner.DESCRIPTOR.fields_by_name]
    raise ValueError(f"unknown field {key}{suggestion(name, [*names, *others])}")


def _field(message: Any, name: str) -> Any:
    if not name.isascii():  # Protobuf cannot look up a name with a lone surrogate.
        return None
    name, descriptor = ALIASES.get(name, name), message.DESCRIPTOR
    return descriptor.fields_by_name.get(name) or descriptor.fields_by_camelcase_name.get(name)


def _set(message: Any, field: Any, value: Any, path: str) -> None:
    target = getattr(message, field.name)
    repeated = isinstance(target, MutableSequence)
    parts = value if isinstance(value, list) else [value]
    if not field.message_type or field.message_type.GetOptions().map_entry:
        _set_plain(message, field, parts if repeated else _as_text(field.name, value), path)
    elif repeated:
        for index, part in enumerate(parts):
            _fill(target.add(), part, f"{path}[{index}]")
    elif isinstance(target, pb.TokenIds) and isinstance(value, list):
        _set_plain(target, _field(target, "ids"), value, path)
    else:
        _fill(
            target, {"messages": value} if field.name == "chat" and parts is value else value, path
        )


def _fill(message: Any, fields: Any, path: str) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must be an object, not {_excerpt(fields)}")
    if isinstance(message, pb.Tool | pb.ToolCall) and isinstance(fields.get("function"), dict):
        fields = fields | fields["function"] | dict.fromkeys(("function", "type", "strict"))
    message.SetInParent()
    for key, value in fields.items():
        if value is None or key == "annotations":  # OpenAI adds annotations to its messages.
            continue
        if not (field := _field(message, key)):
            hint = suggestion(key, message.DESCRIPTOR.fields_by_name)
            raise ValueError(f"unknown field {path}.{key}{hint}")
        _set(message, field, value, f"{path}.{key}")


def _set_plain(message: Any, field: Any, value: Any, path: str) -> None:
    wanted = TYPE_DESCRIPTIONS.get(field.cpp_type, "a number")
    if field.enum_type:
        wanted = "one of " + ", ".join(field.enum_type.values_by_name)
        if field.name == "tool_choice" and value in ("auto", "none", "required"):
            value = f"TOOL_CHOICE_{value.upper()}".replace("AUTO", "UNSPECIFIED")
    if isinstance(getattr(message, field.name), MutableSequence):
        wanted = f"a list, with each item {wanted}"
    refusal = ValueError(f"{path} must be {wanted}, not {_excerpt(value)}")
    if isinstance(value, bool) and field.cpp_type != FieldDescriptor.CPPTYPE_BOOL:
        raise refusal  # json_format would take true for 1.0.
    if field.enum_type and not str(value).isascii():
        raise refusal
    try:
        json_format.ParseDict({field.name: value}, message)
    except (json_format.ParseError, OverflowError):
        raise refusal from None


def _as_text(name: str, value: Any) -> Any:
    """Converts a JSON object, or a list of content parts, to the string that its field holds."""
    if name in JSON_TEXT_FIELDS and isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    if name == "content" and isinstance(value, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in value]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    return value


def _are_ids(values: list[Any]) -> bool:
    return all(type(value) is int for value in values)


def _excerpt(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
