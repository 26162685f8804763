"""Builds requests from the protos and the HTTP schemas, so that a new field is tried unasked."""

import copy

from google.protobuf.descriptor import FieldDescriptor as Proto

# The manual's limits, by field name. Other lists and strings have only the limits of a request.
LIST_LIMITS = {
    "allowed_token_ids": 1 << 16,
    "bad_words": 128,
    "cache_retention": 16,
    "choice": 1 << 16,
    "content": 1 << 15,
    "guided_choice": 1 << 16,
    "ids": 4096,
    "input": 2048,
    "inputs": 2048,
    "logit_bias": 4096,
    "logprob_token_ids": 1024,
    "lora_path": 2048,
    "messages": 1 << 14,
    "one_of": 1 << 16,
    "parts": 1 << 15,
    "processors": 8,
    "prompt": 2048,
    "prompt_logprobs.token_ids": 1024,
    "resume": 128,
    "stop": 64,
    "stop_token_ids": 1024,
    "tool_calls": 1 << 15,
    "tools": 512,
}
STRING_LIMITS = {
    "argument": 65_536,
    "bad_words": 256,
    "cache_salt": 1024,
    "routing_key": 256,
    "stop": 1024,
    **dict.fromkeys(("json", "json_schema", "guided_json", "regex", "guided_regex"), 256 << 10),
    **dict.fromkeys(("grammar", "guided_grammar", "ebnf"), 256 << 10),
}
# For the rest, ten times this is about the most that a message can carry.
DEFAULT_SIZES = {"list": 1 << 19, "map": 1 << 17, "string": 3 << 19, "bytes": 3 << 19}
EDGES = {
    "integer": [0, 1, 2, -1, 128, 129, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, 2**64],
    "number": [0, 1, -1, 1e-320, 1e39, 1e308, float("inf"), float("nan")],
    "boolean": [True, False],
    "string": ["", "a", "\0", "\n\x1b[2J", "😀", "{", "{}", "[" * 3000, "{{ 1/0 }}", "</s>"],
    "bytes": [b"", b"\xff", b"\x89PNG\r\n\x1a\n"],
    "list": [[]],
    "map": [{}],
}
PROTO_KINDS = {
    Proto.TYPE_STRING: "string",
    Proto.TYPE_BYTES: "bytes",
    Proto.TYPE_BOOL: "boolean",
    Proto.TYPE_FLOAT: "number",
    Proto.TYPE_DOUBLE: "number",
}
# A valid item of each list of messages, and a valid value of each message with required fields.
PROTO_EXAMPLES = {
    "cache_retention": {"priority": 1, "duration_ms": 1},
    "chat": {"messages": [{"role": "user", "content": "a"}]},
    "inputs": {"prompt": "a"},
    "messages": {"role": "user", "content": "a"},
    "parts": {},
    "processors": {"name": "no_repeats"},
    "resume": {},
    "tool_calls": {"name": "f"},
    "tools": {"name": "f"},
}
HTTP_EXAMPLES = {
    "content": {"type": "text", "text": ""},
    "messages": {"role": "user", "content": "a"},
    "response_format": {"type": "json_object"},
    "tool_calls": {"function": {"name": "f"}},
    "tool_choice": {"function": {"name": "f"}},
    "tools": {"function": {"name": "f"}},
}
RESPONSES_EXAMPLES = {
    **{name: {"type": "input_text", "text": ""} for name in ("content", "summary", "output")},
    "include": "a",
    "input": {"role": "user", "content": "a"},
    "tool_choice": {"type": "allowed_tools", "tools": []},
    "tools": {"name": "f"},
}
MESSAGES_EXAMPLES = {
    **{name: {"type": "text", "text": ""} for name in ("content", "system")},
    "messages": {"role": "user", "content": "a"},
    "source": {"type": "base64"},
    "stop_sequences": "a",
    "tools": {"name": "f"},
}
LISTS_OF_STRINGS = (
    "bad_words",
    "choice",
    "guided_choice",
    "input",
    "lora_path",
    "one_of",
    "prompt",
    "stop",
)


def proto_fields(descriptor, path=()):
    """Yields each field's path and kind. In a path, 0 stands for an item of a list."""
    for field in descriptor.fields:
        here = (*path, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            yield here, "map"
            continue
        if field.is_repeated:
            yield here, "list"
            here += (0,)
        if field.message_type:
            yield from proto_fields(field.message_type, here)
        else:
            yield here, PROTO_KINDS.get(field.type, "integer")


def http_fields(model):
    root = model.model_json_schema()

    def walk(schema, path):
        if "$ref" in schema:
            yield from walk(root["$defs"][schema["$ref"].rpartition("/")[2]], path)
        for member in schema.get("anyOf", ()):
            yield from walk(member, path)
        for name, member in schema.get("properties", {}).items():
            yield from walk(member, (*path, name))
        if schema.get("type") == "array":
            yield path, "list"
            yield from walk(schema["items"], (*path, 0))
        elif schema.get("type") == "object" and "properties" not in schema:
            yield path, "map"
        elif schema.get("type") in EDGES:
            yield path, schema["type"]

    return list(walk(root, ()))


def limit_of(path, kind):
    """The field's own limit, or None."""
    if kind != "string" and path[-1] == 0:
        return None
    names = [step for step in path if step != 0]
    limits = STRING_LIMITS if kind == "string" else LIST_LIMITS
    return limits.get(".".join(names[-2:])) or limits.get(names[-1])


def sized(path, kind, size, examples):
    name = path[-1]
    if kind in ("string", "bytes"):
        return "a" * size if kind == "string" else b"a" * size
    if kind == "map":
        return dict.fromkeys(range(size), 1)
    return [examples.get(name, "a" if name in LISTS_OF_STRINGS else 5)] * size


def with_value(body, path, value, examples, name=None):
    """A copy of `body` with `value` at `path`. What is missing on the way comes from `examples`."""
    if not path:
        return value
    step, *rest = path
    if step == 0:
        item = body[0] if isinstance(body, list) and body else examples.get(name)
        return [with_value(item, rest, value, examples)]
    body = copy.copy(body) if isinstance(body, dict) else {}
    if step in ("prompt", "token_ids", "chat") and not name:  # These are a oneof.
        body = {key: it for key, it in body.items() if key == step or key != "prompt"}
    inner = body.get(step, None if rest[:1] == [0] else examples.get(step))
    return body | {
        step: with_value(inner, rest, value, examples, name=step if rest[:1] == [0] else None)
    }
