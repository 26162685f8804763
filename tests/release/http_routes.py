"""Calls every HTTP route of running servers, and describes the responses."""

import json
import urllib.error
import urllib.request

from tests.e2e.servers import HTTP
from tests.release.json_keys import json_keys

MODEL_NAME = "tiny"
PROBES = ("/live", "/ready", "/health", "/health/deep", "/metrics")
HEADERS = ("X-Request-Id", "WWW-Authenticate")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
SHORT = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
TOKEN_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
CHAT_SCORES = MESSAGES | SHORT | TOKEN_IDS | {"logprobs": True, "top_logprobs": 1}
TEXT_SCORES = {"prompt": "Hello", "logprobs": 1, "prompt_logprobs": 1} | SHORT | TOKEN_IDS
# The model's weights are random, so the requests force it to call a tool and to reason.
TOOL = {"type": "function", "function": {"name": "ping", "parameters": {"type": "object"}}}
TOOL_CALL = MESSAGES | {"tools": [TOOL], "tool_choice": TOOL, "max_tokens": 64, "temperature": 0}
THINKING = [*MESSAGES["messages"], {"role": "assistant", "content": "<think>"}]
REASONING = {"messages": THINKING, "continue_final_message": True, "logit_bias": {64: 100}} | SHORT

# For each POST route, the body of each case. The probes for body fields build on "plain".
BODIES = {
    CHAT: {
        "plain": MESSAGES | SHORT,
        "logprobs": CHAT_SCORES | {"prompt_logprobs": 1},
        "logprobs, streamed": CHAT_SCORES | STREAMED,
        "tool call": TOOL_CALL,
        "tool call, streamed": TOOL_CALL | STREAMED,
        "reasoning": REASONING,
        "reasoning, streamed": REASONING | STREAMED,
        "unknown model": MESSAGES | {"model": "absent"},
    },
    COMPLETIONS: {
        "plain": {"prompt": "Hello"} | SHORT,
        "logprobs": TEXT_SCORES,
        "logprobs, streamed": TEXT_SCORES | STREAMED,
        "bad field": {"prompt": "Hello", "max_tokens": "many"},
        "unsupported field": {"prompt": "Hello", "suffix": "!"},
        "too long": {"prompt": "Hello", "max_tokens": 1_000_000},
        "not an object": [],
    },
    "/v1/embeddings": {
        "plain": {"input": "Hello"},
        "base64": {"input": "Hello", "encoding_format": "base64"},
    },
    "/tokenize": {"plain": {"prompt": "Hello", "return_token_strs": True}, "chat": MESSAGES},
    "/detokenize": {"plain": {"tokens": [1, 2]}},
}
# Each of these is tried on every POST route. Add a new body field here before a release.
BODY_FIELDS = """
    add_generation_prompt add_special_tokens best_of cache_salt chat_template_kwargs
    continue_final_message dimensions echo encoding_format frequency_penalty guided_choice
    guided_grammar guided_json guided_regex ignore_eos include_stop_str_in_output input
    length_penalty logit_bias logprobs max_completion_tokens max_tokens messages min_p min_tokens
    model n normalize parallel_tool_calls pooling presence_penalty priority prompt prompt_cache_key
    prompt_logprobs reasoning_effort repetition_penalty request_id response_format return_token_ids
    return_token_strs return_tokens_as_token_ids seed separate_reasoning skip_special_tokens stop
    stop_token_ids stream stream_options structured_outputs temperature tokens tool_choice tools
    top_k top_logprobs top_p use_beam_search
"""


def read_http_routes(prefill, decode, api_key):
    routes, fields = {}, {}
    for role, server in (("prefill", prefill), ("decode", decode)):
        for method in ("GET", "HEAD"):
            for path in PROBES:
                routes[f"{role} {method} {path}"] = _call(server, path=path, method=method)
    for path in ("/v1/models", f"/v1/models/{MODEL_NAME}", "/v1/models/absent"):
        routes[f"prefill GET {path}"] = _call(prefill, path=path, api_key=api_key)
    routes["prefill GET /v1/models (no key)"] = _call(prefill, path="/v1/models")
    routes["prefill GET /absent"] = _call(prefill, path="/absent", api_key=api_key)
    routes[f"prefill GET {CHAT}"] = _call(prefill, path=CHAT, api_key=api_key)
    for path, cases in BODIES.items():
        post = {"path": path, "method": "POST", "api_key": api_key}
        for case, body in cases.items():
            routes[f"prefill POST {path} ({case})"] = _call(prefill, body=body, **post)
        # A route ignores an unknown field, so a refusal of a bad value shows that it knows one.
        known = [
            name
            for name in BODY_FIELDS.split()
            if _call(prefill, body=cases["plain"] | {name: [[{}]]}, **post)["status"] == 400
        ]
        fields[f"POST {path}"] = {"fields": known}
    return {"http routes": routes, "http body fields": fields}


def _call(server, path, method="GET", body=None, api_key=None):
    request = urllib.request.Request(
        f"http://{server.http}{path}",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        method=method,
    )
    try:
        response = HTTP.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return _describe(response)


def _describe(response):
    content_type, text = response.headers.get_content_type(), response.read().decode()
    description = {"status": response.status, "content_type": content_type}
    if headers := [name for name in HEADERS if name in response.headers]:
        description["headers"] = headers
    if content_type == "application/json":
        document = json.loads(text)
        if error := document.get("error"):
            description |= {"error_type": error.get("type"), "error_code": error.get("code")}
        description["keys"] = json_keys(document)
    elif content_type == "text/event-stream":
        *events, last = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
        description |= {"last_event": last, "keys": json_keys(*map(json.loads, events))}
    return description
