"""Sends the same requests to vLLM and to kvrelay, and lists where statuses and JSON shapes differ.

    python -m benchmarks.vllm_shapes VLLM_URL KVRELAY_URL

Both must serve the same model under the same name, and vLLM needs `--enable-auto-tool-choice
--tool-call-parser hermes`.
"""

import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ASK = [{"role": "user", "content": "Name three colours."}]
SHORT = {"max_tokens": 6, "temperature": 0}
TALK, WRITE = SHORT | {"messages": ASK}, SHORT | {"prompt": "One, two, three,"}
RESPOND = {"input": ASK, "max_output_tokens": 40, "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SCHEMA = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
FUNCTION = {"name": "lamp", "parameters": SCHEMA | {"additionalProperties": False}}
TOOL = {"type": "function", "function": FUNCTION}
CALL = TALK | {"max_tokens": 60, "tools": [TOOL], "tool_choice": TOOL}
FORMAT = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": SCHEMA}}
REQUESTS: dict[str, tuple[str, Json | None]] = {
    "models": ("/v1/models", None),
    "version": ("/version", None),
    "chat": (CHAT, TALK),
    "chat, streamed": (CHAT, TALK | STREAM),
    "chat, two choices with logprobs": (
        CHAT,
        TALK | {"n": 2, "temperature": 1, "ignore_eos": True, "logprobs": True, "top_logprobs": 2},
    ),
    "chat, JSON schema": (CHAT, TALK | {"response_format": FORMAT}),
    "chat, named tool": (CHAT, CALL),
    "chat, bad words and truncation": (
        CHAT,
        TALK | {"bad_words": ["red"], "truncate_prompt_tokens": 12},
    ),
    "completion, stop string": (TEXT, WRITE | {"stop": ","}),
    "completion, streamed": (TEXT, WRITE | STREAM),
    "completion, echo with logprobs": (TEXT, WRITE | {"echo": True, "logprobs": 1}),
    "completion, token ids": (TEXT, WRITE | {"prompt": [[5, 6], [7]], "allowed_token_ids": [80]}),
    "tokenize": ("/tokenize", {"messages": ASK, "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [80, 81]}),
    "response": (RESPONSES, RESPOND),
    "response, streamed": (RESPONSES, RESPOND | {"stream": True}),
    "message": (MESSAGES, TALK | {"system": "Be brief."}),
    "message, streamed": (MESSAGES, TALK | {"stream": True}),
    "count_tokens": (f"{MESSAGES}/count_tokens", {"messages": ASK}),
    "unknown model": (CHAT, TALK | {"model": "absent"}),
    "bad temperature": (CHAT, TALK | {"temperature": -1}),
    "missing messages": (CHAT, SHORT),
    "too long": (TEXT, WRITE | {"max_tokens": 1_000_000}),
    "message, unknown model": (MESSAGES, TALK | {"model": "absent"}),
}


def call(url: str, body: Json | None) -> tuple[int, list[Any]]:
    """The status, and the body or each of its events."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    try:
        response = urllib.request.urlopen(request, timeout=300)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
    events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
    return response.status, list(map(json.loads, events or [text]))


def shape(value: Any, path: str) -> Iterator[str]:
    """The path and the type of each value that is not null. A token's text is no key."""
    if isinstance(value, dict):
        for key, item in value.items():
            is_token = path.endswith("top_logprobs[]") and "logprob" not in value
            if not path.endswith("prompt_logprobs[]"):
                yield from shape(item, f"{path}.{'TOKEN' if is_token else key}")
    elif isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif value is not None:
        is_named = path.endswith((".type", ".object", ".finish_reason", ".role"))
        kind = "number" if type(value) in (int, float) else type(value).__name__
        yield f"{path}: {value if is_named else kind}"


def main(vllm_url: str, own_url: str) -> None:
    model = call(f"{own_url}/v1/models", None)[1][0]["data"][0]["id"]
    for name, (path, body) in REQUESTS.items():
        answers = [
            call(url + path, body and {"model": model} | body) for url in (vllm_url, own_url)
        ]
        theirs, ours = ({it for part in parts for it in shape(part, "")} for _, parts in answers)
        print(f"{name}: status {answers[0][0]} from vLLM, {answers[1][0]} from kvrelay")
        for server, only in (("vLLM", theirs - ours), ("kvrelay", ours - theirs)):
            if only:
                print(f"  only {server}: {', '.join(sorted(only))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
