"""The limits on a request's fields that hold for every model."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Final

from common.errors import invalid_field
from kvrelay.v1 import inference_pb2 as pb
from prefill_server.input.json_size import JsonSize
from prefill_server.request_ids import MAX_ID_CHARACTERS

MAX_SALT_CHARACTERS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_TOKEN_IDS = 1024
MAX_BIASES = 4096
MAX_ALLOWED_TOKENS = 1 << 16
MAX_BAD_WORDS, MAX_BAD_WORD_CHARACTERS = 128, 256
MAX_LOGPROBS = 128
MAX_GRAMMAR_BYTES = 256 << 10
MAX_PROCESSORS = 8
MAX_ARGUMENT_CHARACTERS = 65_536
MAX_RETENTION_RANGES = 16
MAX_GRAMMAR_CHOICES = 1 << 16
MAX_MESSAGES = 1 << 14
MAX_TOOLS = 512
MAX_PARTS = 1 << 15  # content parts and tool calls, over all of a chat's messages
MAX_CHAT_JSON_VALUES = 1 << 17  # over a chat's tool schemas, call arguments and template variables
MAX_BATCH_PROMPTS = 2048
MAX_BATCH_TOKENS = 1 << 21
MAX_DETOKENIZED = 1 << 20
DAY_MS = 86_400_000
GRAMMAR_FIELDS: Final = ("json_schema", "regex", "grammar")

# A field's name, whether its value is invalid, and the requirement for the error message.
Rule = tuple[str, object, str]


def enforce(rules: Iterable[Rule], prefix: str = "") -> None:
    for field, invalid, requirement in rules:
        if invalid:
            raise invalid_field(f"{prefix}{field} must be {requirement}")


def max_length(field: str, text: str, limit: int) -> Rule:
    return field, len(text) > limit, f"at most {limit} characters"


def in_range(field: str, value: float, low: float, high: float) -> Rule:
    return field, not low <= value <= high, f"from {low} to {high}"


def max_count(field: str, count: int, limit: int) -> Rule:
    return field, count > limit, f"at most {limit:,}, not {count:,}"


def truncation_rule(value: int) -> Rule:
    return "truncate_prompt_tokens", value < -1, "1 or more, or -1 for as many as fit"


def check_chat(chat: pb.Chat, earlier_messages: int) -> None:
    """Counts a chat's lists and the JSON in it, before anything is built from them."""
    enforce([max_count("chat.messages", earlier_messages + len(chat.messages), MAX_MESSAGES)])
    enforce([max_count("chat.tools", len(chat.tools), MAX_TOOLS)])
    parts = sum(len(it.parts) + len(it.tool_calls) for it in chat.messages)
    enforce([max_count("a chat's content parts and tool calls", parts, MAX_PARTS)])
    size = JsonSize()
    size.add(chat.template_kwargs.encode())
    for tool in chat.tools:
        size.add(tool.parameters.encode())
    for call in (call for message in chat.messages for call in message.tool_calls):
        size.add(call.arguments.encode())
    field = "the JSON values in a chat's tools, call arguments and template_kwargs"
    enforce([max_count(field, size.values, MAX_CHAT_JSON_VALUES)])


def check_batch_tokens(so_far: int) -> None:
    if so_far > MAX_BATCH_TOKENS:
        raise invalid_field(f"the prompts of one call may have {MAX_BATCH_TOKENS:,} tokens in all")


def check_request(message: pb.GenerateRequest, max_choices: int) -> None:
    enforce(_request_rules(message, max_choices))
    enforce(sampling_rules(message.sampling, max_choices), prefix="sampling.")


def check_weights_version(version: str) -> None:
    """No server can have a malformed version, so the caller must not be told to retry."""
    invalid = not re.fullmatch("([0-9a-f]{16})?", version)
    enforce([("weights_version", invalid, "16 hex digits, as an answer gives it")])


def _request_rules(message: pb.GenerateRequest, max_choices: int) -> Iterator[Rule]:
    yield max_length("request_id", message.request_id, MAX_ID_CHARACTERS)
    yield max_length("routing_key", message.routing_key, MAX_ID_CHARACTERS)
    yield max_length("cache_salt", message.cache_salt, MAX_SALT_CHARACTERS)
    yield in_range("priority", message.priority, -10, 10)
    yield truncation_rule(message.truncate_prompt_tokens)
    yield (
        "truncate_prompt_tokens",
        message.session_id and message.truncate_prompt_tokens,
        "unset in a session",
    )
    yield "arrival_unix_ms", not math.isfinite(message.arrival_unix_ms), "finite"
    yield max_count("resume", len(message.resume), max_choices)
    indices, n = {choice.index for choice in message.resume}, max(1, message.sampling.n)
    invalid = len(indices) < len(message.resume) or max(indices, default=0) >= n
    yield "resume", invalid, "at most one entry for each choice, numbered from 0"
    yield "sampling.n", message.session_id and n > 1, "1 in a session"
    chat_session = message.session_id and message.HasField("chat")
    invalid = bool(chat_session and message.sampling.keep_special_tokens)
    yield "sampling.keep_special_tokens", invalid, "unset in a chat session, whose history is text"
    ranges = message.cache_retention
    yield "cache_retention", len(ranges) > MAX_RETENTION_RANGES, f"{MAX_RETENTION_RANGES} at most"
    for retention in ranges:
        yield (
            "cache_retention.end",
            retention.HasField("end") and retention.end <= retention.start,
            "after start",
        )
        yield in_range("cache_retention.priority", retention.priority, 0, 100)
        yield in_range("cache_retention.duration_ms", retention.duration_ms, 1, DAY_MS)


def sampling_rules(sampling: pb.Sampling, max_choices: int) -> Iterator[Rule]:
    """Yields rules only for the fields that are set, since most requests set few."""
    for descriptor, value in sampling.ListFields():
        match field := descriptor.name:
            case "max_tokens":
                yield field, value < 0, "0 or more"
                yield "min_tokens", sampling.min_tokens > value, "at most max_tokens"
            case "temperature":
                yield field, not 0 <= value < math.inf, "finite, and 0 or more"
            case "top_p":
                yield field, not 0 < value <= 1, "above 0 and at most 1"
            case "top_k":
                yield field, value < -1, "1 or more, or 0 or -1 for no limit"
            case "min_p":
                yield in_range(field, value, 0, 1)
            case "n":
                yield in_range(field, value, 1, max_choices)
            case "repetition_penalty":
                yield in_range(field, value, 0.01, 100)
            case "presence_penalty" | "frequency_penalty":
                yield in_range(field, value, -2, 2)
            case "length_penalty":
                yield in_range(field, value, -10, 10)
            case "logprobs":
                yield in_range(field, value, 0, MAX_LOGPROBS)
            case "stop_token_ids" | "logprob_token_ids":
                yield field, len(value) > MAX_TOKEN_IDS, f"at most {MAX_TOKEN_IDS} ids"
            case "prompt_logprobs":
                yield in_range(f"{field}.top", value.top, 0, MAX_LOGPROBS)
                invalid = len(value.token_ids) > MAX_TOKEN_IDS
                yield f"{field}.token_ids", invalid, f"at most {MAX_TOKEN_IDS} ids"
            case "stop":
                yield field, len(value) > MAX_STOP_STRINGS, f"at most {MAX_STOP_STRINGS} strings"
                invalid = not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in value)
                yield field, invalid, f"strings of 1 to {MAX_STOP_CHARACTERS} characters"
            case "allowed_token_ids":
                yield max_count(field, len(value), MAX_ALLOWED_TOKENS)
            case "bad_words":
                yield max_count(field, len(value), MAX_BAD_WORDS)
                invalid = not all(it.strip() and len(it) <= MAX_BAD_WORD_CHARACTERS for it in value)
                yield field, invalid, f"words of 1 to {MAX_BAD_WORD_CHARACTERS} characters"
            case "logit_bias":
                yield field, len(value) > MAX_BIASES, f"for at most {MAX_BIASES} tokens"
                yield from (in_range(field, bias, -100, 100) for bias in value.values())
            case "processors":
                yield field, len(value) > MAX_PROCESSORS, f"at most {MAX_PROCESSORS}"
                for call in value:
                    yield max_length("processors.argument", call.argument, MAX_ARGUMENT_CHARACTERS)
            case "beam_width":
                yield in_range(field, value, 2, max_choices)
                yield "n", sampling.n > value, "at most beam_width"
                yield "stop", sampling.stop, "empty in a beam search; use stop_token_ids"
                yield "raw_logits", sampling.raw_logits, "unset in a beam search"
            case "json_schema" | "regex" | "grammar" | "one_of":
                kinds = sum(map(sampling.HasField, GRAMMAR_FIELDS)) + bool(sampling.one_of)
                yield field, kinds > 1, "the only one set of json_schema, regex, grammar and one_of"
                yield max_count("one_of", len(sampling.one_of), MAX_GRAMMAR_CHOICES)
                size = len((value if isinstance(value, str) else "|".join(value)).encode())
                yield field, size > MAX_GRAMMAR_BYTES, f"at most {MAX_GRAMMAR_BYTES} bytes"
