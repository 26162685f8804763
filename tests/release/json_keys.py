"""Describes JSON documents by their keys and types, and leaves out their values."""

import re

TYPE_NAMES = {
    bool: "boolean",
    dict: "object",
    float: "number",
    int: "number",
    list: "array",
    str: "string",
    type(None): "null",
}
# A key that is a token id depends on the model's answer, so it is written as "*".
TOKEN_ID = re.compile(r"(token_id:)?\d+")


def json_keys(*documents):
    """Maps each path that any of the documents has, such as "choices[].text", to its type."""
    keys = {}
    for document in documents:
        for path, value in _walk(document, path=""):
            if path and keys.get(path, "null") == "null":
                keys[path] = TYPE_NAMES[type(value)]
    return dict(sorted(keys.items()))


def _walk(value, path):
    yield path, value
    if isinstance(value, dict):
        for key, child in value.items():
            name = "*" if TOKEN_ID.fullmatch(key) else key
            yield from _walk(child, path=f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for child in value:
            yield from _walk(child, path=f"{path}[]")
